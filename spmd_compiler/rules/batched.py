"""Ops that need some dims whole and treat the others as a batch."""

from typing import Any

import torch

from spmd_compiler.rules.notation import Rule, labels, rule_for, without
from spmd_compiler.sizes import TensorType

aten = torch.ops.aten


@rule_for(aten.sort.default, aten.cummax.default, aten.cummin.default)
def _sort(x: TensorType, dim: int = -1, *_: Any, **__: Any) -> Rule:
    dims = without(labels(x.ndim), [dim], True)
    return Rule([dims], [dims, dims])


rule_for(aten.sort.stable)(_sort)


@rule_for(aten.median.dim, aten.nanmedian.dim, aten.mode.default)
def _pick(x: TensorType, dim: int = -1, keepdim: bool = False) -> Rule:
    return Rule([without(labels(x.ndim), [dim], True)], [without(labels(x.ndim), [dim], keepdim)] * 2)


@rule_for(aten.kthvalue.default)
def _kth_value(x: TensorType, k: int, dim: int = -1, keepdim: bool = False) -> Rule:
    return _pick(x, dim, keepdim)


@rule_for(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def _fourier(x: TensorType, transformed: list[int], *_: Any) -> Rule:
    dims = without(labels(x.ndim), transformed, True)
    return Rule([dims], [dims], linear=(0,))
