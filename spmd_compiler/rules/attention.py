"""The fused attention kernels.

Labels: batch `b`, key head `g`, query head within its group `r`, queries `m` and keys `n`. With fewer key heads than
ranks, a cut of the query heads `h` lies in neither `g` nor `r`. Each rank then picks the key heads that it needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import Tile
from spmd_compiler.rules.notation import Dim, Part, Rule, rule_for
from spmd_compiler.sharding.sizes import TensorType, floor_div

aten = torch.ops.aten

KERNEL: dict[str, Any] = {"contraction": True, "exact_strides": True}


# They are tagged as random for their dropout, which capture takes out of them.
NEVER_DRAW = {
    getattr(aten, f"_scaled_dot_product_{kernel}{end}").default
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    for end in ("", "_backward")
}

BIAS_ALIGNMENT = 8  # elements
# The kernels that refuse a bias whose strides are not multiples of that, and its place among their arguments.
ALIGN_BIAS = {
    aten._scaled_dot_product_efficient_attention.default: 3,
    aten._scaled_dot_product_efficient_attention_backward.default: 4,
}


class AttentionDims:
    def __init__(self, query: TensorType, key: TensorType, m: str | None = None, n: str | None = None) -> None:
        self.group = floor_div(query.shape[1], key.shape[1])
        self.heads = (Part("g", key.shape[1]), Part("r", self.group))
        self.query: list[Dim] = ["b", self.heads, m, None]
        self.key: list[Dim] = ["b", "g", n, None]
        self.rows = self.query[:3]  # a value per query, such as the logsumexp
        self.scores = [*self.rows, n]

    def rule(self, operands: list, results: list, local: Callable[..., Any] | None = None, **traits: Any) -> Rule:
        """The operands start with the query, or with a gradient and then the query."""
        at = operands.index(self.key)

        def with_key_heads(site: Site, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(local, site) if local else site.op
            if not site.axes("h"):
                return run(*args, **kwargs)
            keys = args[at : at + 2]
            picked = site.operands[0].positions(1, args[0].device) // site.operands[0].evaluate(self.group)
            picked = picked.clamp(max=keys[0].shape[1] - 1)
            made = list(run(*args[:at], *(x.index_select(1, picked) for x in keys), *args[at + 2 :], **kwargs))
            if self.key in results:
                made[1:3] = [torch.zeros_like(x).index_add(1, picked, g) for x, g in zip(keys, made[1:3], strict=True)]
            return tuple(made)

        spanning = {"h": self.heads} if 1 not in (size for _, size in self.heads) else {}
        return Rule(operands, results, local=with_key_heads, spanning=spanning, chunked={"h"}, **KERNEL, **traits)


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
    d = AttentionDims(q, k, "m", "n")
    operands = [d.query, d.key, d.key, *[d.scores] * bool(attn_mask)]
    exchanged = {"n": lambda ranks: (ranks - 1) * q.shape[2] * d.group}
    return d.rule(operands, [d.query, d.rows], _cpu_forward, fill={1: 0, 2: 0}, exchanged=exchanged, combined={"n"})


@rule_for(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_gradient(grad: TensorType, q: TensorType, k: TensorType, *_: Any, attn_mask: Any = None, **__: Any) -> Rule:
    d = AttentionDims(q, k, "m", "n")
    operands = [d.query, d.query, d.key, d.key, d.query, d.rows, *[d.scores] * bool(attn_mask)]
    return d.rule(operands, [d.query, d.key, d.key], _cpu_backward)


# The CUDA kernels pad their logsumexp along the queries and count causal positions locally: sequences stay whole.


def _work(op: Any, products: int, key: TensorType, args: tuple) -> dict[str, Any]:
    """Each of the kernel's products pairs a query with every key, or with half of them on average if it is causal."""
    is_causal = any(x for formal, x in zip(op._schema.arguments, args, strict=False) if formal.name == "is_causal")
    return {"passes": products * key.shape[2], "density": 0.5 if is_causal else 1.0}


def _aligned(bias: Tensor) -> Tensor:
    """With rows that start on boundaries, as torch pads them before the call. A shard has lost that padding."""
    length = bias.shape[-1]
    if statically_known_true(length % BIAS_ALIGNMENT == 0) and statically_known_true(bias.stride(-1) == 1):
        return bias
    distinct = bias
    for dim, stride in enumerate(bias.stride()[:-1]):
        if statically_known_true(stride == 0):
            distinct = distinct.narrow(dim, 0, 1)
    padded = F.pad(distinct, (0, BIAS_ALIGNMENT - length % BIAS_ALIGNMENT)).contiguous()
    return padded[..., :length].expand(bias.shape)


def _with_aligned_bias(site: Site, *args: Any, **kwargs: Any) -> Any:
    at = ALIGN_BIAS[site.op]
    bias = None if args[at] is None else _aligned(args[at])
    return site.op(*args[:at], bias, *args[at + 1 :], **kwargs)


def _cuda(op: Any, rows_ndim: int, extras: int, *args: Any, **_: Any) -> Rule:
    d = AttentionDims(args[0], args[1])
    operands = [d.query, d.key, d.key, *(d.scores for bias in args[3:4] if isinstance(bias, TensorType))]
    results = [d.query, d.query[:rows_ndim], *[None] * extras]
    return d.rule(operands, results, _with_aligned_bias if op in ALIGN_BIAS else None, **_work(op, 2, args[1], args))


def _cuda_gradient(op: Any, *args: Any, **_: Any) -> Rule:
    """The three kernels take the same tensors, in different orders."""
    d = AttentionDims(args[1], args[2])
    by_name = {"key": d.key, "value": d.key, "attn_bias": d.scores}
    by_name |= dict.fromkeys(("grad_out", "grad_out_", "query", "out", "logsumexp"), d.query)
    operands = [
        by_name.get(formal.name, [None] * x.ndim)[: x.ndim]
        for formal, x in zip(op._schema.arguments, args, strict=False)
        if isinstance(x, TensorType)
    ]
    results = [d.query, d.key, d.key, d.scores][: len(op._schema.returns)]
    return d.rule(operands, results, _with_aligned_bias if op in ALIGN_BIAS else None, **_work(op, 5, args[2], args))


for _name, _rows_ndim, _extras in (("flash", 3, 7), ("efficient", 3, 2), ("cudnn", 4, 7)):
    _forward, _backward = (
        getattr(aten, f"_scaled_dot_product_{_name}_attention{end}").default for end in ("", "_backward")
    )
    rule_for(_forward)(functools.partial(_cuda, _forward, _rows_ndim, _extras))
    rule_for(_backward)(functools.partial(_cuda_gradient, _backward))
