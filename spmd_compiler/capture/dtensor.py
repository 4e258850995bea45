"""DTensor's own interface, for fakes that only stand for DTensors. Each call becomes annotation ops."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.tensor
import torch.nn.functional as F
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables.base import VariableTracker
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Partial, _api
from torch.utils._device import DeviceContext

from spmd_compiler.capture import backward, optimizers, packing, parameters, recorders, recordings
from spmd_compiler.capture.advice import placed_in_eager
from spmd_compiler.capture.links import LINK
from spmd_compiler.capture.origins import Origin, example, origin_of
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import FIRST
from spmd_compiler.sharding.mesh import Placed, constrain, parse_placements
from spmd_compiler.sharding.shards import splits

Stock = Callable[..., Any]
Variable = Any


def python_type(stock: Stock, x: Variable) -> type:
    return DTensor if _origin(x) else stock(x)


def is_subclass(stock: Stock, fake: Any) -> bool:
    return bool(origin_of(fake)) or stock(fake)


def has_attribute(stock: Stock, x: Variable, tx: Any, name: str) -> Variable:
    recordings.note_attribute(tx, name)
    if name in _ATTRIBUTES or name in _METHODS:
        return VariableTracker.build(tx, bool(_origin(x)))
    return stock(x, tx, name)


def get_attribute(stock: Stock, x: Variable, tx: Any, name: str) -> Variable:
    backward.before_reading(x, name)
    recordings.note_attribute(tx, name)
    if name in _ATTRIBUTES and _origin(x):
        return _ATTRIBUTES[name](tx, x)
    is_numbers_method = optimizers.was_number(_fake(x)) and callable(getattr(torch.Tensor, name, None))
    if (name in _METHODS and _origin(x)) or is_numbers_method:  # stock would ask the float itself
        return variables.GetAttrVariable(x, name)
    return stock(x, tx, name)


def call_method(stock: Stock, x: Variable, tx: Any, name: str, args: list, kwargs: dict) -> Variable:
    if name == "item" and optimizers.in_optimizer(tx) and x.dtype.is_floating_point:
        return stock(x, tx, "clone", [], {})  # Adafactor's scalars stay tensors, and the host does not wait
    if name == "to" and len(args) == 1 and not kwargs and _is_device_of(x, args[0]):
        return x  # as clipping asks of each gradient's norm
    if name == "backward":
        backward.before_differentiating(tx, torch.Tensor.backward, [x, *args], kwargs)
        if all(isinstance(mode.value, DeviceContext) for mode in tx.symbolic_torch_function_state.mode_stack):
            return x.method_backward(tx, *args, **kwargs)  # through a default device's mode, the graph would break
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        return backward.register_hook(lambda: stock(x, tx, name, args, kwargs), x)
    if name == "set_" and any(each.is_tensor() and _origin(each) for each in (x, *args)):
        _leave_to_eager("set_ on a DTensor")
    if name in _METHODS and _origin(x):
        return _METHODS[name](tx, x, *args, **kwargs)
    return stock(x, tx, name, args, kwargs)


def call_function(stock: Stock, function: Variable, tx: Any, args: list, kwargs: dict) -> Variable:
    raw = function.get_function()
    if raw is torch.autograd.grad:
        backward.before_differentiating(tx, raw, args, kwargs)
    if raw is torch.ops.inductor.accumulate_grad_.default and len(args) == 2 and _has_own_grad_dtype(args[0]):
        return variables.UserFunctionVariable(backward.accumulate_in_own_dtype).call_function(tx, args, kwargs)
    if raw in _LOOPS and len(args) == 1 and not kwargs and (result := _LOOPS[raw](tx, args[0].realize())) is not None:
        return result
    name = f"{getattr(raw, '__module__', '')}.{getattr(raw, '__name__', '')}"
    if name == recorders.INSTALLER and args[0].source:
        recorders.install_hooks(tx, raw, args[0].realize().value)
    if name == packing.FINDER and args and packing.counts_up(args[0].as_proxy().node):
        return variables.ConstantVariable.create(None)
    if raw in (F.embedding, F.embedding_bag):
        args, kwargs = _with_dense_gradient(raw, args, kwargs)
    if raw in _STAND_INS:
        return stock(variables.UserFunctionVariable(_STAND_INS[raw]), tx, args, kwargs)
    return _FUNCTIONS[raw](tx, *args, **kwargs) if raw in _FUNCTIONS else stock(function, tx, args, kwargs)


def set_data(stock: Stock, x: Variable, tx: Any, value: Variable) -> Variable:
    if _origin(x) or (value is not None and value.is_tensor() and _origin(value)):
        _leave_to_eager("Assigning to .data, which changes the memory that a tensor names")
    return stock(x, tx, value)


def inline_region(stock: Stock, region: Variable, tx: Any, args: list, kwargs: dict) -> Variable:
    return args[0].call_function(tx, args[1:], kwargs)


def _is_device_of(x: Variable, given: Variable) -> bool:
    return given.is_python_constant() and given.as_python_constant() == x.device


def _has_own_grad_dtype(x: Variable) -> bool:
    return _fake(x).is_leaf and _fake(x).grad_dtype != x.dtype


def _with_dense_gradient(function: Any, args: list, kwargs: dict) -> tuple[list, dict]:
    """A DTensor cannot be sparse. The dense gradient has the same values."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    if "sparse" in bound.arguments and (_origin(bound.arguments["weight"]) or _origin(bound.arguments["input"])):
        bound.arguments["sparse"] = variables.ConstantVariable.create(False)
    return list(bound.args), bound.kwargs


def _linked(result: Variable) -> Variable:
    result.as_proxy().node.meta[LINK] = True
    return result


def _fake(x: Variable) -> torch.Tensor:
    return example(x.as_proxy().node)


def _origin(x: Variable) -> Origin | None:
    return origin_of(_fake(x))


def _value(variable: Variable) -> Any:
    """The Python value of an argument that is a mesh, placements or a constant."""
    if not isinstance(variable, VariableTracker):
        return variable
    variable = variable.realize()
    if isinstance(variable, variables.BaseListVariable):
        return [_value(item) for item in variable.items]
    if isinstance(variable, variables.ConstDictVariable):
        return {_value(key.vt): _value(item) for key, item in variable.items.items()}
    value = getattr(variable, "value", variable)
    value = getattr(value, "real_obj", value)
    return value if isinstance(value, DeviceMesh) else variable.as_python_constant()


def _emit(tx: Any, op: Any, *args: Any, **kwargs: Any) -> Variable:
    def wrapped(value: Any) -> Variable:
        if isinstance(value, Placed):
            value = ops.index_of(value)
        return value if isinstance(value, VariableTracker) else VariableTracker.build(tx, value)

    function = variables.TorchInGraphFunctionVariable(op)
    return function.call_function(tx, list(map(wrapped, args)), {key: wrapped(v) for key, v in kwargs.items()})


def _placed(mesh: Variable, placements: Variable, ndim: int) -> Placed:
    mesh, placements = _value(mesh) or _mesh_resources.get_current_mesh(), _value(placements)
    return Placed.replicated(mesh) if placements is None else Placed(mesh, parse_placements(placements, mesh, ndim))


def _gradient(placed: Placed, grad_placements: Variable, ndim: int) -> Placed:
    return placed.settled() if _value(grad_placements) is None else _placed(placed.mesh, grad_placements, ndim)


def _device_mesh(tx: Any, x: Variable) -> Variable:
    mesh = _mesh_of(x)
    return VariableTracker.build(tx, mesh, GlobalSource(tx.output.install_global_by_id("__spmd_mesh", mesh)))


def _mesh_of(x: Variable) -> DeviceMesh:
    origin = _origin(x)
    assert origin
    return origin.mesh


def _to_local(tx: Any, x: Variable, *, grad_placements: Variable = None) -> Variable:
    placed = placed_in_eager(_fake(x))
    return _linked(_emit(tx, ops.to_local, x, placed, _gradient(placed, grad_placements, x.ndim)))


def _full_tensor(tx: Any, x: Variable, *, grad_placements: Variable = None) -> Variable:
    placed = Placed.replicated(_mesh_of(x))
    return _emit(tx, ops.to_local, x, placed, _gradient(placed, grad_placements, x.ndim))


def _redistribute(
    tx: Any,
    x: Variable,
    device_mesh: Variable = None,
    placements: Variable = None,
    *,
    async_op: Variable = None,
    forward_dtype: Variable = None,
    backward_dtype: Variable = None,
) -> Variable:
    """The compiler overlaps by itself, and reduces a gradient in the wider of the two dtypes at hand."""
    if _value(forward_dtype):
        x = x.call_method(tx, "to", [forward_dtype], {})
    placed = _placed(_value(device_mesh) or _mesh_of(x), placements, x.ndim)
    result, origin = _emit(tx, ops.constrain, x, placed, ops.FREE), _origin(x)
    return _linked(result) if origin and origin.placed == placed else result


def _constrain(tx: Any, x: Variable, layout: Variable) -> Variable:
    return _linked(_redistribute(tx, x, placements=layout)) if _origin(x) else x


def _from_first_rank(tx: Any, x: Variable, mesh: DeviceMesh, broadcast: list[bool]) -> Variable:
    everywhere = Placed.replicated(mesh)
    terms = [Partial(FIRST.op) if each else p for each, p in zip(broadcast, everywhere.placements, strict=True)]
    x = _emit(tx, ops.from_local, x, x.call_method(tx, "size", [], {}), Placed(mesh, tuple(terms)), everywhere)
    return _emit(tx, ops.to_local, x, everywhere, everywhere)


def _from_local(
    tx: Any,
    local_tensor: Variable,
    device_mesh: Variable = None,
    placements: Variable = None,
    *,
    run_check: Variable = None,
    shape: Variable = None,
    stride: Variable = None,
    grad_placements: Variable = None,
) -> Variable:
    x, placed = local_tensor, _placed(device_mesh, placements, local_tensor.ndim)
    if _origin(x):
        _leave_to_eager("from_local of a DTensor")
    if x.device.type != placed.mesh.device_type:
        x = x.call_method(tx, "to", [VariableTracker.build(tx, placed.mesh.device_type)], {})
    if _value(run_check):
        x = _from_first_rank(tx, x, placed.mesh, [p.is_replicate() for p in placed.placements])
    if shape is None or (shape.is_python_constant() and shape.as_python_constant() is None):
        counts = [1] * x.ndim
        for dim, _, ranks, _ in splits(placed):
            counts[dim] *= ranks
        arguments = [x, VariableTracker.build(tx, tuple(counts))]
        shape = variables.UserFunctionVariable(_times).call_function(tx, arguments, {})
    return _linked(_emit(tx, ops.from_local, x, shape, placed, _gradient(placed, grad_placements, x.ndim)))


def _times(x: torch.Tensor, counts: tuple[int, ...]) -> list[int]:
    return [x.shape[dim] * count for dim, count in enumerate(counts)]


def _distribute_tensor(
    tx: Any, tensor: Variable, device_mesh: Variable = None, placements: Variable = None, *, src_data_rank: Variable = 0
) -> Variable:
    placed = _placed(device_mesh, placements, tensor.ndim)
    if tensor.requires_grad or _origin(tensor) or _value(src_data_rank):
        _leave_to_eager("distribute_tensor of a trainable tensor or a DTensor, or from a rank other than 0")
    x = _from_local(tx, tensor, placed.mesh, run_check=_value(src_data_rank) == 0)
    return _emit(tx, ops.constrain, x, placed, ops.FREE)


def _factory(
    make: Any, tx: Any, *args: Any, device_mesh: Variable = None, placements: Variable = None, **kwargs: Any
) -> Any:
    if _value(kwargs.pop("requires_grad", None)):
        _leave_to_eager("a DTensor factory with requires_grad=True")
    mesh = _placed(device_mesh, None, 0).mesh
    x = _emit(tx, make, *args, device=mesh.device_type, **kwargs)
    return _emit(tx, ops.constrain, x, _placed(mesh, placements, x.ndim), ops.FREE)


def _leave_to_eager(what: str) -> None:
    unimplemented(gb_type="DTensor call that cannot be in a graph", context=what, explanation=f"{what}.", hints=[])


# Compiled autograd inlines the backward of DTensor's own autograd functions. These say the same in its public terms.


def _to_local_backward(ctx: Any, grad: Any) -> tuple:
    spec = ctx.dtensor_spec
    placements = ctx.grad_placements or _api._normalize_placements_for_grad(spec.placements)
    if grad is None or not any(p.is_shard() for p in placements):
        return None if grad is None else DTensor.from_local(grad, spec.mesh, placements), None
    return DTensor.from_local(grad, spec.mesh, placements, shape=spec.tensor_meta.shape), None


def _from_local_backward(ctx: Any, grad: Any) -> tuple:
    placements = ctx.grad_placements or _api._normalize_placements_for_grad(ctx.forward_input_placements)
    return None if grad is None else grad.redistribute(placements=placements).to_local(), *[None] * 6


def _redistribute_backward(ctx: Any, grad: Any) -> tuple:
    return grad, *[None] * 4


_ATTRIBUTES: dict[str, Callable[..., Variable]] = {
    "placements": lambda tx, x: VariableTracker.build(tx, placed_in_eager(_fake(x)).placements),
    "device_mesh": _device_mesh,
    "_local_tensor": lambda tx, x: _to_local(tx, x).call_method(tx, "detach", [], {}),
}
_METHODS: dict[str, Callable[..., Variable]] = {
    "to_local": _to_local,
    "full_tensor": _full_tensor,
    "redistribute": _redistribute,
}
_FUNCTIONS: dict[Any, Callable[..., Variable]] = {
    constrain: _constrain,
    DTensor.from_local: _from_local,
    _api.distribute_tensor: _distribute_tensor,
    **{
        getattr(_api, name): functools.partial(_factory, getattr(torch, name))
        for name in ("ones", "empty", "full", "zeros", "rand", "randn", "linspace", "logspace")
    },
}
_LOOPS: dict[Any, Callable[..., Variable | None]] = {
    torch.nn.Module.parameters: parameters.parameters_of,
    torch.utils._foreach_utils._group_tensors_by_device_and_dtype: parameters.grouped,
}
_STAND_INS: dict[Any, Callable[..., Any]] = {
    _api._ToTorchTensor.backward: _to_local_backward,
    _api._FromTorchTensor.backward: _from_local_backward,
    _api.Redistribute.backward: _redistribute_backward,
}
