"""Creates an optimizer's state while its first step is traced. That step then has the same graph as all later ones."""

import functools
from typing import Any

import torch
from torch._dynamo.variables.base import VariableTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.capture.origins import example, origin_of
from spmd_compiler.mesh import Placed, cut_further
from spmd_compiler.planning.plans import planned_state


def create_state(tx: Any, optimizer: torch.optim.Optimizer, group: Any, list_count: int) -> None:
    """`group` is traced. The stock `_init_group` fills `list_count` lists, and makes what state is missing."""
    traced = group.getitem_const(tx, VariableTracker.build(tx, "params")).unpack_var_sequence(tx)
    real = optimizer.param_groups[group.source.index]
    batch_axes = functools.cache(functools.partial(_batch_axes, tx))
    for variable, parameter in zip(traced, real["params"], strict=True):
        grad = VariableTracker.build(tx, getattr).call_function(tx, [variable, VariableTracker.build(tx, "grad")], {})
        if grad.is_python_constant():
            continue
        if not optimizer.state.get(parameter):
            before, parameter.grad = parameter.grad, parameter.detach()
            try:
                optimizer._init_group(real | {"params": [parameter]}, *([] for _ in range(list_count)))
            finally:
                parameter.grad = before
        for name, x in list(optimizer.state.get(parameter, {}).items()):  # also what was loaded from a checkpoint
            if isinstance(x, DTensor):
                optimizer.state[parameter][name] = _sharded(x, parameter, batch_axes(x.device_mesh))
            elif isinstance(x, torch.Tensor):
                optimizer.state[parameter][name] = x.to(parameter.device)


def _batch_axes(tx: Any, mesh: DeviceMesh) -> set[int]:
    inputs = [example(variable.as_proxy().node) for variable in tx.output.input_source_to_var.values()]
    placed = [origin.placed for x in inputs if (origin := origin_of(x)) and not x.requires_grad]
    return {
        axis for each in placed if each and each.mesh == mesh for axis, p in enumerate(each.placements) if p.is_shard(0)
    }


def _sharded(x: DTensor, parameter: torch.Tensor, batch_axes: set[int]) -> DTensor:
    """Where the batch is cut, a gradient is reduced anyway. Updating a shard and gathering costs no more bytes."""
    planned = planned_state(parameter) if x.shape == parameter.shape else None
    placements = planned or cut_further(Placed.of(x), x.shape, batch_axes).placements
    return x if placements == x.placements else x.redistribute(placements=placements).clone()
