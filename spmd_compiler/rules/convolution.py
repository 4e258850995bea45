"""Convolution. Labels: batch `b`, group `g`, and the channels in a group, `c` (in) and `o` (out)."""

from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.rules.halos import Halos
from spmd_compiler.rules.notation import Dim, Part, Rule, rule_for
from spmd_compiler.sharding.sizes import TensorType, chunk, floor_div, is_static

aten = torch.ops.aten


class _Convolution:
    def __init__(self, x: TensorType, weight: TensorType, settings: tuple) -> None:
        stride, padding, dilation, transposed, _, groups = settings
        first, second = floor_div(weight.shape[0], groups), weight.shape[1]
        inputs, outputs = (first, second) if transposed else (second, first)
        channels_in, channels_out = (Part("g", groups), Part("c", inputs)), (Part("g", groups), Part("o", outputs))
        self.halos, kernel = Halos(x, weight.shape[2:], stride, padding, dilation), [None] * (x.ndim - 2)
        space = kernel if transposed else self.halos.dims
        self.x: list[Dim] = ["b", channels_in, *space]
        self.result: list[Dim] = ["b", channels_out, *space]
        self.weight: list[Dim] = [*((channels_in, "o") if transposed else (channels_out, "c")), *kernel]

    def local_settings(self, site: Site, settings: tuple) -> tuple:
        stride, _, *others, groups = settings
        for axis in site.axes("g"):
            groups = chunk(groups, site.mesh.ranks[axis])
        return stride, self.halos.local_padding(site), *others, groups


@rule_for(aten.convolution.default)
def _convolution(x: TensorType, weight: TensorType, bias: TensorType | None, *settings: Any) -> Rule | None:
    if x.ndim != weight.ndim or not is_static(settings[-1]):
        return None
    conv = _Convolution(x, weight, settings)

    def local(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        return site.op(conv.halos.around(site, 0, x), weight, bias, *conv.local_settings(site, settings))

    operands, addends = [conv.x, conv.weight, *[[conv.result[1]]] * bool(bias)], (2,) * bool(bias)
    return Rule(operands, [conv.result], addends=addends, contraction=True, local=local, **conv.halos.traits)


@rule_for(aten.convolution_backward.default)
def _convolution_gradient(grad: TensorType, x: TensorType, weight: TensorType, _: Any, *rest: Any) -> Rule | None:
    """Decomposition has taken the bias out."""
    if x.ndim != weight.ndim or not is_static(rest[-2]):
        return None
    conv = _Convolution(x, weight, rest[:-1])

    def local(site: Site, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> tuple:
        settings, wanted = conv.local_settings(site, rest[:-1]), rest[-1]
        if not conv.halos.cut(site):
            return site.op(grad, x, weight, None, *settings, wanted)

        def only(index: int, grad: Tensor, x: Tensor) -> Tensor:
            return site.op(grad, x, weight, None, *settings, [each == index for each in range(3)])[index]

        of_x = conv.halos.gradient(site, grad, x, lambda grad, x: only(0, grad, x)) if wanted[0] else None
        return of_x, only(1, grad, conv.halos.around(site, 1, x)) if wanted[1] else None, None

    operands, results = [conv.result, conv.x, conv.weight], [conv.x, conv.weight, None]
    return Rule(operands, results, contraction=True, local=local, **conv.halos.traits)
