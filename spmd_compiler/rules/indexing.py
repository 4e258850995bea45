"""Lookups and indexed writes. On a cut table, each rank serves the indices that it holds."""

import functools
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import along, pad_dim
from spmd_compiler.rules.notation import Dim, Rule, labels, replaced, rule_for, without
from spmd_compiler.sharding.layout import cutting
from spmd_compiler.sharding.sizes import TensorType

aten = torch.ops.aten


def _localise(site: Site, indices: dict[int, Tensor]) -> tuple[Tensor | None, dict[int, Tensor]]:
    """Which of the indexed elements of the first operand this rank holds (None: all), and their local indices."""
    table = site.operands[0]
    located = {dim: table.locate(dim, index) for dim, index in indices.items() if cutting(table.layout, dim)}
    held = functools.reduce(torch.logical_and, [mine for mine, _ in located.values()]) if located else None
    return held, indices | {dim: index for dim, (_, index) in located.items()}


def _write(site: Site, x: Tensor, indices: dict[int, Tensor], write: Any) -> Tensor:
    """Writes that belong to other ranks go to a spare row."""
    held, indices = _localise(site, indices)
    if held is None:
        return write(x, indices)
    dim = next(dim for dim in indices if cutting(site.operands[0].layout, dim))
    indices[dim] = torch.where(held, indices[dim], x.shape[dim])
    return write(pad_dim(x, dim, 0, 1), indices).narrow(dim, 0, x.shape[dim])


@rule_for(aten.embedding.default)
def _embedding(table: TensorType, ids: TensorType, *_: Any) -> Rule:
    def local(site: Site, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
        held, indices = _localise(site, {0: ids})
        rows = site.op(table, indices[0])
        return rows if held is None else rows.masked_fill(~held[..., None], 0)

    return Rule(["row width", labels(ids.ndim)], [[*labels(ids.ndim), "width"]], fill={1: 0}, local=local)


class _AdvancedIndex:
    """The labels of `x[indices]`."""

    def __init__(self, x: TensorType, indices: list[TensorType | None]) -> None:
        self.table: list[Dim] = labels(x.ndim)
        tensors = [index for index in indices if index]
        self.masked = any(_is_mask(index) for index in tensors)
        indexed: list[int] = []
        dim = 0
        for index in indices:
            count = index.ndim if index and _is_mask(index) else 1
            indexed += range(dim, dim + count) if index else []
            dim += count
        self.picked: list[Dim] = labels(max(1 if _is_mask(index) else index.ndim for index in tensors), "i")
        if self.masked:
            self.table, self.picked = without(self.table, indexed, True), [None] * len(self.picked)
        self.indices = [[None] * index.ndim if self.masked else self.picked for index in tensors]
        self.fill = {} if self.masked else dict.fromkeys(range(1, 1 + len(tensors)), 0)
        rest = without(self.table, indexed)
        self.at = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
        self.selection = [*rest[: self.at], *self.picked, *rest[self.at :]]
        self.trailing = len(rest) - self.at


def _is_mask(index: TensorType) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _by_dim(indices: list[Tensor | None]) -> dict[int, Tensor]:
    return {dim: index for dim, index in enumerate(indices) if index is not None}


def _as_list(indices: dict[int, Tensor]) -> list[Tensor | None]:
    return [indices.get(dim) for dim in range(max(indices) + 1)]


@rule_for(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(x: TensorType, indices: list[TensorType | None]) -> Rule:
    dims = _AdvancedIndex(x, indices)

    def local(site: Site, x: Tensor, indices: list[Tensor | None]) -> Tensor:
        held, located = _localise(site, _by_dim(indices))
        found = site.op(x, _as_list(located))
        return found if held is None else found.masked_fill(~held[(..., *[None] * dims.trailing)], 0)

    operands = [dims.table, *dims.indices]
    return Rule(operands, [dims.selection], linear=(0,), fill=dims.fill, local=None if dims.masked else local)


@rule_for(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(x: TensorType, indices: list[TensorType | None], values: TensorType, accumulate: bool = False) -> Rule:
    dims = _AdvancedIndex(x, indices)
    sizes = dict(zip(reversed(dims.selection), reversed(values.shape), strict=False))
    # Sums may be cut by index, where there is a value per index that padding can set to zero.
    whole = [label for label in dims.picked if not accumulate or sizes.get(label, 1) == 1]
    rest = [[None if label in whole else label for label in each] for each in (*dims.indices, dims.selection)]

    def local(site: Site, x: Tensor, indices: list[Tensor | None], *args: Any) -> Tensor:
        return _write(site, x, _by_dim(indices), lambda x, located: site.op(x, _as_list(located), *args))

    return Rule(
        [dims.table, *rest],
        [dims.table],
        linear=((0, len(rest)),),
        addends=(0,),
        fill=dims.fill,
        local=None if dims.masked else local,
    )


def _aligned(dim: int, *tensors: TensorType) -> list[Dim]:
    """Labels for the dims, other than `dim`, in which all the tensors have the same size."""
    dims = [f"d{d}" if len({x.shape[d] for x in tensors}) == 1 else None for d in range(tensors[0].ndim)]
    return replaced(dims, {dim: None})


@rule_for(aten.gather.default)
def _gather(x: TensorType, dim: int, index: TensorType, **_: Any) -> Rule | None:
    if x.ndim != index.ndim or not x.ndim:
        return None
    dims = _aligned(dim, x, index)

    def local(site: Site, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
        held, located = _localise(site, {dim % x.ndim: index})
        found = site.op(x, dim, located[dim % x.ndim])
        return found if held is None else found.masked_fill(~held, 0)

    picked = replaced(dims, {dim: "i"})
    return Rule([replaced(dims, {dim: "row"}), picked], [picked], linear=(0,), fill={1: 0}, local=local)


def _scatter(adds: bool, x: TensorType, dim: int, index: TensorType, source: Any, *_: Any, **__: Any) -> Rule | None:
    tensors = [index, source] if isinstance(source, TensorType) else [index]
    if any(tensor.ndim != x.ndim for tensor in tensors) or not x.ndim:
        return None
    dims = _aligned(dim, x, *tensors)
    table = replaced(dims, {dim: "row"})
    picked = replaced(dims, {dim: "i" if adds and source.shape[dim] == index.shape[dim] else None})

    def local(site: Site, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dim %= x.ndim
        return _write(site, x, {dim: index}, lambda x, located: site.op(x, dim, located[dim], *args, **kwargs))

    linear = ((0, 2),) if adds else ()
    return Rule([table, *[picked] * len(tensors)], [table], linear=linear, addends=(0,), fill={1: 0}, local=local)


rule_for(aten.scatter, aten.scatter_reduce)(functools.partial(_scatter, False))
rule_for(aten.scatter_add.default)(functools.partial(_scatter, True))


@rule_for(aten.select.int)
def _select(x: TensorType, dim: int, index: Any) -> Rule:
    dims = labels(x.ndim)

    def local(site: Site, x: Tensor, dim: int, index: Any) -> Tensor:
        dim %= x.ndim
        if not cutting(site.operands[0].layout, dim):
            return x.select(dim, index)
        held, located = site.operands[0].locate(dim, torch.full([1], index, dtype=torch.int64, device=x.device))
        return x.index_select(dim, located).masked_fill(~held, 0).select(dim, 0)

    return Rule([dims], [without(dims, [dim])], linear=(0,), local=local)


@rule_for(aten.select_scatter.default)
def _select_scatter(x: TensorType, source: TensorType, dim: int, index: Any) -> Rule:
    dims = labels(x.ndim)

    def local(site: Site, x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
        dim, tile = dim % x.ndim, site.operands[0]
        if not cutting(tile.layout, dim):
            return site.op(x, source, dim, index)
        chosen = tile.positions(dim, x.device) == index % tile.evaluate(tile.tensor.shape[dim])
        return torch.where(along(chosen, dim, x.ndim), source.unsqueeze(dim).to(x.dtype), x)

    return Rule([dims, without(dims, [dim])], [dims], linear=((0, 1),), local=local)
