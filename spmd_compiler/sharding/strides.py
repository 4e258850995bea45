"""The order of a tensor's dims in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Order = tuple[int, ...]  # outermost dim first


def order_of(tensor: Tensor, estimate: Callable[[Any], int]) -> Order:
    """Dims whose stride says nothing (size 1, or expanded) keep their place."""
    sizes, strides = [estimate(s) for s in tensor.shape], [estimate(s) for s in tensor.stride()]
    telling = [dim for dim in range(tensor.ndim) if sizes[dim] != 1 and strides[dim] != 0]
    by_stride = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return tuple(next(by_stride) if dim in telling else dim for dim in range(tensor.ndim))


def inverse(order: Order) -> Order:
    return tuple(order.index(dim) for dim in range(len(order)))


def permuted(x: Tensor, order: Order) -> Tensor:
    return x if order == tuple(range(x.ndim)) else x.permute(order)


def dense(x: Tensor, order: Order) -> Tensor:
    return permuted(permuted(x, order).contiguous(), inverse(order))


def dense_strides(shape: Sequence[Any], order: Order) -> tuple[Any, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * (max(shape[dim], 1) if isinstance(shape[dim], int) else shape[dim])
    return tuple(strides)
