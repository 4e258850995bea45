"""Tells Hugging Face's models, while they are traced, that positions which only count up hold no packed documents.

In eager they look at the values, and then use causal attention with grouped queries. Traced, they would build a dense
mask and repeat their key heads.
"""

import operator
from typing import Any

import torch
from torch import fx

from spmd_compiler.capture.origins import example

FINDER = "transformers.masking_utils.find_packed_sequence_indices"


def counts_up(node: Any) -> bool:
    """Whether each row is a run of consecutive integers, by the way in which it was made."""
    if not (isinstance(node, fx.Node) and isinstance(x := example(node), torch.Tensor)) or x._version:
        return False
    if x.dtype is not torch.int64 or not x.ndim:
        return False
    if node.target is torch.arange:
        return len(node.args) < 3 and "step" not in node.kwargs
    if node.target in (operator.add, operator.sub):
        return isinstance(example(node.args[1]), int | torch.SymInt) and counts_up(node.args[0])
    if node.target in ("unsqueeze", "expand", "view", "to") and counts_up(source := node.args[0]):
        return str(x.shape[-1]) == str(example(source).shape[-1])
    return False
