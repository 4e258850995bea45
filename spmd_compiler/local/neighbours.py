"""Fetches any runs of a cut dim from the ranks that hold them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.collectives import RaggedTransfer
from spmd_compiler.sharding.runs import Runs, overlap

RunsByRank = Callable[[int], Runs]


def fetch(x: Tensor, dim: int, held: RunsByRank, wanted: RunsByRank, ranks: int, me: int, fill: Any) -> RaggedTransfer:
    """The transfer after which this rank has its `wanted` runs. Positions that no rank holds become `fill`."""
    arriving = [overlap(held(peer), wanted(me)) for peer in range(ranks)]

    def shape(length: int) -> list[Any]:
        return [*x.shape[:dim], length, *x.shape[dim + 1 :]]

    def outgoing(peer: int) -> Tensor:
        parts = [x.narrow(dim, piece.source, piece.length) for piece in overlap(held(me), wanted(peer))]
        return _joined(parts or [x.narrow(dim, 0, 0)], dim)

    def assemble(received: list[Tensor]) -> Tensor:
        placed = {}
        for pieces, message in zip(arriving, received, strict=True):
            offset = 0
            for piece in pieces:
                placed[piece.target] = message.narrow(dim, offset, piece.length)
                offset += piece.length
        parts, position, end = [], 0, sum(run.length for run in wanted(me))
        for target in [*sorted(placed), end]:
            if target > position:
                parts.append(x.new_full(shape(target - position), fill))
            if target < end:
                parts.append(placed[target])
                position = target + placed[target].shape[dim]
        return _joined(parts, dim)

    shapes = [shape(sum(piece.length for piece in pieces)) for pieces in arriving]
    return RaggedTransfer([outgoing(peer) for peer in range(ranks)], shapes, assemble)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
