"""Ops that need some dims whole and treat the others as a batch."""

import functools
from typing import Any

import torch

from spmd_compiler.rules.notation import Rule, labels, rule, rule_for, without
from spmd_compiler.sharding.sizes import TensorType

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


def _matrices(formula: str, *args: Any, **_: Any) -> Rule | None:
    """Padding would be a singular matrix. A lone vector in place of a matrix has other conventions."""
    tensors = [x for x in args if isinstance(x, TensorType)]
    same_batch = len({x.shape[:-2] for x in tensors}) == 1 and tensors[0].ndim > 2
    formula = formula.replace("M", "... row! column!").replace("V", "... row!").replace("S", "...")
    return Rule.parse(formula, even=True) if same_batch else None


# M is a matrix for each batch entry, V a vector and S a scalar.
for _formula, _names in {
    "M -> M": "cholesky_inverse linalg_matrix_exp",
    "M -> M, S": "linalg_cholesky_ex linalg_inv_ex",
    "M -> M, M": "linalg_qr",
    "M -> M, V": "geqrf",
    "M -> V, M": "_linalg_eigh",
    "M -> M, V, M": "_linalg_svd",
    "M -> M, V, S": "linalg_lu_factor_ex",
    "M, M -> M": "cholesky_solve linalg_solve_triangular",
}.items():
    rule_for(*(getattr(aten, name).default for name in _names.split()))(functools.partial(_matrices, _formula))

rule(aten.grid_sampler_2d_backward.default, "b c! h! w!, b c! h! w!, b h! w! p! -> b c! h! w!, b h! w! p!", fill={2: 0})
