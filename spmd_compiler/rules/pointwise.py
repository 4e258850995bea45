"""Ops in which each element of the result depends on the same element of the operands."""

from typing import Any

import torch

from spmd_compiler.rules.notation import Rule, rule, rule_for
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import TensorType

aten, prims = torch.ops.aten, torch.ops.prims

# Primitives carry no tags. These are the ones that decompositions leave in a graph.
_ELEMENTWISE_PRIMS = """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0 bessel_i0e bessel_i1 bessel_i1e bessel_j0 bessel_j1
    bitwise_and bitwise_not bitwise_or bitwise_xor cbrt ceil cos cosh digamma eq erf erf_inv erfc erfcx exp exp2 expm1
    fill floor fma fmax fmin ge gt hypot igamma igammac imag isfinite le lgamma log log10 log1p log2 lt maximum minimum
    mul ndtri ne neg nextafter pow real reciprocal round rsqrt sign signbit sin sinh spherical_bessel_j0 sqrt sub tan
    tanh trunc where zeta
"""


def is_elementwise(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    if op.namespace == "prims":
        return op.overloadpacket.__name__ in _ELEMENTWISE_PRIMS.split()
    return torch.Tag.pointwise in op.tags and len(op._schema.returns) == 1


def _count_tensors(args: tuple, kwargs: dict) -> int:
    return sum(isinstance(argument, TensorType) for argument in (*args, *kwargs.values()))


@rule_for(aten.complex, aten.polar, aten.fill, aten._conj_physical, aten.log_sigmoid_backward, aten.hardtanh_backward)
def elementwise(*args: Any, **kwargs: Any) -> Rule:
    return Rule(["..."] * _count_tensors(args, kwargs), ["..."])


for _op in (aten.alias, aten.clone, aten.detach, aten.neg, aten.lift_fresh_copy, aten._conj, aten._neg_view):
    rule(_op, "... -> ...", linear=(0,))
for _op in (prims.convert_element_type, prims.view_of, ops.seam):
    rule(_op, "... -> ...", linear=(0,))
rule(aten.copy.default, "..., ... -> ...", linear=(1,))
rule(aten.where.self, "..., ..., ... -> ...", linear=((1, 2),))
rule(aten.frexp.Tensor, "... -> ..., ...")
rule(prims.frexp, "... -> ..., ...")


@rule_for(aten._to_copy.default)
def _to_copy(x: TensorType, device: torch.device | None = None, **_: Any) -> Rule | None:
    return None if device else Rule(["..."], ["..."], linear=(0,))


@rule_for(aten.add.Tensor, aten.sub.Tensor)
def _add(*args: Any, **kwargs: Any) -> Rule:
    if _count_tensors(args, {}) == 2:
        return Rule(["...", "..."], ["..."], linear=((0, 1),))
    return Rule(["..."], ["..."], linear=(0,) if 0 in args else ())  # Python's sum() starts from 0


@rule_for(aten.mul.Tensor, aten.mul.Scalar)
def _mul(*args: Any) -> Rule:
    count = _count_tensors(args, {})
    scales = all(isinstance(a, TensorType) or a not in (torch.inf, -torch.inf) for a in args)  # 0 * inf is NaN
    return Rule(["..."] * count, ["..."], linear=range(count) if scales else ())


@rule_for(aten.div.Tensor, aten.div.Scalar)
def _divide(x: Any, divisor: Any) -> Rule:
    linear = isinstance(x, TensorType) and divisor != 0
    return Rule(["..."] * _count_tensors((x, divisor), {}), ["..."], linear=(0,) if linear else ())


@rule_for(aten.div.Tensor_mode, aten.floor_divide.default, aten.remainder.Tensor, aten.remainder.Scalar_Tensor)
@rule_for(aten.fmod.Tensor, prims.div, prims.fmod, prims.remainder)
def _integer_divide(*args: Any, **_: Any) -> Rule:
    count = _count_tensors(args, {})
    return Rule(["..."] * count, ["..."], fill={count - 1: 1} if isinstance(args[1], TensorType) else {})
