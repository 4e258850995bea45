"""Ops that need some dims whole and treat the others as a batch."""

import functools
from typing import Any

import torch

from spmd_compiler.local.site import Site
from spmd_compiler.rules.notation import Rule, labels, rule, rule_for, without
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import TensorType

aten = torch.ops.aten

SLOWNESS = 10  # of a factorization, against a product of the same matrices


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


@rule_for(ops.stack)
def _stack(alike: list[TensorType]) -> Rule:
    dims = labels(alike[0].ndim)
    return Rule([dims] * len(alike), [[None, *dims]], local=lambda site, alike: torch.stack(alike))


@rule_for(ops.unstack)
def _unstack(x: TensorType) -> Rule:
    dims = labels(x.ndim - 1)
    return Rule([[None, *dims]], [dims] * x.shape[0], local=lambda site, x: x.unbind())


def _matrices(formula: str, *args: Any, **_: Any) -> Rule | None:
    """A lone vector in place of a matrix has other conventions."""
    tensors = [x for x in args if isinstance(x, TensorType)]
    same_batch = len({x.shape[:-2] for x in tensors}) == 1 and tensors[0].ndim > 2
    formula = formula.replace("M", "... row! column!").replace("V", "... row!").replace("S", "...")
    work = {"contraction": True, "passes": SLOWNESS * tensors[0].shape[-1]} if same_batch else {}
    return Rule.parse(formula, local=_padded_with_identities, **work) if same_batch else None


def _padded_with_identities(site: Site, *args: Any, **kwargs: Any) -> Any:
    """Other padding could be a singular matrix."""
    padded = [
        tile.mask(x, torch.eye(*x.shape[-2:], dtype=x.dtype, device=x.device))
        for tile, x in zip(site.operands, args, strict=False)
    ]
    return site.op(*padded, *args[len(padded) :], **kwargs)


# M is a matrix for each batch entry, V a vector and S a scalar.
FACTORIZATIONS = {
    getattr(aten, name).default: formula
    for formula, names in {
        "M -> M": "cholesky_inverse linalg_matrix_exp",
        "M -> M, S": "linalg_cholesky_ex linalg_inv_ex",
        "M -> M, M": "linalg_qr",
        "M -> M, V": "geqrf",
        "M -> V, M": "_linalg_eigh",
        "M -> M, V, M": "_linalg_svd",
        "M -> M, V, S": "linalg_lu_factor_ex",
        "M, M -> M": "cholesky_solve linalg_solve_triangular",
    }.items()
    for name in names.split()
}
for _op, _formula in FACTORIZATIONS.items():
    rule_for(_op)(functools.partial(_matrices, _formula))

rule(aten.grid_sampler_2d_backward.default, "b c! h! w!, b c! h! w!, b h! w! p! -> b c! h! w!, b h! w! p!", fill={2: 0})
