"""Attention under a mask that is a formula of vectors, as those of padding, windows and packed documents are.

The mask is made for one tile of queries at a time, and the fused kernel gets only the keys that the tile can see.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local import attention
from spmd_compiler.local.attention import BIAS_ALIGNMENT
from spmd_compiler.rules.attention import AttentionDims
from spmd_compiler.rules.notation import Rule, rule_for
from spmd_compiler.sharding.sizes import TensorType

aten = torch.ops.aten

TILE = 256  # queries on a CPU, and four times as many on a GPU

_library = torch.library.Library("spmd", "FRAGMENT")
_MASK = "Tensor[] vectors, str formula, float? scale"
_library.define(f"masked_attention(Tensor q, Tensor k, Tensor v, {_MASK}) -> (Tensor, Tensor)")
_library.define(
    f"masked_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor logsumexp, {_MASK})"
    " -> (Tensor, Tensor, Tensor)"
)

masked_attention = torch.ops.spmd.masked_attention.default
masked_attention_backward = torch.ops.spmd.masked_attention_backward.default


def encoded(calls: Sequence[tuple[Any, Sequence[Any]]]) -> str:
    """Of ops and their arguments. An argument `[n]` is the nth value: the vectors come first, and then the results."""
    return json.dumps([[str(op), args] for op, args in calls], default=str)


@functools.lru_cache(maxsize=64)
def _decoded(formula: str) -> list[tuple[Any, list[Any]]]:
    def constant(x: Any) -> Any:
        return getattr(torch, x.removeprefix("torch.")) if isinstance(x, str) else x

    return [
        (functools.reduce(getattr, op.split("."), torch.ops), list(map(constant, args)))
        for op, args in json.loads(formula)
    ]


def _mask(vectors: Sequence[Tensor], formula: str, rows: slice, columns: slice) -> Tensor:
    def part(x: Tensor) -> Tensor:
        x = x[(None,) * (4 - x.ndim)] if x.ndim else x
        return x[..., rows if x.shape[2] > 1 else slice(1), columns if x.shape[3] > 1 else slice(1)] if x.ndim else x

    values = list(map(part, vectors))
    for op, args in _decoded(formula):
        values.append(op(*(values[x[0]] if isinstance(x, list) else x for x in args)))
    return values[-1]


def _tiles(q: Tensor, k: Tensor, vectors: Sequence[Tensor], formula: str) -> Iterator[tuple[slice, slice, Tensor]]:
    """The queries, the keys and the bias of each. The host waits once, to learn which keys."""
    size, keys = TILE if q.is_cpu else 4 * TILE, torch.arange(k.shape[2], device=k.device)
    tiles, bounds = [slice(start, start + size) for start in range(0, q.shape[2], size)], []
    for rows in tiles:
        is_seen = _mask(vectors, formula, rows, slice(None)).amax((0, 1, 2)) != -torch.inf
        bounds.append(torch.stack([keys.masked_fill(~is_seen, len(keys) - 1).amin(), (keys * is_seen).amax()]))
    for rows, (first, last) in zip(tiles, torch.stack(bounds).tolist(), strict=True):
        columns = slice(min(first, last) // BIAS_ALIGNMENT * BIAS_ALIGNMENT, last + 1)
        shape = (*q[:, :, rows].shape[:3], columns.stop - columns.start)
        yield rows, columns, _mask(vectors, formula, rows, columns).expand(shape)


def _forward(q: Tensor, k: Tensor, v: Tensor, vectors: list[Tensor], formula: str, scale: Any) -> tuple[Tensor, Tensor]:
    op = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_efficient_attention
    out, logsumexp = attention.results(q, k, v)
    for rows, keys, bias in _tiles(q, k, vectors, formula):
        out[:, :, rows], logsumexp[:, :, rows] = attention.forward(op.default, q, k, v, rows, keys, scale, bias=bias)
    return out, logsumexp


def _backward(*args: Any) -> tuple[Tensor, ...]:
    *tensors, vectors, formula, scale = args
    kernel = "flash_attention_for_cpu" if tensors[0].is_cpu else "efficient_attention"
    op, seed = getattr(aten, f"_scaled_dot_product_{kernel}_backward").default, torch.tensor(0, device="cpu")
    gradients = attention.Gradients(op, scale, [seed, seed], *tensors)
    for rows, keys, bias in _tiles(tensors[1], tensors[2], vectors, formula):
        gradients.add(rows, keys, bias=bias)
    return gradients.totals()


attention.register(_library, "masked_attention", _forward, _backward)

_WORK: dict[str, Any] = {"density": 0.5, "causal": {"m"}}  # most such masks are causal too


@rule_for(masked_attention)
def _rule(q: TensorType, k: TensorType, v: TensorType, vectors: list[TensorType], *_: Any) -> Rule:
    d = AttentionDims(q, k, "m")
    return d.rule([d.query, d.key, d.key, *[d.scores] * len(vectors)], [d.query, d.rows], passes=2, **_WORK)


@rule_for(masked_attention_backward)
def _gradient_rule(grad: TensorType, q: TensorType, k: TensorType, *others: Any) -> Rule:
    d = AttentionDims(q, k, "m")
    operands = [d.query, d.query, d.key, d.key, d.query, d.rows, *[d.scores] * len(others[3])]
    return d.rule(operands, [d.query, d.key, d.key], passes=5, **_WORK)
