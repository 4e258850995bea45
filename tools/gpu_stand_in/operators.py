"""Gives every ATen operator on CUDA tensors its CPU kernel, which works on the same memory."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tools.gpu_stand_in import cuda_graphs, log

aten = torch.ops.aten

HOST, DEVICE = torch.device("cpu"), torch.device("cuda", 0)

# Their CUDA forms launch no kernel, and neither do those of views.
_NATIVE = {
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
_READ_BY_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Where the CPU's kernel takes fewer dtypes.
_HOST_FORMS = {aten.histc.default: lambda x, *args: torch.histc(x.double(), *args).to(x.dtype)}

_library_of = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def on_host(x: Tensor) -> Tensor:
    """An alias, which does not keep the memory alive."""
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=HOST).set_(memory, x.storage_offset(), x.shape, x.stride())


def all_on_host(tree: Any) -> Any:
    """A kernel's arguments. It takes those on the host by value."""

    def moved(x: Any) -> Any:
        if isinstance(x, Tensor):
            return on_host(x) if x.is_cuda else x.clone()
        return HOST if isinstance(x, torch.device) else x

    return pytree.tree_map(moved, tree)


def on_device(x: Tensor) -> Tensor:
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE)
    on_host(copy).copy_(x)
    return copy


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def fill(targets: Any, values: Any) -> None:
    for target, value in zip(tensors_in(targets), tensors_in(values), strict=True):
        target.copy_(value)


def named_arguments(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def operators_in(namespace: str) -> list[OpOverload]:
    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith(f"{namespace}::"):
            name, _, overload = qualified.removeprefix(f"{namespace}::").partition(".")
            found.append(getattr(getattr(getattr(torch.ops, namespace), name), overload or "default"))
    return found


def replace_kernel(op: OpOverload, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the op first."""
    kernel = torch.compiler.disable(kernel)  # between two graphs, Dynamo would trace it
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        _library_of(op.namespace).impl(op, functools.partial(kernel, op), "CUDA", allow_override=True)


def install() -> None:
    for op in operators_in("aten"):
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) and not (op.is_view or op._opname in _NATIVE):
            replace_kernel(op, _run)
    for op in (aten.convolution.default, aten.convolution_backward.default):  # they would call cuDNN's operators
        replace_kernel(op, _run)
    replace_kernel(aten.copy_.default, _copy)


def _copy(op: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    cuda_graphs.run(functools.partial(op, *(on_host(x) if x.is_cuda else x for x in (target, source))))
    if target.device == source.device:
        log.add(log.Kernel(op.name()))
    elif not non_blocking:  # in either direction, torch then waits for the stream
        log.stall()
    return target


def _run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(op, args, kwargs)
    _check_devices(op, given)
    _note(op, given)
    call = op.overloadpacket if _has_wrapped_number(op, given) else _HOST_FORMS.get(op, op)
    if outs := [formal.name for formal in op._schema.arguments if formal.is_out]:
        return _run_into(call, args, kwargs, outs, returns=bool(op._schema.returns))
    compute = functools.partial(call, *all_on_host(args), **all_on_host(kwargs))
    if any(formal.is_write for formal in op._schema.returns):
        cuda_graphs.run(compute)
        return args[0]
    results = pytree.tree_map_only(Tensor, on_device, compute())
    aliases = all_on_host(results)
    cuda_graphs.remember(lambda: fill(aliases, compute()))
    return results


def _run_into(call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], outs: list[str], returns: bool) -> Any:
    """The kernel may resize its `out` arguments, which an alias would not allow."""
    host_args, host_kwargs = all_on_host((args, kwargs))

    def compute() -> list[Tensor]:
        copies = pytree.tree_map(Tensor.clone, {name: host_kwargs[name] for name in outs})
        call(*host_args, **host_kwargs | copies)
        return tensors_in(copies)

    targets, values = tensors_in([kwargs[name] for name in outs]), compute()
    for target, value in zip(targets, values, strict=True):
        target.resize_(value.shape)
    fill(aliases := all_on_host(targets), values)
    cuda_graphs.remember(lambda: fill(aliases, compute()))
    if not returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _has_wrapped_number(op: OpOverload, given: dict[str, Any]) -> bool:
    """torch passes a number on as a tensor, and Python gets it as a number again, which only another overload takes."""
    tensors = [given[formal.name] for formal in op._schema.arguments if isinstance(formal.type, torch.TensorType)]
    return any(isinstance(x, int | float | complex) for x in tensors)


def _check_devices(op: OpOverload, given: dict[str, Any]) -> None:
    """CUDA kernels take only scalars and indices from the host."""
    for name, value in given.items():
        if name != "indices" and any(x.is_cpu and x.ndim for x in tensors_in(value)):
            raise RuntimeError(f"{op} got its argument {name} on the host, and others on the device")


def _note(op: OpOverload, given: dict[str, Any]) -> None:
    log.add(log.Kernel(op.name()))
    if op is aten.index.Tensor:  # it has the tag for masks only
        is_read = any(x is not None and x.dtype is torch.bool for x in given["indices"])
    else:
        is_read = not _READ_BY_THE_HOST.isdisjoint(op.tags) and given.get("output_size") is None
    if is_read:
        log.stall()
