"""Ops that rearrange dims."""

import math
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.rules.notation import Part, Rule, labels, replaced, rule, rule_for, without
from spmd_compiler.sharding.sizes import Shape, Size, TensorType, divides, floor_div, is_static, product, quotient

aten, prims = torch.ops.aten, torch.ops.prims


def _reshape_shard(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(site.results[0].shape)


def reshaping(source: Shape, target: Shape) -> Rule:
    """Labels the factors that the two shapes have in common."""
    sides = [_Unfactored(source), _Unfactored(target)]
    while all(side.advance() for side in sides):
        if sides[0].covered == sides[1].covered and (size := _common_factor(*(side.left for side in sides))) != 1:
            label = f"f{sides[0].dim}.{sides[1].dim}"
            for side in sides:
                side.take(label, size)
        else:  # no label fits until both sides have covered the same number of elements again
            behind = sides[1] if _is_ahead(*sides) else sides[0]
            behind.take(None, behind.left)
    return Rule([sides[0].dims()], [sides[1].dims()], linear=(0,), local=_reshape_shard)


class _Unfactored:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.dim = shape, -1
        self.left: Size = 1
        self.covered: Size = 1
        self.parts: list[list[Part]] = [[] for _ in shape]

    def advance(self) -> bool:
        while self.left == 1 and self.dim + 1 < len(self.shape):
            self.dim += 1
            self.left = self.shape[self.dim]
        return self.left != 1

    def take(self, label: str | None, size: Size) -> None:
        self.parts[self.dim].append(Part(label, size))
        self.left, self.covered = quotient(self.left, size), product([self.covered, size])

    def dims(self) -> list[Any]:
        if self.left != 1:
            self.take(None, self.left)
        return [tuple(parts) or None for parts in self.parts]


def _common_factor(first: Size, second: Size) -> Size:
    if is_static(first, second):
        return math.gcd(first, second)
    return first if divides(first, second) else second if divides(second, first) else 1


def _is_ahead(first: _Unfactored, second: _Unfactored) -> bool:
    if is_static(first.covered, second.covered):
        return first.covered > second.covered
    return first.covered != second.covered and divides(second.covered, first.covered)


@rule_for(aten.view.default, aten._unsafe_view.default, aten.reshape.default)
def _view(x: TensorType, shape: Shape) -> Rule | None:
    if 0 in x.shape:
        return None
    inferred = floor_div(product(x.shape), product(size for size in shape if size != -1))
    return reshaping(x.shape, tuple(inferred if size == -1 else size for size in shape))


@rule_for(aten.permute.default)
def _permute(x: TensorType, order: list[int]) -> Rule:
    dims = labels(x.ndim)
    return Rule([dims], [[dims[dim] for dim in order]], linear=(0,))


@rule_for(aten.unsqueeze.default)
def _unsqueeze(x: TensorType, dim: int) -> Rule:
    dims = labels(x.ndim + 1)
    return Rule([without(dims, [dim])], [dims], linear=(0,))


@rule_for(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: TensorType, dims: Any = None) -> Rule:
    asked = range(x.ndim) if dims is None or not x.ndim else [dims] if isinstance(dims, int) else dims
    kept = without(labels(x.ndim), [dim for dim in asked if x.shape[dim] == 1])
    return Rule([labels(x.ndim)], [kept], linear=(0,), local=_reshape_shard)  # a shard may have more dims of size 1


rule(aten.expand.default, "... -> ...", linear=(0,), local=lambda site, x, *_, **__: x.expand(site.results[0].shape))
rule(aten.view_as_real.default, "... -> ... pair!", linear=(0,))
rule(aten.view_as_complex.default, "... pair! -> ...", exact_strides=True)


@rule_for(aten.view.dtype)
def _reinterpret(x: TensorType, dtype: torch.dtype) -> Rule:
    dims = "..." if x.dtype.itemsize == dtype.itemsize else "... last!"
    return Rule([dims], [dims], local=lambda site, x, dtype: x.contiguous().view(dtype))


@rule_for(aten.repeat.default)
def _repeat(x: TensorType, repeats: Shape) -> Rule:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    dims = [(Part(f"r{d}", count), Part(f"d{d}", shape[d])) for d, count in enumerate(repeats)]

    def local(site: Site, x: Tensor, _: Any) -> Tensor:
        sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
        return x.repeat([total // size for total, size in zip(site.results[0].shape, sizes, strict=True)])

    return Rule([labels(len(repeats))], [dims], linear=(0,), local=local)


@rule_for(aten.diagonal.default)
def _diagonal(x: TensorType, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Rule:
    dims = labels(x.ndim)
    return Rule([without(dims, [dim1, dim2], True)], [[*without(dims, [dim1, dim2]), None]], linear=(0,))


@rule_for(aten.diagonal_scatter.default)
def _diagonal_scatter(x: TensorType, source: TensorType, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Rule:
    view = _diagonal(x, offset, dim1, dim2)
    return Rule([view.operands[0], view.results[0] or []], view.operands, linear=((0, 1),))


@rule_for(aten.unfold.default)
def _unfold(x: TensorType, dim: int, size: int, step: int) -> Rule:
    dims = replaced(labels(x.ndim), {dim: None})
    return Rule([dims], [[*dims, None]], linear=(0,))
