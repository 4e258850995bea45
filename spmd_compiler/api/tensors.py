"""Makes DTensors and their shards outside compiled code."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.sharding.mesh import Mesh, Placed, gathered
from spmd_compiler.sharding.shards import held_positions
from spmd_compiler.sharding.stages import is_elsewhere, stage_of, whole_mesh

type Positions = Sequence[Sequence[int]]  # for each dim, in ascending order


def empty(shape: Sequence[int], dtype: torch.dtype, placed: Placed) -> DTensor:
    with torch.no_grad():
        return dtensor.empty(shape, dtype=dtype, device_mesh=placed.mesh, placements=placed.placements)


def local(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    return gathered(x) if isinstance(x, DTensor) else x


def positions_of(shard: DTensor) -> Positions:
    return [held_positions(extent, dim, Placed.of(shard)) for dim, extent in enumerate(shard.shape)]


def block_at(stored: Any, positions: Positions) -> Tensor:
    """`stored` can be sliced like a tensor. Only the box around the positions is read."""
    block = stored[(*(slice(held[0], held[-1] + 1) for held in positions), ...)]
    for dim, held in enumerate(positions):
        if len(held) < block.shape[dim]:
            block = block.index_select(dim, torch.tensor(held, device="cpu") - held[0])
    return block


def have_equal_shards(x: Tensor, y: Tensor) -> bool:
    return torch.equal(as_bytes(local(x)), as_bytes(local(y)))


def as_bytes(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


def cut(x: Tensor, placed: Placed) -> DTensor:
    """Of a tensor that every rank has. No rank communicates."""
    return dtensor.distribute_tensor(x, placed.mesh, placed.placements, src_data_rank=None)


def from_first_rank(x: Tensor, placed: Placed) -> DTensor:
    shard = dtensor.distribute_tensor(x.detach().to_dense(), whole_mesh(placed.mesh), placed.placements)
    if not stage_of(placed.mesh):
        return shard
    own = shard.to_local().new_empty(0) if is_elsewhere(placed.mesh) else shard.to_local()
    return DTensor.from_local(own, placed.mesh, placed.placements, shape=shard.shape, stride=shard.stride())


def whole_from_first_rank(x: Tensor, device_mesh: DeviceMesh) -> Tensor:
    """A plain tensor on the mesh's device."""
    mesh = Mesh(device_mesh)
    if not (mesh.has_this_rank and x.numel()):
        return x.to(device_mesh.device_type)
    if x.layout == torch.strided:  # as bytes, since the backends send only some dtypes
        received = from_first_rank(as_bytes(x).clone(), Placed.replicated(device_mesh))
        return received.to_local().view(x.dtype).view(x.shape)
    box = [x.cpu()]  # the ranks' sparse tensors need not be of one size
    for axis, group in enumerate(mesh.groups):
        dist.broadcast_object_list(box, group=group, group_src=mesh.group_ranks(axis)[0])
    return box[0].to(device_mesh.device_type)
