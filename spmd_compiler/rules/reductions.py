"""Reductions, and the selections and scans that exchange a few values per rank."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import neutral
from spmd_compiler.rules.notation import Rule, labels, replaced, rule_for, without
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import TensorType, is_static

aten, prims = torch.ops.aten, torch.ops.prims


def _reduction(op: str, x: TensorType, dim: Any = None, keepdim: bool = False, **_: Any) -> Rule:
    reduced = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = labels(x.ndim)
    return Rule([dims], [without(dims, reduced, keepdim)], reduce=op, linear=(0,) if op == "sum" else ())


rule_for(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduction, "sum"))
rule_for(aten.prod.default, aten.prod.dim_int)(functools.partial(_reduction, "product"))
rule_for(aten.amax.default, aten.max.default)(functools.partial(_reduction, "max"))
rule_for(aten.amin.default, aten.min.default)(functools.partial(_reduction, "min"))


@rule_for(prims.sum.default)
def _primitive_sum(x: TensorType, dims: Any, **_: Any) -> Rule | None:
    return _reduction("sum", x, dims) if dims else None


@rule_for(aten.any.default, aten.any.dim, aten.any.dims)
def _any(x: TensorType, dim: Any = None, keepdim: bool = False) -> Rule | None:
    return _reduction("max", x, dim, keepdim) if x.dtype is torch.bool and dim != () else None


def _gather_candidates(site: Site, values: Tensor, indices: Tensor, dim: int, axis: int) -> tuple[Tensor, Tensor]:
    """One message carries both, in a type that holds either exactly."""
    wide = torch.float64 if values.dtype.is_floating_point else torch.int64
    both = site.gather(torch.stack([values.to(wide), indices.to(wide)]), dim + 1, axis)
    return both[0].to(values.dtype), both[1].long()


def _extreme(op: str, with_values: bool, x: TensorType, dim: int | None = None, keepdim: bool = False) -> Rule | None:
    if dim is None or not x.ndim:
        return None
    dim %= x.ndim

    def local(site: Site, x: Tensor, *args: Any) -> Any:
        if not site.axes("n"):
            return site.op(x, *args)
        tile = site.operands[0]
        values, found = getattr(tile.mask(x, neutral(op, x.dtype), [dim]), op)(dim, keepdim=True)
        indices = tile.positions(dim, x.device)[found]
        for axis in site.axes("n"):
            candidates, indices = _gather_candidates(site, values, indices, dim, axis)
            values = getattr(candidates, f"a{op}")(dim, keepdim=True)
            loses = (candidates != values) & ~candidates.isnan()
            indices = indices.masked_fill(loses, neutral("min", torch.int64)).amin(dim, keepdim=True)
        values, indices = (y.reshape(site.results[0].shape) for y in (values, indices))
        return (values, indices) if with_values else indices

    dims = replaced(labels(x.ndim), {dim: "n"})
    results = [without(dims, [dim], keepdim)] * (1 + with_values)
    return Rule([dims], results, local=local, exchanged={"n": lambda ranks: 4 * (ranks - 1)}, combined={"n"})


rule_for(aten.argmax.default)(functools.partial(_extreme, "max", False))
rule_for(aten.argmin.default)(functools.partial(_extreme, "min", False))
rule_for(aten.max.dim)(functools.partial(_extreme, "max", True))
rule_for(aten.min.dim)(functools.partial(_extreme, "min", True))


@rule_for(aten.topk.default)
def _topk(x: TensorType, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Rule | None:
    if not x.ndim:
        return None
    dim %= x.ndim

    def local(site: Site, x: Tensor, *args: Any) -> Any:
        if not site.axes("n"):
            return site.op(x, *args)
        tile, (axis,), count = site.operands[0], site.axes("n"), min(k, x.shape[dim])
        last = neutral("max", x.dtype) if largest else torch.nan if x.is_floating_point() else neutral("min", x.dtype)
        masked = tile.mask(x, last, [dim])
        if masked is x:
            values, found = x.topk(count, dim, largest)
        else:  # padding must lose ties, and only a stable sort says who wins them
            values, found = (y.narrow(dim, 0, count) for y in masked.sort(dim=dim, descending=largest, stable=True))
        candidates, indices = _gather_candidates(site, values, tile.positions(dim, x.device)[found], dim, axis)
        values, found = (y.narrow(dim, 0, k) for y in candidates.sort(dim=dim, descending=largest, stable=True))
        return values, indices.gather(dim, found)

    dims = replaced(labels(x.ndim), {dim: "n" if is_static(k, x.shape[dim]) else None})
    exchanged = {"n": lambda ranks: 4 * k * (ranks - 1)}
    return Rule(
        [dims], [without(dims, [dim], True)] * 2, local=local, exchanged=exchanged, combined={"n"}, chunked={"n"}
    )


def _scan(total: Any, combine: Any, x: TensorType, dim: int, **_: Any) -> Rule | None:
    if not x.ndim:
        return None
    dim %= x.ndim

    def local(site: Site, *args: Any, **kwargs: Any) -> Tensor:
        scanned = site.op(*args, **kwargs)
        for axis in site.axes("n"):  # padding needs no mask: only padding follows it
            totals = site.gather(scanned.select(dim, -1).unsqueeze(dim), dim, axis)
            if earlier := site.mesh.coordinate[axis]:
                scanned = combine(scanned, total(totals.narrow(dim, 0, earlier), dim, True).to(scanned.dtype))
        return scanned

    dims = replaced(labels(x.ndim), {dim: "n"})
    linear = (0,) if total is torch.sum else ()
    return Rule([dims], [dims], linear=linear, local=local, exchanged={"n": lambda ranks: ranks - 1}, chunked={"n"})


@rule_for(ops.suffix_sum)
def _suffix_sum(x: TensorType, dim: int) -> Rule | None:
    def local(site: Site, x: Tensor, dim: int) -> Tensor:
        scanned = site.operands[0].mask(x, 0, [dim]).flip(dim).cumsum(dim).flip(dim)
        for axis in site.axes("n"):
            totals, later = site.gather(scanned.narrow(dim, 0, 1), dim, axis), site.mesh.coordinate[axis] + 1
            scanned = scanned + totals.narrow(dim, later, site.mesh.ranks[axis] - later).sum(dim, keepdim=True)
        return scanned

    forward = _scan(torch.sum, torch.add, x, dim)
    return forward and dataclasses.replace(forward, local=local)


rule_for(aten.cumsum.default)(functools.partial(_scan, torch.sum, torch.add))
rule_for(aten.cumprod.default)(functools.partial(_scan, torch.prod, torch.mul))
rule_for(aten.logcumsumexp.default)(functools.partial(_scan, torch.logsumexp, torch.logaddexp))
