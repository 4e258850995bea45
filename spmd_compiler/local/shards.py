"""Between a graph's padded shards and the local tensors that DTensors hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.local.tile import Tile, leading, pad_dim
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.shards import held_positions, shard_shape
from spmd_compiler.sharding.sizes import Size, is_static


def pad(x: Tensor, shape: Sequence[Any]) -> Tensor:
    for dim, size in enumerate(shape):
        if not statically_known_true(x.shape[dim] == size):
            x = pad_dim(x, dim, 0, size - x.shape[dim])
    return x


def trim(x: Tensor, shape: Sequence[Any]) -> Tensor:
    for dim, size in enumerate(shape):
        if not statically_known_true(x.shape[dim] == size):
            x = leading(x, dim, size)
    return x


def to_local(x: Tensor, tile: Tile, placed: Placed) -> Tensor:
    shape, regular = [tile.evaluate(size) for size in tile.tensor.shape], tile.mesh.regular(placed, tile.tensor.shape)
    x = trim(x, shard_shape(shape, regular))
    for dim, kept in _irregular_positions(tile, placed, regular).items():
        x = x.index_select(dim, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def from_local(x: Tensor, tile: Tile, placed: Placed) -> Tensor:
    shape, regular = [tile.evaluate(size) for size in tile.tensor.shape], tile.mesh.regular(placed, tile.tensor.shape)
    for size, expected in zip(x.shape, shard_shape(shape, placed), strict=True):
        if size != expected:
            raise SpmdError(f"from_local got a local tensor of shape {tuple(x.shape)} for the global shape {shape}")
    for dim, kept in _irregular_positions(tile, placed, regular).items():
        zeros = x.new_zeros([*x.shape[:dim], tile.shape[dim], *x.shape[dim + 1 :]])
        x = zeros.index_copy(dim, torch.tensor(kept, dtype=torch.int64, device=x.device), x)
    return pad(x, tile.shape)


def _irregular_positions(tile: Tile, placed: Placed, regular: Placed) -> dict[int, list[int]]:
    """For each dim with an irregular placement: where this rank's elements lie in its shard under `regular`."""
    found = {}
    for given, kept in zip(placed.placements, regular.placements, strict=True):
        if given != kept and isinstance(given, Shard | _StridedShard):
            extent = int(tile.evaluate(tile.tensor.shape[given.dim]))
            index = {position: at for at, position in enumerate(held_positions(extent, given.dim, regular))}
            found[given.dim] = [index[position] for position in held_positions(extent, given.dim, placed)]
    return found


def in_storage(x: Tensor, storage: tuple[Size, tuple[Size, ...], Size], evaluate: Callable[[Size], Any]) -> Tensor:
    """`x` at the offset and strides, in a storage of the length, that it had when it was traced."""
    length, strides, offset = storage
    view = (x.shape, [evaluate(stride) for stride in strides], evaluate(offset))
    if is_static(*strides) and offset == 0 and x.storage_offset() == 0 and x.stride() == strides:
        return x
    once = x[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]  # an expanded dim has one element
    return x.new_zeros(evaluate(length)).as_strided_scatter(once, once.shape, *view[1:]).as_strided(*view)
