"""The three fused attention kernels, which have no CPU form: plain arithmetic, behind their checks of alignment."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tools.gpu_stand_in import cuda_graphs, log
from tools.gpu_stand_in.operators import DEVICE, all_on_host, named_arguments, replace_kernel

KERNELS = ("flash", "efficient", "cudnn")
ALIGNMENT = 16  # bytes


def install() -> None:
    for kernel in KERNELS:
        for end in ("", "_backward"):
            replace_kernel(getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{end}").default, _run)


def _run(op: OpOverload, *args: Any, **kwargs: Any) -> tuple:
    given = named_arguments(op, args, kwargs)
    if given["dropout_p"]:
        raise NotImplementedError(f"the stand-in for {op} has no dropout")
    _check_alignment(op, given)
    log.add(log.Kernel(op.name()))
    results = _allocate_results(op, given)
    cuda_graphs.run(functools.partial(_attend, *all_on_host((given, results))))
    return results


def _attend(given: dict[str, Any], results: tuple) -> None:
    values = _backward(given) if "logsumexp" in given else _forward(given)
    for result, value in zip(results, values, strict=False):
        if result is not None and result.numel():
            target = result.flatten(2) if value.ndim == 3 else result
            target[..., : value.shape[-1]] = value  # one kernel pads its logsumexp


def _check_alignment(op: OpOverload, given: dict[str, Any]) -> None:
    """The strides are held to `check_supported` in the efficient kernel's headers. The others are not checked."""
    for name in ("query", "key", "value", "attn_bias"):
        if (x := given.get(name)) is not None:
            steps = [stride * x.itemsize for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
            has_aligned_rows = x.stride(-1) == 1 and not any(step % ALIGNMENT for step in steps)
            if x.data_ptr() % ALIGNMENT or ("efficient" in op.name() and not has_aligned_rows):
                raise RuntimeError(f"{op}: {name} is not aligned, with shape {list(x.shape)} and strides {x.stride()}")


def _allocate_results(op: OpOverload, given: dict[str, Any]) -> tuple:
    """As the op's meta function lays them out."""

    def like(x: Tensor, device: torch.device) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    results = op(**pytree.tree_map_only(Tensor, lambda x: like(x, torch.device("meta")), given))
    return pytree.tree_map_only(Tensor, lambda x: like(x, DEVICE), results)


class _Operands(NamedTuple):
    """In float32, with a key head for each query head."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    scores: Tensor


def _operands(given: dict[str, Any]) -> _Operands:
    query = given["query"].float()
    group = query.shape[1] // given["key"].shape[1]
    key, value = (given[name].float().repeat_interleave(group, 1) for name in ("key", "value"))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given["is_causal"]:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return _Operands(query, key, value, scale, scores)


def _forward(given: dict[str, Any]) -> list[Tensor]:
    operands = _operands(given)
    logsumexp = operands.scores.logsumexp(-1)
    logsumexp.masked_fill_(logsumexp == -torch.inf, 0)  # a row that sees no key gives zeros
    return [(operands.scores - logsumexp[..., None]).exp() @ operands.value, logsumexp]


def _backward(given: dict[str, Any]) -> list[Tensor]:
    """From the saved result and logsumexp, so that wrong ones show."""
    query, key, value, scale, scores = _operands(given)
    gradient = given.get("grad_out", given.get("grad_out_")).float()
    weights = (scores - given["logsumexp"].flatten(2)[..., : query.shape[2], None]).exp()
    of_scores = weights * (gradient @ value.mT - (gradient * given["out"]).sum(-1, keepdim=True))
    of_keys = [of_scores.mT @ query * scale, weights.mT @ gradient]
    return [of_scores @ key * scale, *(x.unflatten(1, (given["key"].shape[1], -1)).sum(2) for x in of_keys), of_scores]
