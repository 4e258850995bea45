"""Ops that make a tensor from nothing: each rank makes only its shard."""

import math
from typing import Any

import torch
from torch import Tensor

from spmd_compiler import ops
from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import along
from spmd_compiler.rules.notation import rule

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(site: Site, shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    return site.op(site.results[0].shape, *args, **kwargs)


def _empty_strided(site: Site, shape: Any, stride: Any, **kwargs: Any) -> Tensor:
    return torch.empty(site.results[0].shape, **kwargs)


def _iota(site: Site, length: Any, *, start: Any, step: Any, dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
    return (site.results[0].positions(0, device) * step + start).to(dtype)


def _random(site: Site, seed: Tensor, stream: int, shape: Any, kind: str, dtype: torch.dtype) -> Tensor:
    """SplitMix64 of the element's global index, so that a value does not depend on which rank draws it."""
    counter = torch.zeros_like(seed)
    for dim, extent in enumerate(shape):
        counter = counter * extent + along(site.results[0].positions(dim, seed.device), dim, len(shape))
    bits = _mix(_mix(seed + stream) + counter * _signed(0x9E3779B97F4A7C15))
    if kind == "integer":
        return _shift(bits, 1)
    if kind == "uniform":
        return _unit_interval(bits, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    radius = torch.sqrt(-2 * torch.log(1 - _unit_interval(bits, wide)))  # Box and Muller's method
    return (radius * torch.cos(2 * math.pi * _unit_interval(_mix(bits), wide))).to(dtype)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right."""
    return torch.bitwise_right_shift(x, bits) & ((1 << (64 - bits)) - 1)


def _signed(constant: int) -> int:
    return constant - (1 << 64)


def _unit_interval(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes only as many bits as `dtype` holds, so that nothing rounds up to 1."""
    precision = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (_shift(bits, 64 - precision).to(torch.promote_types(dtype, torch.float32)) * 2.0**-precision).to(dtype)


rule(aten.full.default, " -> ...", local=_filled)
rule(aten.empty.memory_format, " -> ...", local=_filled)
rule(aten.empty_strided.default, " -> ...", local=_empty_strided)
rule(prims.iota.default, " -> n", local=_iota)
rule(ops.random, "... -> ...", local=_random)
