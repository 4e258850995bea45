"""`shard_batch`."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError, calling_line
from spmd_compiler.runtime.agreement import require_agreement
from spmd_compiler.sharding.mesh import LayoutArgument, Mesh, parse_placements


def shard_batch(batch: Any, mesh: DeviceMesh, layout: LayoutArgument | None = None) -> Any:
    """Joins the batches that the ranks hold into DTensors, in any nest of sequences, mappings and dataclasses.

    By default the rows are joined over every mesh dimension. Ranks that `layout` replicates must hold the same batch.
    """
    layout = [Shard(0)] * mesh.ndim if layout is None else layout
    tensors: dict[str, torch.Tensor] = {}
    _map_tensors(tensors.setdefault, batch, "batch")
    rows = {name: x for name, x in tensors.items() if x.ndim}
    axes = Mesh(mesh)
    try:
        placements = {name: parse_placements(layout, mesh, x.ndim) for name, x in rows.items()}
        problem = next((f"{name} is a DTensor already" for name, x in rows.items() if isinstance(x, DTensor)), None)
    except SpmdError as error:
        placements, problem = {}, str(error)
    facts = {
        "the shapes of the batch": str([list(x.shape) for x in tensors.values()]),
        "the keys and dtypes of the batch": str({name: x.dtype for name, x in tensors.items()}),
        "the layout": problem or str(list(placements.values())),
    }
    replicating = [axis for axis, p in enumerate(next(iter(placements.values()), ())) if p.is_replicate()]
    replicas = {f"the rows of {name}": x for name, x in rows.items()} if replicating and not problem else {}
    require_agreement(axes, facts, f"shard_batch at {calling_line()}", replicas, replicating)
    if problem:
        raise SpmdError(f"shard_batch at {calling_line()}: {problem}")

    def joined(name: str, x: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(_sent_to(x, mesh.device_type), mesh, placements[name]) if x.ndim else x

    return _map_tensors(joined, batch, "batch")


def _sent_to(x: torch.Tensor, device_type: str) -> torch.Tensor:
    """A plain copy would wait for the last step. This one reads a pinned buffer of its own, since `x` may be reused."""
    if device_type == "cpu" or not x.is_cpu:
        return x
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device_type, non_blocking=True)


def _map_tensors(function: Callable[[str, torch.Tensor], Any], value: Any, name: str) -> Any:
    """A copy of `value` in the same types. pytree does not know a BatchEncoding, or a dataclass."""

    def mapped(path: Any, leaf: Any) -> Any:
        here = name + pytree.keystr(path)
        if isinstance(leaf, torch.Tensor):
            return function(here, leaf)
        if isinstance(leaf, MutableMapping):
            result = copy.copy(leaf)
            result.update(_map_tensors(function, dict(leaf), here))
            return result
        if isinstance(leaf, SimpleNamespace) or (dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)):
            record: Any = copy.copy(leaf)
            for field in list(vars(record)) if hasattr(record, "__dict__") else record.__slots__:
                object.__setattr__(record, field, _map_tensors(function, getattr(leaf, field), f"{here}.{field}"))
            return record
        return leaf

    return pytree.tree_map_with_path(mapped, value)
