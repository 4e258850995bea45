"""A counter-based generator: SplitMix64 of an element's global index, so that no value depends on who draws it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.tile import along


def draw(seed: Tensor, shape: Sequence[Any], positions: Sequence[Tensor], kind: str, dtype: torch.dtype) -> Tensor:
    """The elements at `positions`, a vector for each dim, of a uniform, normal or integer tensor of `shape`."""
    # Zero, since a seed has 62 bits. From a known zero, Inductor would count in an index, which has 32 bits on a GPU.
    counter = torch.bitwise_right_shift(seed, 62)
    for dim, extent in enumerate(shape):
        counter = counter * extent + along(positions[dim], dim, len(shape))
    # The seed goes in before the product, or Inductor would fold it into an index, which must not overflow.
    bits = _mix((_mix(seed) + counter) * _signed(0x9E3779B97F4A7C15))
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
