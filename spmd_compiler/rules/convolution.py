"""Convolution and pooling. Along a cut spatial dim, convolution exchanges halos."""

import functools
from typing import Any

import torch
import torch._inductor.inductor_prims
from torch import Tensor

from spmd_compiler.local.neighbours import RunsByRank
from spmd_compiler.local.site import Request, Site
from spmd_compiler.local.tile import pad_dim
from spmd_compiler.rules.notation import Dim, Part, Rule, rule_for
from spmd_compiler.rules.windows import Window, exchanging, read
from spmd_compiler.runs import Run
from spmd_compiler.sizes import TensorType, chunk, floor_div, is_static

aten = torch.ops.aten


class _Convolution:
    """Labels: batch `b`, group `g`, channels in a group `c` (in) and `o` (out), and `s2`, `s3`... for space."""

    def __init__(self, x: TensorType, weight: TensorType, settings: tuple) -> None:
        stride, padding, dilation, transposed, _, groups = settings
        self.spatial, self.groups = x.ndim - 2, groups
        stride, padding, dilation = map(self.per_dim, (stride, padding, dilation))
        first, second = floor_div(weight.shape[0], groups), weight.shape[1]
        inputs, outputs = (first, second) if transposed else (second, first)
        channels_in, channels_out = (Part("g", groups), Part("c", inputs)), (Part("g", groups), Part("o", outputs))
        self.windows: dict[int, Window] = {}
        for i, (extent, size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            if not transposed and is_static(extent, size, stride[i], padding[i], dilation[i]):
                reach = (size - 1) * dilation[i] + 1
                window = Window(
                    extent, (extent + 2 * padding[i] - reach) // stride[i] + 1, -padding[i], stride[i], reach
                )
                if min(window.source, window.target) > 1:
                    self.windows[i + 2] = window
        space = [f"s{dim}" if dim in self.windows else None for dim in range(2, x.ndim)]
        self.x: list[Dim] = ["b", channels_in, *space]
        self.result: list[Dim] = ["b", channels_out, *space]
        self.weight: list[Dim] = [*((channels_in, "o") if transposed else (channels_out, "c")), *[None] * self.spatial]
        self.traits = exchanging({f"s{dim}": [window] for dim, window in self.windows.items()})

    def per_dim(self, setting: Any) -> list[Any]:
        return list(setting) * (self.spatial // len(setting))

    def cut_space(self, site: Site) -> list[tuple[int, Window, int]]:
        return [(dim, window, axis) for dim, window in self.windows.items() for axis in site.axes(f"s{dim}")]

    def local_settings(self, site: Site, settings: tuple) -> tuple:
        stride, padding, *others, groups = settings
        padding = self.per_dim(padding)
        for dim, _, _ in self.cut_space(site):
            padding[dim - 2] = 0
        for axis in site.axes("g"):
            groups = chunk(groups, site.mesh.ranks[axis])
        return stride, padding, *others, groups

    def with_halos(self, site: Site, operand: int, x: Tensor) -> Tensor:
        for dim, window, axis in self.cut_space(site):
            x = read(site, operand, x, dim, window, axis)
        return x


@rule_for(aten.convolution.default)
def _convolution(x: TensorType, weight: TensorType, bias: TensorType | None, *settings: Any) -> Rule | None:
    if x.ndim != weight.ndim or not is_static(settings[-1]):
        return None
    conv = _Convolution(x, weight, settings)

    def local(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        return site.op(conv.with_halos(site, 0, x), weight, bias, *conv.local_settings(site, settings))

    operands = [conv.x, conv.weight, *[[conv.result[1]]] * bool(bias)]
    return Rule(operands, [conv.result], addends=(2,) * bool(bias), contraction=True, local=local, **conv.traits)


def _readers(window: Window, ranks: int) -> RunsByRank:
    """The result positions whose windows touch a rank's shard of the operand, as many on every rank."""
    count = chunk(window.source, ranks)
    length = (count + window.reach - 2) // window.stride + 1
    return lambda rank: (Run(-((window.reach - 1 + window.offset - rank * count) // window.stride), length),)


@rule_for(aten.convolution_backward.default)
def _convolution_gradient(grad: TensorType, x: TensorType, weight: TensorType, _: Any, *rest: Any) -> Rule | None:
    """Decomposition has taken the bias out."""
    if x.ndim != weight.ndim or not is_static(rest[-2]):
        return None
    conv = _Convolution(x, weight, rest[:-1])

    def input_gradient(site: Site, grad: Tensor, x: Tensor, weight: Tensor, settings: tuple) -> Tensor:
        shape, margins = list(x.shape), {}
        for dim, window, axis in conv.cut_space(site):
            readers, me = _readers(window, site.mesh.ranks[axis]), site.mesh.coordinate[axis]
            (grad,) = site.fetch([Request(0, grad, dim, readers)], axis)
            first, length = readers(me)[0]
            assert first is not None
            shape[dim] = (length - 1) * window.stride + window.reach
            margins[dim] = first * window.stride + window.offset - me * x.shape[dim]
        result = site.op(grad, x.new_zeros(shape), weight, None, *settings, [True, False, False])[0]
        for dim, margin in margins.items():
            result = pad_dim(result, dim, max(margin, 0), x.shape[dim]).narrow(dim, max(-margin, 0), x.shape[dim])
        return result

    def local(site: Site, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> tuple:
        settings, wanted = conv.local_settings(site, rest[:-1]), rest[-1]
        if not conv.cut_space(site):
            return site.op(grad, x, weight, None, *settings, wanted)
        results = [input_gradient(site, grad, x, weight, settings) if wanted[0] else None, None, None]
        if wanted[1]:
            results[1] = site.op(grad, conv.with_halos(site, 1, x), weight, None, *settings, [False, True, False])[1]
        return tuple(results)

    operands, results = [conv.result, conv.x, conv.weight], [conv.x, conv.weight, None]
    return Rule(operands, results, contraction=True, local=local, **conv.traits)


def _per_image(spatial: int, results: int, *args: Any, **_: Any) -> Rule:
    dims = "... " + "space! " * spatial
    tensors = [x for x in args if isinstance(x, TensorType)]
    indices = {i: 0 for i, x in enumerate(tensors) if x.dtype is torch.int64 and i}
    return Rule([dims] * len(tensors), [dims] * results, fill=indices)


for _spatial, _names in {
    1: "reflection_pad1d_backward replication_pad1d_backward",
    2: """avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d
        adaptive_max_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
        replication_pad2d_backward""",
    3: """avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward adaptive_max_pool3d
        adaptive_max_pool3d_backward max_pool3d_with_indices max_pool3d_with_indices_backward""",
}.items():
    for _op in (getattr(aten, name).default for name in _names.split()):
        rule_for(_op)(functools.partial(_per_image, _spatial, len(_op._schema.returns)))


def _upsampling_gradient(grad: TensorType, *_: Any) -> Rule:
    def local(site: Site, grad: Tensor, output_size: Any, input_size: Any, *args: Any) -> Tensor:
        return site.op(grad, output_size, site.results[0].shape, *args)

    dims = ["b", "c", *[None] * (grad.ndim - 2)]
    return Rule([dims], [dims], linear=(0,), local=local)


for _kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    rule_for(getattr(aten, f"upsample_{_kind}_backward").default)(_upsampling_gradient)


@rule_for(torch.ops.prims._low_memory_max_pool_with_offsets.default)
def _max_pool(x: TensorType, kernel: list[int], *_: Any) -> Rule:
    return _per_image(len(kernel), 2, x)


@rule_for(torch.ops.prims._low_memory_max_pool_offsets_to_indices.default)
def _max_pool_indices(offsets: TensorType, kernel: list[int], *_: Any) -> Rule:
    return _per_image(len(kernel), 1, offsets)
