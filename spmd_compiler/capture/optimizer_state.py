"""Creates an optimizer's state while its first step is traced. That step then has the same graph as all later ones."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch._dynamo.variables.base import VariableTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.base.errors import SpmdError, calling_line
from spmd_compiler.base.options import planned_options, planned_state
from spmd_compiler.capture.guards import inputs_of
from spmd_compiler.capture.inductor import parse_options
from spmd_compiler.cost.collectives import CostModel
from spmd_compiler.cost.updates import is_better_replicated
from spmd_compiler.runtime import progress
from spmd_compiler.sharding.layout import batch_axes
from spmd_compiler.sharding.mesh import Mesh, Placed, cut_further
from spmd_compiler.sharding.sizes import Symbols
from spmd_compiler.sharding.stages import whole_mesh


def create_state(tx: Any, traced: Any, list_count: int) -> None:
    """`traced` stands for the optimizer. Its stock `_init_group` fills `list_count` lists, and makes missing state."""
    optimizer = traced.value
    if optimizer.state in tx.output.side_effects:  # Dynamo has read it, and would guard on changes that it never saw
        return
    groups = zip(_attribute(tx, traced, "param_groups").unpack_var_sequence(tx), optimizer.param_groups, strict=True)
    trained = [(real, each.value) for group, real in groups for each in with_gradients(tx, group, real)]
    axes_of = functools.cache(functools.partial(_axes_to_cut, tx, [parameter for _, parameter in trained]))
    for real, parameter in trained:
        if not optimizer.state.get(parameter):
            before, parameter.grad = parameter.grad, parameter.detach()
            try:
                optimizer._init_group(real | {"params": [parameter]}, *([] for _ in range(list_count)))
            finally:
                parameter.grad = before
        for name, x in list(optimizer.state.get(parameter, {}).items()):  # also what was loaded from a checkpoint
            if isinstance(x, DTensor):
                if not real.get("fused"):  # run eagerly, a fused kernel would silently mix unlike shards
                    _shard(x, parameter, axes_of(x.device_mesh))
            elif isinstance(x, torch.Tensor):
                optimizer.state[parameter][name] = x.to(parameter.device)


class Trained(NamedTuple):
    value: torch.Tensor
    variable: Any
    gradient: Any


def with_gradients(tx: Any, group: Any, real: dict) -> Iterator[Trained]:
    """Each of a group's parameters that has a gradient at this point of the trace."""
    variables = group.getitem_const(tx, VariableTracker.build(tx, "params")).unpack_var_sequence(tx)
    for variable, parameter in zip(variables, real["params"], strict=True):
        if not (gradient := _attribute(tx, variable, "grad")).is_python_constant():
            yield Trained(parameter, variable, gradient)


def _attribute(tx: Any, variable: Any, name: str) -> Any:
    return VariableTracker.build(tx, getattr).call_function(tx, [variable, VariableTracker.build(tx, name)], {})


def _axes_to_cut(tx: Any, parameters: list[torch.Tensor], mesh: DeviceMesh) -> list[int]:
    """Those that cut the batch, unless the step is faster there with a replicated update."""
    data = [x for _, x, _ in inputs_of(tx) if isinstance(x, DTensor) and x.device_mesh == whole_mesh(mesh)]
    data = [x for x in data if not x.requires_grad and not isinstance(x, nn.Parameter)]
    if not (axes := [axis for axis in sorted(batch_axes(x.placements for x in data)) if mesh.size(axis) > 1]):
        return []
    options = parse_options(planned_options(parameters) | _given_options(tx), None, mesh.device_type, False)
    cost = CostModel(Mesh(whole_mesh(mesh)), options.profile, Symbols())
    tokens = max(_per_rank(x) // (max(x.shape[-1], 1) if x.is_floating_point() and x.ndim else 1) for x in data)

    def stays_replicated(axis: int) -> bool:
        whole = [x for x in parameters if isinstance(x, DTensor) and x.device_mesh == mesh]
        whole = [x for x in whole if x.placements[axis].is_replicate()]
        size = sum(_per_rank(x) * x.dtype.itemsize for x in whole)
        return is_better_replicated(cost, axis, size, sum(map(_per_rank, whole)) * tokens)

    return [axis for axis in axes if not stays_replicated(axis)]


def _per_rank(x: DTensor) -> int:
    """The same number on every rank."""
    return x.numel() // math.prod(
        ranks for ranks, p in zip(x.device_mesh.shape, x.placements, strict=True) if p.is_shard()
    )


def _given_options(tx: Any) -> dict[str, Any]:
    """What `torch.compile` will pass to the backend."""
    wrapper = tx.output.compiler_fn
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "kwargs", {}).get("options", {})


def _shard(x: DTensor, parameter: torch.Tensor, axes: Iterable[int]) -> None:
    """Where the batch is cut, a gradient is reduced anyway. Updating a shard and gathering costs no more bytes.

    It is the same tensor afterwards, since the user may hold it. If they hold a view of it, it stays as it is.
    """
    planned = planned_state(parameter) if x.shape == parameter.shape else None
    placements = planned or cut_further(Placed.of(x), x.shape, axes).placements
    if placements != x.placements and not _has_aliases(x._local_tensor):
        with progress.communicating():
            sharded = x.redistribute(placements=placements).clone()
        x._local_tensor = sharded._local_tensor
        x._spec = sharded._spec
        if not planned:
            vars(x)["__reduce_ex__"] = _refuse_pickling


def _has_aliases(x: torch.Tensor) -> bool:
    storage = x.untyped_storage()
    owners = 2 if x._base is None else 3  # `storage`, `x`, and the tensor that DTensor took it as a view of
    return torch._C._storage_Use_Count(storage._cdata) > owners


def _refuse_pickling(protocol: int) -> NoReturn:
    raise SpmdError(
        f"At {calling_line()}, optimizer state is saved that the compiler has sharded over the ranks, so this file "
        "would hold only a part of it. Call spmd_compiler.save(folder, model=..., optimizer=...) on every rank."
    )
