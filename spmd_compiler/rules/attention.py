"""The fused attention kernels. Labels: batch, key head `g`, query head in its group `r`, queries `m`, keys `n`."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import Tile
from spmd_compiler.rules.notation import Dim, Part, Rule, rule_for
from spmd_compiler.sizes import TensorType, floor_div

aten = torch.ops.aten

KERNEL: dict[str, Any] = {"contraction": True, "exact_strides": True}


@dataclasses.dataclass
class AttentionDims:
    query: list[Dim]
    key: list[Dim]
    rows: list[Dim]  # a value per query, such as the logsumexp
    scores: list[Dim]

    @staticmethod
    def of(query: TensorType, key: TensorType, m: str | None, n: str | None) -> "AttentionDims":
        heads = (Part("g", key.shape[1]), Part("r", floor_div(query.shape[1], key.shape[1])))
        return AttentionDims(["b", heads, m, None], ["b", "g", n, None], ["b", heads, m], ["b", heads, m, n])


def _bias(site: Site, query: Tile, key: Tile, x: Tensor, is_causal: bool, bias: Tensor | None) -> dict[str, Any]:
    """The kernel counts positions from the start of the shard, so along a cut sequence a bias does the masking."""
    if not site.axes("n") and not (is_causal and site.axes("m")):
        return {"is_causal": is_causal, "attn_mask": bias}
    rows, columns = query.positions(2, x.device)[:, None], key.positions(2, x.device)[None]
    hidden = (columns >= key.evaluate(key.tensor.shape[2])) | ((columns > rows) & is_causal)
    bias = x.new_zeros(()) if bias is None else bias
    return {"is_causal": False, "attn_mask": torch.where(hidden, -torch.inf, bias)}


def _cpu_forward(
    site: Site, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, is_causal: bool = False, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    kwargs |= _bias(site, site.operands[0], site.operands[1], q, is_causal, kwargs.get("attn_mask"))
    out, logsumexp = site.op(q, k, v, dropout, **kwargs)
    if not site.axes("n"):
        return out, logsumexp
    # For a row that sees no key, the kernel gives a logsumexp of 0.
    logsumexp = logsumexp.masked_fill(kwargs["attn_mask"].amax(-1) == -torch.inf, -torch.inf)
    both = torch.cat([out.to(logsumexp.dtype), logsumexp[..., None]], -1)[None]
    for axis in site.axes("n"):
        both = site.gather(both, 0, axis)
    total = both[..., -1].logsumexp(0)
    total = total.masked_fill(total == -torch.inf, 0)
    return (both[..., :-1] * (both[..., -1] - total).exp()[..., None]).sum(0).to(out.dtype), total


def _cpu_backward(site: Site, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    *args_before, is_causal = args
    kwargs |= _bias(site, site.operands[1], site.operands[2], args[1], is_causal, kwargs.get("attn_mask"))
    return site.op(*args_before, **kwargs)


@rule_for(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _cpu(q: TensorType, k: TensorType, *_: Any, attn_mask: Any = None, **__: Any) -> Rule:
    d = AttentionDims.of(q, k, "m", "n")
    return Rule(
        [d.query, d.key, d.key, *[d.scores] * bool(attn_mask)],
        [d.query, d.rows],
        fill={1: 0, 2: 0},
        **KERNEL,
        local=_cpu_forward,
        exchanged={"n": lambda ranks: (ranks - 1) * q.shape[2] * floor_div(q.shape[1], k.shape[1])},
        combined={"n"},
    )


@rule_for(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_gradient(grad: TensorType, q: TensorType, k: TensorType, *_: Any, attn_mask: Any = None, **__: Any) -> Rule:
    d = AttentionDims.of(q, k, "m", "n")
    operands = [d.query, d.query, d.key, d.key, d.query, d.rows, *[d.scores] * bool(attn_mask)]
    return Rule(operands, [d.query, d.key, d.key], **KERNEL, local=_cpu_backward)


# The CUDA kernels pad their logsumexp along the queries and count causal positions locally: sequences stay whole.


def _cuda(rows_ndim: int, extras: int, q: Any, k: Any, v: Any, bias: Any = None, *_: Any, **__: Any) -> Rule:
    d = AttentionDims.of(q, k, None, None)
    operands = [d.query, d.key, d.key, *[d.scores] * isinstance(bias, TensorType)]
    return Rule(operands, [d.query, d.query[:rows_ndim], *[None] * extras], **KERNEL)


rule_for(aten._scaled_dot_product_flash_attention.default)(functools.partial(_cuda, 3, 7))
rule_for(aten._scaled_dot_product_efficient_attention.default)(functools.partial(_cuda, 3, 2))
rule_for(aten._scaled_dot_product_cudnn_attention.default)(functools.partial(_cuda, 4, 7))


def _whole(*arguments: Any) -> list[list[Dim]]:
    return [[None] * x.ndim for x in arguments if isinstance(x, TensorType)]


def _cuda_gradient(q: TensorType, k: TensorType, logsumexp: TensorType) -> tuple[AttentionDims, list[Any], list[Any]]:
    d = AttentionDims.of(q, k, None, None)
    return d, [d.query, d.query, d.key, d.key], [d.query, d.query[: logsumexp.ndim]]


@rule_for(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_gradient(grad: Any, q: Any, k: Any, v: Any, out: Any, logsumexp: Any, *rest: Any, **_: Any) -> Rule:
    d, inputs, outputs = _cuda_gradient(q, k, logsumexp)
    return Rule([*inputs, *outputs, *_whole(*rest)], [d.query, d.key, d.key], **KERNEL)


@rule_for(aten._scaled_dot_product_cudnn_attention_backward.default)
def _cudnn_gradient(grad: Any, q: Any, k: Any, v: Any, out: Any, logsumexp: Any, *rest: Any, **_: Any) -> Rule:
    (d, inputs, outputs), (seed, offset, bias, *others) = _cuda_gradient(q, k, logsumexp), rest
    operands = [*inputs, *outputs, *_whole(seed, offset), *[d.scores] * bool(bias), *_whole(*others)]
    return Rule(operands, [d.query, d.key, d.key], **KERNEL)


@rule_for(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_gradient(
    grad: Any, q: Any, k: Any, v: Any, bias: Any, out: Any, logsumexp: Any, *rest: Any, **_: Any
) -> Rule:
    d, inputs, outputs = _cuda_gradient(q, k, logsumexp)
    operands = [*inputs, *[d.scores] * bool(bias), *outputs, *_whole(*rest)]
    return Rule(operands, [d.query, d.key, d.key, d.scores], **KERNEL)
