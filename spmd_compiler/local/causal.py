"""Causal attention of some runs of queries over all the keys, from fused kernels on blocks that need no mask.

A run sees all the keys before it, and a triangle of its own. The kernels skip what lies beyond.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmd_compiler.local.tile import Tile, pad_dim
from spmd_compiler.sharding.layout import local_size

SEQUENCE = 2  # the dim

type Forward = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]  # q, k, v, is_causal: out, logsumexp
type Backward = Callable[[Sequence[Tensor], Tensor, Tensor, bool], Sequence[Tensor]]  # what is by query, k, v, ...


def runs_of(queries: Tile) -> tuple[list[Any], Any]:
    """Where this rank's runs start, and their one length."""
    parts, mesh = queries.factors(SEQUENCE), queries.mesh
    last = max(index for index, part in enumerate(parts) if part.axis is not None)
    starts: list[Any] = [0]
    for index, part in enumerate(parts):
        size, count = queries.evaluate(part.size), queries.evaluate(local_size(part, mesh.ranks))
        first = 0 if part.axis is None else count * mesh.coordinate[part.axis]
        starts = [start * size + first + digit for start in starts for digit in range(count if index < last else 1)]
    return starts, queries.shape[SEQUENCE] // len(starts)


def _span(x: Tensor, start: Any, length: Any) -> Tensor:
    return x.narrow(SEQUENCE, start, length)


def _is_zero(size: Any) -> bool:
    return statically_known_true(size == 0)


def _covering(queries: Tile, x: Tensor) -> Tensor:
    """Keys for the queries that are padding. No other query sees them."""
    surplus = queries.evaluate(queries.padded_extent(SEQUENCE) - queries.tensor.shape[SEQUENCE])
    return x if _is_zero(surplus) else pad_dim(x, SEQUENCE, 0, surplus)


def forward(kernel: Forward, queries: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    (starts, length), k, v = runs_of(queries), _covering(queries, k), _covering(queries, v)
    outs, sums = [], []
    for index, start in enumerate(starts):
        rows = _span(q, index * length, length)
        out, total = kernel(rows, _span(k, start, length), _span(v, start, length), True)
        if not _is_zero(start):
            earlier, their_total = kernel(rows, _span(k, 0, start), _span(v, 0, start), False)
            weight = torch.sigmoid(their_total - total)[..., None]
            out = torch.lerp(out.to(weight.dtype), earlier.to(weight.dtype), weight).to(out.dtype)
            total = torch.logaddexp(total, their_total)
        outs.append(out)
        sums.append(total)
    return torch.cat(outs, SEQUENCE), torch.cat(sums, SEQUENCE)


def backward(kernel: Backward, queries: Tile, by_query: Sequence[Tensor], k: Tensor, v: Tensor) -> list[Tensor]:
    """It goes by keys, so that their gradients, which are the large ones, hardly overlap."""
    (starts, length), extent = runs_of(queries), k.shape[SEQUENCE]
    k, v, count = _covering(queries, k), _covering(queries, v), queries.shape[SEQUENCE]
    terms: list[list[Tensor]] = [[], [], []]
    for index, (previous, start) in enumerate(itertools.pairwise([0, *starts])):
        row = index * length
        for rows, key, keys, is_causal in [
            (count - row, previous, start - previous, False),
            (length, start, length, True),
        ]:
            if not _is_zero(keys):
                own = [_span(x, row, rows) for x in by_query]
                made = kernel(own, _span(k, key, keys), _span(v, key, keys), is_causal)
                margins = [(row, count - row - rows), *[(key, extent - key - keys)] * 2]
                for each, x, margin in zip(terms, made, margins, strict=False):
                    each.append(pad_dim(x.to(torch.promote_types(x.dtype, torch.float32)), SEQUENCE, *margin))
    return [functools.reduce(torch.add, each).to(k.dtype) for each in terms]
