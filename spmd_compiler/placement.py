"""Putting tensors on a mesh."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils import _pytree as pytree

from spmd_compiler.mesh import LayoutArgument, Mesh, parse_placements
from spmd_compiler.runtime.agreement import require_agreement


def constrain(x: torch.Tensor, layout: LayoutArgument) -> torch.Tensor:
    """Pins the layout of `x` at this point. A plain tensor passes through, so the program still runs on one device."""
    if not isinstance(x, DTensor):
        return x
    return x.redistribute(placements=parse_placements(layout, x.device_mesh, x.ndim))


def shard_batch(batch: Any, mesh: DeviceMesh, layout: LayoutArgument | None = None) -> Any:
    """Joins the batches that the ranks hold into DTensors, in any nest of lists and dicts.

    By default the rows are joined over every mesh dimension. Ranks that `layout` replicates must hold the same batch.
    """

    def join(local: torch.Tensor) -> torch.Tensor:
        if not local.ndim:
            return local
        placements = parse_placements([Shard(0)] * mesh.ndim if layout is None else layout, mesh, local.ndim)
        return DTensor.from_local(local, mesh, placements)

    shapes = [list(x.shape) for x in pytree.tree_leaves(batch) if isinstance(x, torch.Tensor)]
    require_agreement(Mesh(mesh), {"the shapes of the batch": str(shapes)}, "shard_batch")
    return pytree.tree_map_only(torch.Tensor, join, batch)
