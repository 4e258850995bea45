"""Runs an op that does not trace even alone: on gathered operands, so that none of stock DTensor's rules is trusted."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError, calling_line
from spmd_compiler.runtime.agreement import require_agreement
from spmd_compiler.runtime.boundary import shard_of
from spmd_compiler.runtime.views import CopiedView, replay
from spmd_compiler.sharding.mesh import Mesh, Placed, gathered

_REORDER_IN_PLACE = {"t_", "transpose_", "unsqueeze_", "squeeze_"}


@torch.compiler.disable
def read_whole(function: Any, args: tuple, kwargs: dict) -> Any:
    """One rank may read a replicated value by itself."""
    args, kwargs = pytree.tree_map_only(DTensor, gathered, (args, kwargs))
    return function(*args, **kwargs)


@torch.compiler.disable
def run_whole(function: Any, args: tuple, kwargs: dict) -> Any:
    name, leaves = getattr(function, "__name__", ""), pytree.tree_leaves((args, kwargs))
    dtensors = [x for x in leaves if isinstance(x, DTensor)]
    if name in _REORDER_IN_PLACE and type(x := args[0]) is DTensor and not x.requires_grad:
        _adopt(x, getattr(x, name[:-1])(*args[1:], **kwargs))
        return x
    if not dtensors:
        return function(*args, **kwargs)
    mesh = Mesh.covering(x.device_mesh for x in dtensors)
    _require_same_call(mesh, name, args, kwargs)

    bases = {id(base): base for base in map(_base_of, dtensors)}
    wholes = {key: _gathered(base) for key, base in bases.items()}
    operands = {id(x): _view_like(x, wholes[id(_base_of(x))]) for x in dtensors}
    generators = [torch.default_generator, *(x for x in leaves if isinstance(x, torch.Generator))]
    versions, states = {key: x._version for key, x in wholes.items()}, _states(generators, mesh)
    whole_args, whole_kwargs = pytree.tree_map_only(DTensor, lambda x: operands[id(x)], (args, kwargs))
    result = function(*whole_args, **whole_kwargs)
    is_random = not all(map(torch.equal, states, _states(generators, mesh), strict=True))

    for key, whole in wholes.items():
        if whole._version != versions[key]:
            _write(bases[key], _first_ranks(whole, mesh) if is_random else whole)
    given = {id(x): x for x in leaves} | {id(operands[id(x)]): x for x in dtensors}

    def as_result(x: Tensor) -> Tensor:
        if id(x) in given or x.layout is not torch.strided:
            return given.get(id(x), x)
        return DTensor.from_local(_first_ranks(x, mesh) if is_random else x, dtensors[0].device_mesh)

    return pytree.tree_map_only(Tensor, as_result, result)


@torch.compiler.disable
def rebind(x: Tensor, value: Tensor) -> None:
    """`x.data = value`. Stock DTensor changes only its wrapper, and keeps the old shard."""
    with torch.no_grad():
        if not isinstance(x, DTensor):
            x.data = gathered(value)
            return
        if isinstance(x, CopiedView) or isinstance(value, CopiedView):
            raise SpmdError(
                f"At {calling_line()}, `.data =` or set_() is given a view that cuts across the shards of its base. "
                "No DTensor can share that memory; pass a clone()."
            )
        if not isinstance(value, DTensor):
            require_agreement(Mesh(x.device_mesh), {}, calling_line(), {"the new data": value})
            value = DTensor.from_local(value, x.device_mesh)
        if value.shape == x.shape and Placed.of(value) != Placed.of(x):
            value = _placed_like(gathered(value), x)
        _adopt(x, value)


def _require_same_call(mesh: Mesh, name: str, args: tuple, kwargs: dict) -> None:
    """What is only written may hold anything."""
    read = pytree.tree_leaves((args[name in ("__setitem__", "copy_") :], kwargs | {"out": None}))
    plain = {f"operand {i}": x for i, x in enumerate(read) if isinstance(x, Tensor) and not isinstance(x, DTensor)}
    numbers = [x for x in read if isinstance(x, int | float | slice)]
    require_agreement(mesh, {"the program": f"{name} with {numbers}"}, calling_line(), plain)


def _base_of(x: DTensor) -> DTensor:
    return x.base if isinstance(x, CopiedView) and x.can_be_replayed() else x


def _gathered(x: DTensor) -> Tensor:
    with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):  # it needs a version
        return gathered(x).clone()


def _view_like(x: Any, whole: Tensor) -> Tensor:
    return whole if _base_of(x) is x else replay(whole, x.steps)


def _states(generators: list[torch.Generator], mesh: Mesh) -> list[Tensor]:
    device_type = mesh.device_mesh.device_type
    on_device = [] if device_type == "cpu" else [torch.get_device_module(device_type).get_rng_state()]
    return [generator.get_state() for generator in generators] + on_device


def _first_ranks(x: Tensor, mesh: Mesh) -> Tensor:
    x.data.copy_(distribute_tensor(x.detach().contiguous(), mesh.device_mesh).to_local())
    return x


def _write(x: DTensor, whole: Tensor) -> None:
    if whole.shape != x.shape:  # resized, as by `out=`
        _adopt(x, DTensor.from_local(whole.detach(), x.device_mesh))
    elif whole.requires_grad:
        x.copy_(DTensor.from_local(whole, x.device_mesh).redistribute(placements=x.placements))
    else:
        x.copy_(_placed_like(whole, x))


def _placed_like(whole: Tensor, x: DTensor) -> DTensor:
    local = shard_of(whole, Placed.of(x))
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=whole.shape, stride=whole.stride())


def _adopt(x: DTensor, value: DTensor) -> None:
    x.data = value
    x._local_tensor = value._local_tensor.detach()
    x._spec = value._spec
