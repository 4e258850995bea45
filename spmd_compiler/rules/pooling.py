"""Pooling, and the other ops that treat each channel of each image alone."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import Tile, along, neutral
from spmd_compiler.rules.halos import Halos, per_dim
from spmd_compiler.rules.notation import Rule, labels, rule_for
from spmd_compiler.sharding.sizes import TensorType

aten = torch.ops.aten


def _pooling(halos: Halos, operands: int, results: int, local: Any, **traits: Any) -> Rule:
    dims = [*labels(halos.first), *halos.dims]
    return Rule([dims] * operands, [dims] * results, local=local, **halos.traits, **traits)


@rule_for("prims::_low_memory_max_pool_with_offsets")
def _max_pool(x: TensorType, *settings: Any) -> Rule:
    halos = Halos(x, *settings)

    def local(site: Site, x: Tensor, kernel: Any, stride: Any, _: Any, *rest: Any) -> Any:
        return site.op(
            halos.around(site, 0, x, neutral("max", x.dtype)), kernel, stride, halos.local_padding(site), *rest
        )

    return _pooling(halos, 1, 2, local)


@rule_for("prims::_low_memory_max_pool_offsets_to_indices")
def _max_pool_indices(offsets: TensorType, kernel: list[int], *_: Any) -> Rule:
    def local(
        site: Site, offsets: Tensor, kernel: Any, extents: Any, stride: Any, padding: Any, dilation: Any
    ) -> Tensor:
        indices = torch.zeros_like(offsets, dtype=torch.int64)
        for i, dim in enumerate(range(offsets.ndim - len(kernel), offsets.ndim)):
            start = along(site.results[0].positions(dim, offsets.device), dim, offsets.ndim) * stride[i] - padding[i]
            indices = (
                indices * extents[i] + start + offsets.long() // math.prod(kernel[i + 1 :]) % kernel[i] * dilation[i]
            )
        return indices

    return Rule(["..."], ["..."], local=local)


def _max_pool_gradient(spatial: int, grad: Any, x: Any, kernel: Any, stride: Any, *rest: Any) -> Rule:
    halos = Halos(x, per_dim(kernel, spatial), stride or kernel, *rest[:3])

    def local(site: Site, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
        if not halos.cut(site):
            return site.op(grad, x, *args)
        grad, indices, tile = halos.readers(site, 0, grad), halos.readers(site, 2, args[-1]), site.operands[1]
        targets, step = torch.zeros_like(indices), 1
        for dim in reversed(range(halos.first, x.ndim)):
            extent = tile.evaluate(tile.tensor.shape[dim])
            held, position = tile.locate(dim, indices % extent)
            grad, targets, indices = grad.masked_fill(~held, 0), targets + position * step, indices // extent
            step = step * x.shape[dim]
        flat = [each.flatten(halos.first) for each in (x.new_zeros(x.shape), targets, grad)]
        return flat[0].scatter_add(-1, *flat[1:]).view(x.shape)

    return _pooling(halos, 3, 1, local, fill={2: 0})


class _AveragePool:
    def __init__(
        self,
        spatial: int,
        x: TensorType,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> None:
        self.halos = Halos(x, per_dim(kernel, spatial), stride or kernel, padding, 1, ceil)
        self.x, self.ceil, self.counts_padding, self.divisor = x, ceil, counts_padding, divisor

    def summing(self, site: Site) -> tuple:
        """The settings under which the op only adds up, since it cannot tell a halo from padding."""
        return self.halos.kernel, self.halos.stride, self.halos.local_padding(site), self.ceil, True, 1

    def divided(self, y: Tensor, tile: Tile) -> Tensor:
        counts, halos = torch.ones((), dtype=torch.int64, device=y.device), self.halos
        for dim, (size, step, pad) in enumerate(
            zip(halos.kernel, halos.stride, halos.padding, strict=True), halos.first
        ):
            start, margin = along(tile.positions(dim, y.device), dim, y.ndim) * step - pad, pad * self.counts_padding
            counts = counts * (
                (start + size).clamp(max=tile.evaluate(self.x.shape[dim]) + margin) - start.clamp(min=-margin)
            )
        return torch.div(
            y, self.divisor or counts.clamp(min=1), rounding_mode=None if y.is_floating_point() else "trunc"
        )


def _average_pool(spatial: int, x: TensorType, *settings: Any) -> Rule:
    pool = _AveragePool(spatial, x, *settings)

    def local(site: Site, x: Tensor, *settings: Any) -> Tensor:
        if not pool.halos.cut(site):
            return site.op(x, *settings)
        return pool.divided(site.op(pool.halos.around(site, 0, x), *pool.summing(site)), site.results[0])

    return _pooling(pool.halos, 1, 1, local)


def _average_pool_gradient(spatial: int, grad: TensorType, x: TensorType, *settings: Any) -> Rule:
    pool = _AveragePool(spatial, x, *settings)

    def local(site: Site, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        if not pool.halos.cut(site):
            return site.op(grad, x, *settings)
        grad = pool.divided(grad, site.operands[0])
        return pool.halos.gradient(site, grad, x, lambda grad, x: site.op(grad, x, *pool.summing(site)))

    return _pooling(pool.halos, 2, 1, local)


def _per_image(spatial: int, results: int, *args: Any, **_: Any) -> Rule:
    dims = "... " + "space! " * spatial
    tensors = [x for x in args if isinstance(x, TensorType)]
    indices = {i: 0 for i, x in enumerate(tensors) if x.dtype is torch.int64 and i}
    return Rule([dims] * len(tensors), [dims] * results, fill=indices)


def _upsampling_gradient(grad: TensorType, *_: Any) -> Rule:
    def local(site: Site, grad: Tensor, output_size: Any, input_size: Any, *args: Any) -> Tensor:
        return site.op(grad, output_size, site.results[0].shape, *args)

    dims = ["b", "c", *[None] * (grad.ndim - 2)]
    return Rule([dims], [dims], linear=(0,), local=local)


def _op(name: str) -> Any:
    return getattr(aten, name).default


for _n in (2, 3):
    rule_for(_op(f"avg_pool{_n}d"))(functools.partial(_average_pool, _n))
    rule_for(_op(f"avg_pool{_n}d_backward"))(functools.partial(_average_pool_gradient, _n))
    rule_for(_op(f"max_pool{_n}d_with_indices_backward"))(functools.partial(_max_pool_gradient, _n))
    for _name in ("_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "_adaptive_avg_pool{}d_backward"):
        rule_for(_op(_name.format(_n)))(functools.partial(_per_image, _n, 1 + ("max" in _name)))
    rule_for(_op(f"adaptive_max_pool{_n}d_backward"))(functools.partial(_per_image, _n, 1))
    rule_for(_op(f"max_pool{_n}d_with_indices"))(functools.partial(_per_image, _n, 2))
for _n in (1, 2):
    rule_for(_op(f"replication_pad{_n}d_backward"))(functools.partial(_per_image, _n, 1))
for _kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    rule_for(_op(f"upsample_{_kind}_backward"))(_upsampling_gradient)
