"""Causal attention of some runs of queries over all the keys, from fused kernels on blocks that need no mask.

A run sees all the keys before it, and a triangle of its own. The loops are inside two ops, so that the blocks' results
are added up in place and compile to nothing.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch._library.utils import lookup_op

from spmd_compiler.local import attention
from spmd_compiler.local.tile import Tile
from spmd_compiler.sharding.layout import local_size

SEQUENCE = 2  # the dim

_library = torch.library.Library("spmd", "FRAGMENT")
_RUNS = "SymInt[] starts, str kernel, float? scale"
_library.define(f"causal_runs(Tensor q, Tensor k, Tensor v, {_RUNS}) -> (Tensor, Tensor)")
_library.define(
    "causal_runs_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor logsumexp, Tensor[] seeds, "
    f"{_RUNS}) -> (Tensor, Tensor, Tensor)"
)

causal_runs = torch.ops.spmd.causal_runs.default
causal_runs_backward = torch.ops.spmd.causal_runs_backward.default


def starts_of(queries: Tile) -> list[Any]:
    """Where this rank's runs start. They have one length."""
    parts, mesh = queries.factors(SEQUENCE), queries.mesh
    last = max(index for index, part in enumerate(parts) if part.axis is not None)
    starts: list[Any] = [0]
    for index, part in enumerate(parts):
        size, count = queries.evaluate(part.size), queries.evaluate(local_size(part, mesh.ranks))
        first = 0 if part.axis is None else count * mesh.coordinate[part.axis]
        starts = [start * size + first + digit for start in starts for digit in range(count if index < last else 1)]
    return starts


def _runs(q: Tensor, k: Tensor, starts: list[int]) -> list[tuple[slice, slice]]:
    """Each one's rows in the shard and in the sequence, without the padding."""
    length = q.shape[SEQUENCE] // len(starts)
    runs = [(index * length, start, min(length, k.shape[SEQUENCE] - start)) for index, start in enumerate(starts)]
    return [(slice(row, row + count), slice(start, start + count)) for row, start, count in runs if count > 0]


def _forward(q: Tensor, k: Tensor, v: Tensor, starts: list[int], kernel: str, scale: Any) -> tuple[Tensor, Tensor]:
    op, (out, logsumexp) = lookup_op(kernel), attention.results(q, k, v)
    for rows, own in _runs(q, k, starts):
        made, total = attention.forward(op, q, k, v, rows, own, scale, is_causal=True)
        if own.start:
            earlier, their_total = attention.forward(op, q, k, v, rows, slice(own.start), scale)
            weight = torch.sigmoid(their_total - total)[..., None]
            made, total = made.to(weight.dtype).lerp_(earlier.to(weight.dtype), weight), total.logaddexp(their_total)
        out[:, :, rows], logsumexp[:, :, rows] = made, total
    return out, logsumexp


def _backward(*args: Any) -> tuple[Tensor, ...]:
    """It goes by keys, so that their gradients, which are the large ones, are each made about once."""
    *tensors, seeds, starts, kernel, scale = args
    gradients, runs = (
        attention.Gradients(lookup_op(kernel), scale, seeds, *tensors),
        _runs(tensors[1], tensors[2], starts),
    )
    for (_, previous), (rows, own) in itertools.pairwise([(slice(0), slice(0, 0)), *runs]):
        if own.start:
            gradients.add(slice(rows.start, runs[-1][0].stop), slice(previous.start, own.start))
        gradients.add(rows, own, is_causal=True)
    return gradients.totals()


attention.register(_library, "causal_runs", _forward, _backward)
