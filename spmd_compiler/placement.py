"""Putting tensors and parameters on a mesh."""

import fnmatch
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils import _pytree as pytree

from spmd_compiler.errors import SpmdError
from spmd_compiler.mesh import LayoutArgument, Mesh, parse_placements
from spmd_compiler.options import suggestion
from spmd_compiler.runtime.agreement import require_agreement

Module = TypeVar("Module", bound=nn.Module)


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


def distribute(module: Module, mesh: DeviceMesh, rules: Mapping[str, LayoutArgument]) -> Module:
    """Makes every parameter a DTensor, placed by the first `fnmatch` pattern that matches one of its names.

    Parameters that no pattern matches are replicated, tied ones stay tied, and the values are the first rank's.
    """
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    all_names = [name for each in names.values() for name in each]
    for pattern in rules:
        if not fnmatch.filter(all_names, pattern):
            raise SpmdError(f"the pattern {pattern!r} matches no parameter{suggestion(pattern, all_names, cutoff=0)}")

    placements = {}
    for parameter, aliases in names.items():
        layout: LayoutArgument = next(
            (rules[p] for p in rules if any(fnmatch.fnmatchcase(name, p) for name in aliases)), {}
        )
        try:
            if isinstance(parameter, DTensor):
                raise SpmdError("it is a DTensor already")
            placements[aliases[0]] = parse_placements(layout, mesh, parameter.ndim)
        except SpmdError as error:
            raise SpmdError(f"cannot place {aliases[0]} of shape {list(parameter.shape)}: {error}") from None

    while names:
        parameter = next(iter(names))
        aliases = names.pop(parameter)
        placed = distribute_tensor(parameter.detach(), mesh, placements[aliases[0]])
        replacement = nn.Parameter(placed, parameter.requires_grad)
        for name in aliases:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, replacement)
    return module
