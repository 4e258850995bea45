"""What a rank holds of a DTensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.symbolic_shapes import guard_or_false

from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import chunk


def bounds(size: Any, count: int, index: int) -> tuple[Any, Any]:
    """Of one piece, as `torch.chunk` cuts. It guards only on whether `size` divides, which is the same on all ranks."""
    if guard_or_false(size % count == 0):
        return size // count * index, size // count * (index + 1)
    full = (size + count - 1) // count
    return torch.sym_min(full * index, size), torch.sym_min(full * (index + 1), size)


def shard_shape(shape: Sequence[Any], placed: Placed) -> list[Any]:
    """The shape of this rank's local tensor, which has no padding."""

    def length(*piece: Any) -> Any:
        start, stop = bounds(*piece)
        return stop - start

    shape = list(shape)
    for dim, blocks, ranks, rank in splits(placed):
        shape[dim] = sum(length(length(shape[dim], blocks, block), ranks, rank) for block in range(blocks))
    return shape


def padded_shape(shape: Sequence[int], placed: Placed) -> list[int]:
    shape = list(shape)
    for dim, _, ranks, _ in splits(placed):
        shape[dim] = chunk(shape[dim], ranks)
    return shape


def held_positions(extent: int, dim: int, placed: Placed) -> list[int]:
    """The global positions along `dim` of this rank's local tensor."""

    def piece(positions: Sequence[int], count: int, index: int) -> Sequence[int]:
        return positions[slice(*bounds(len(positions), count, index))]

    held: Sequence[int] = range(extent)
    for _, blocks, ranks, rank in (split for split in splits(placed) if split[0] == dim):
        held = [at for block in range(blocks) for at in piece(piece(held, blocks, block), ranks, rank)]
    return list(held)


def splits(placed: Placed) -> Iterator[tuple[int, int, int, int]]:
    """For each placement that cuts: the dim, its number of blocks, the ranks that share a block, and this rank."""
    coordinate = placed.mesh.get_coordinate() or [0] * placed.mesh.ndim
    for ranks, rank, placement in zip(placed.mesh.shape, coordinate, placed.placements, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            yield placement.dim, getattr(placement, "split_factor", 1), ranks, rank
