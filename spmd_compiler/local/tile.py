"""One rank's part of a global tensor."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.sharding.layout import Factor, Layout, cuts, cutting, factors, local_shape, local_size
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.sizes import Size, TensorType, is_static


@dataclasses.dataclass(frozen=True)
class Tile:
    tensor: TensorType
    layout: Layout
    mesh: Mesh
    evaluate: Callable[[Size], Any]  # a size as an int or a traced SymInt

    @property
    def shape(self) -> list[Any]:
        """Padding included."""
        return [self.evaluate(size) for size in local_shape(self.tensor.shape, self.layout, self.mesh.ranks)]

    def factors(self, dim: int) -> list[Factor]:
        return factors(self.tensor.shape[dim], dim, self.layout)

    def positions(self, dim: int, device: torch.device) -> Tensor:
        """The global index of each local element along `dim`. Padding gets the dim's extent."""
        extent = self.evaluate(self.tensor.shape[dim])
        positions = torch.zeros(1, dtype=torch.int64, device=device)
        for factor in self.factors(dim):
            positions = (positions[:, None] * self.evaluate(factor.size) + self._digits(factor, device)).flatten()
        return torch.where(self._real(dim, device), positions, extent) if dim in self._padded_dims() else positions

    def mask(self, x: Tensor, fill: Any, dims: Iterable[int] | None = None) -> Tensor:
        """`x` with `fill` in its padding along `dims`, by default all."""
        for dim in self._padded_dims():
            if dims is None or dim in dims:
                real = along(self._real(dim, x.device), dim, x.ndim)
                x = torch.where(real, x, fill) if isinstance(fill, Tensor) else x.masked_fill(~real, fill)
        return x

    def locate(self, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
        """For global indices along `dim`: whether this rank holds each, and where.

        An index that is out of range stays so, and fails on every rank as it would on one device.
        """
        if not cutting(self.layout, dim):
            return torch.ones_like(index, dtype=torch.bool), index
        extent = self.evaluate(self.tensor.shape[dim])
        index = torch.where(index < 0, index + extent, index)
        outside = (index < 0) | (index >= extent)
        factors, length = self.factors(dim), self.shape[dim]
        if all(factor.axis is None for factor in factors[1:]):  # one run, which needs no division
            local = index - length * self.mesh.coordinate[cutting(self.layout, dim)[0]]
            held, local = (local >= 0) & (local < length), local.clamp(0, length - 1)
        else:
            held, local, stride = torch.ones_like(outside), torch.zeros_like(index), 1
            for factor in reversed(factors):
                size, count = self.evaluate(factor.size), self._count(factor)
                index, digit = index // size, index % size
                if factor.axis is not None:
                    held = held & (digit // count == self.mesh.coordinate[factor.axis])
                local, stride = local + digit % count * stride, stride * count
        return held | outside, torch.where(outside, length + 1, local)

    def _count(self, factor: Factor) -> Any:
        return self.evaluate(local_size(factor, self.mesh.ranks))

    def _digits(self, factor: Factor, device: torch.device) -> Tensor:
        digits = torch.arange(self._count(factor), device=device)
        return digits if factor.axis is None else digits + self._count(factor) * self.mesh.coordinate[factor.axis]

    def _real(self, dim: int, device: torch.device) -> Tensor:
        real = torch.ones(1, dtype=torch.bool, device=device)
        for factor in self.factors(dim):
            real = (real[:, None] & (self._digits(factor, device) < self.evaluate(factor.size))).flatten()
        return real

    def _padded_dims(self) -> list[int]:
        padded = []
        for axis, cut in cuts(self.layout):
            last = self.mesh.ranks[axis] if axis == self.mesh.time else self.mesh.coordinate[axis] + 1
            reach = local_size(Factor(cut.size, axis), self.mesh.ranks) * last
            if not is_static(cut.size) or reach > cut.size:
                padded.append(cut.dim)
        return sorted(set(padded))


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """`vector`, shaped to broadcast along `dim`."""
    return vector[(..., *[None] * (ndim - dim - 1))]


def pad_dim(x: Tensor, dim: int, before: Any, after: Any, fill: Any = 0) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - dim - 1) + [before, after], fill)


def leading(x: Tensor, dim: int, size: Any) -> Tensor:
    """The first `size` positions of `dim`. A symbolic slice would guard on whether it is contiguous."""
    return x.narrow(dim, 0, size) if isinstance(size, int) else x.index_select(dim, torch.arange(size, device=x.device))


def neutral(op: str, dtype: torch.dtype) -> Any:
    """The value that leaves a reduction unchanged."""
    if op in ("sum", "product"):
        return int(op == "product")
    if dtype is torch.bool:
        return op == "min"
    low, high = (-torch.inf, torch.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if op == "max" else high
