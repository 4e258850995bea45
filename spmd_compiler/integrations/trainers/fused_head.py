"""TRL's fused head, in ops that can be partitioned.

TRL scores tokens in a loop over tiles, with kernels of its own and a head that it has gathered. A graph of that would
be for one number of tokens, and would cut across the ranks' rows.
"""

import contextlib
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd_compiler.base.errors import SpmdError

SWITCH = "fused_lm_head"  # the keyword of a forward pass that uses it


def in_plain_ops() -> contextlib.AbstractContextManager:
    return mock.patch.multiple(
        "trl.trainer.utils", _ChunkedLogProbFunction=_Scores, _use_triton=_never, DTensor=_Scores
    )


def _never(_: Any) -> bool:
    return False


class _Scores:
    """It also stands in for the class DTensor. No weight is an instance of it, so none is gathered."""

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        tile_size: int,
        cap: float | None,
        scale: float,
        wanted: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocabulary: int | None,
    ) -> tuple[Tensor | None, ...]:
        if support_ids is not None or score_ids is not None:
            raise SpmdError("a partitioned trainer does not support support_ids or score_ids in TRL's fused head")
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
        logits = logits[:, :vocabulary].float() * scale
        logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature
        logs = logits.log_softmax(-1)
        return (
            -F.nll_loss(logs, targets, reduction="none"),
            -(logs.exp() * logs).sum(-1) if "entropy" in wanted else None,
            (2 * logs.detach()).logsumexp(-1) if "log_sum_sq_probs" in wanted else None,
            logits.detach().mean(-1) if "mean_logits" in wanted else None,
            logits.argmax(-1) == targets if "is_top1" in wanted else None,
            None,
        )
