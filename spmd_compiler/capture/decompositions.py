"""Opens ops whose parts shard better than the whole, on top of Inductor's own decompositions.

Softmax, norms and losses then reach the solver as reductions and pointwise ops, so cutting their dim costs only an
exchange of statistics. Inductor fuses the parts again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.lowering  # its decompositions use it without importing it
from torch import Tensor
from torch._decomp import get_decompositions
from torch._inductor.decomposition import select_decomp_table

aten, prims = torch.ops.aten, torch.ops.prims

_ROUND_ONCE = (torch.mm, torch.bmm)
_OPENED: dict[Any, Callable[..., Any]] = {}


def decompositions() -> dict[Any, Callable[..., Any]]:
    masked = get_decompositions([aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate])
    table = {**select_decomp_table(), **masked, **_OPENED}
    table.pop(aten.max_pool2d_with_indices_backward.default, None)  # whole, it needs only a halo
    return table


def _opens(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OPENED.update(dict.fromkeys(ops, function))
        return function

    return register


def _add_product(
    multiply: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    if a.dtype.itemsize == 2 and beta != 0 and bias.ndim == a.ndim and bias.shape[-2] != 1 and multiply in _ROUND_ONCE:
        return NotImplemented  # in Muon's iteration the terms nearly cancel, so a second rounding shows
    product = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


_opens(aten.addmm.default)(functools.partial(_add_product, torch.mm))
_opens(aten.baddbmm.default)(functools.partial(_add_product, torch.bmm))
_opens(aten.addbmm.default)(functools.partial(_add_product, lambda a, b: torch.bmm(a, b).sum(0, dtype=a.dtype)))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _count(x: Tensor, dim: Any) -> Any:
    return math.prod(x.shape[d] for d in dim) if dim and x.ndim else x.numel()


@_opens(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return (_widened(x).sum(dim, keepdim) / _count(x, dim)).to(x.dtype)


@_opens(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    mean = _mean(_widened(x), dim, True)
    deviation = _widened(x) - mean
    if x.is_complex():
        deviation = deviation.abs()
    freedom = torch.sym_max(_count(x, dim) - (1 if correction is None else correction), 0)
    variance = (deviation * deviation).sum(dim, keepdim) / freedom
    return variance.to(x.dtype.to_real()), mean.reshape(variance.shape).to(x.dtype)


@_opens(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Tensor:
    return _var_mean(*args, **kwargs)[0]


@_opens(prims.var.default)
def _primitive_var(x: Tensor, dims: Any, correction: Any = 1, **_: Any) -> Tensor:
    return _var(x, dims, correction=correction)


def _flat_extreme(op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is not None:
        return NotImplemented
    return op(x.reshape(-1), 0).reshape([1] * x.ndim if keepdim else [])


for _op in (aten.argmax.default, aten.argmin.default):
    _opens(_op)(functools.partial(_flat_extreme, _op))


@_opens(aten.split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: list[Any], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


@_opens(aten.split.Tensor)
def _split(x: Tensor, size: Any, dim: int = 0) -> Any:
    count = max((x.shape[dim] + size - 1) // size, 1) if size else 1
    return _split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


@_opens(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_opens(aten.glu.default)
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@_opens(aten.roll.default)
def _roll(x: Tensor, shifts: list[Any], dims: Any = ()) -> Any:
    if not dims or not x.ndim:
        return x.reshape(-1).roll(shifts, 0).view(x.shape)
    if len(dims) == 1:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.roll(shift, dim)
    return x


@_opens(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, *args: Any) -> Any:
    *arguments, wanted = args
    if not wanted[2]:
        return NotImplemented
    gradients = aten.convolution_backward(grad, *arguments, [*wanted[:2], False])
    return *gradients[:2], grad.sum([0, *range(2, grad.ndim)])


_opens(aten._efficientzerotensor.default)(torch.zeros)


@_opens(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Drawn in 16 bits, as by the stock form, the odds would be rounded to 8."""
    if torch._inductor.config.fallback_random:
        return NotImplemented
    if train is False or p in (0, 1):
        return torch._decomp.decompositions.native_dropout(x, p, train)
    kept = torch.rand_like(x, dtype=torch.promote_types(x.dtype.to_real(), torch.float32)) > p
    return kept * x * (1 / (1 - p)), kept


@_opens(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Any:
    if generator or torch._inductor.config.fallback_random:
        return NotImplemented
    return torch.rand_like(x) * (high - low) + low


@_opens(aten.normal_functional.default)
def _normal(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Any:
    if generator or torch._inductor.config.fallback_random:
        return NotImplemented
    return torch.randn_like(x) * std + mean


# Each tensor of a foreach op has a layout of its own, so each gets an op of its own.


@_opens(aten._amp_foreach_non_finite_check_and_unscale.default)
def _unscale(gradients: list[Tensor], found: Tensor, inverse_scale: Tensor) -> tuple[list[Tensor], Tensor]:
    overflowed = torch.stack([~x.isfinite().all() for x in gradients]).any()
    return [x * inverse_scale.reshape([]) for x in gradients], found.masked_fill(overflowed, 1)


def _scaled(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
        return x + op(a * value, b)

    return apply


_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    "addcdiv": _scaled(torch.div),
    "addcmul": _scaled(torch.mul),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}


def _for_each(op: Any, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(argument) for argument in args if isinstance(argument, list | tuple))
    listed = [
        isinstance(argument, list | tuple) or formal.name == "scalars"  # a tensor with a scalar for each
        for argument, formal in zip(args, op._schema.arguments, strict=False)
    ]
    rows = [[a[index] if each else a for a, each in zip(args, listed, strict=True)] for index in range(count)]
    return [function(*row, **kwargs) for row in rows]


for _qualified in torch._C._dispatch_get_all_op_names():
    if _qualified.startswith("aten::_foreach_"):
        _name, _, _overload = _qualified.removeprefix("aten::_foreach_").partition(".")
        _op = getattr(getattr(aten, f"_foreach_{_name}"), _overload or "default")
        if not _op._schema.is_mutable and (_function := _PER_TENSOR.get(_name) or getattr(torch, _name, None)):
            _opens(_op)(functools.partial(_for_each, _op, _function))
