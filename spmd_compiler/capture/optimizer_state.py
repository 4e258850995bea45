"""Creates an optimizer's state while its first step is traced. That step then has the same graph as all later ones."""

from typing import Any

import torch
from torch._dynamo.utils import unpack_iterable
from torch._dynamo.variables.base import VariableTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spmd_compiler.capture.origins import example, origin_of

SMALLEST_SHARDED = 4096  # elements


def create_state(tx: Any, optimizer: torch.optim.Optimizer, group: Any, list_count: int) -> None:
    """`group` is traced. The stock `_init_group` fills `list_count` lists, and makes what state is missing."""
    traced = unpack_iterable(tx, group.getitem_const(tx, VariableTracker.build(tx, "params")))
    real = tx.output.resolve_source_value(group.source)
    for variable, parameter in zip(traced, real["params"], strict=True):
        grad = VariableTracker.build(tx, getattr).call_function(tx, [variable, VariableTracker.build(tx, "grad")], {})
        if optimizer.state.get(parameter) or grad.is_python_constant():
            continue
        before, parameter.grad = parameter.grad, parameter.detach()
        try:
            optimizer._init_group(real | {"params": [parameter]}, *([] for _ in range(list_count)))
        finally:
            parameter.grad = before
        for name, x in list(optimizer.state.get(parameter, {}).items()):
            if isinstance(x, DTensor):
                optimizer.state[parameter][name] = _sharded(x, _batch_axes(tx, x.device_mesh))
            elif isinstance(x, torch.Tensor):
                optimizer.state[parameter][name] = x.to(parameter.device)


def _batch_axes(tx: Any, mesh: DeviceMesh) -> set[int]:
    inputs = [example(variable.as_proxy().node) for variable in tx.output.input_source_to_var.values()]
    placed = [origin.placed for x in inputs if (origin := origin_of(x)) and not x.requires_grad]
    return {
        axis for each in placed if each and each.mesh == mesh for axis, p in enumerate(each.placements) if p.is_shard(0)
    }


def _sharded(x: DTensor, batch_axes: set[int]) -> DTensor:
    """Where the batch is cut, a gradient is reduced anyway. Updating a shard and gathering costs no more bytes."""
    placements = list(x.placements)
    for axis in sorted(batch_axes):
        taken = {p.dim for p in placements if hasattr(p, "dim")}
        even = [dim for dim, size in enumerate(x.shape) if size % x.device_mesh.size(axis) == 0 and dim not in taken]
        if placements[axis].is_replicate() and even and x.numel() >= SMALLEST_SHARDED:
            placements[axis] = Shard(even[0])
    return x if tuple(placements) == x.placements else x.redistribute(placements=placements).clone()
