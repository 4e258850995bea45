"""Slices, joins and shifts. Along a cut dim they exchange only the elements that change hands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spmd_compiler.local.neighbours import RunsByRank
from spmd_compiler.local.site import Request, Site
from spmd_compiler.local.tile import along
from spmd_compiler.rules.notation import Part, Rule, labels, replaced, rule_for
from spmd_compiler.sharding.layout import make_cut
from spmd_compiler.sharding.routes import MOST_RUNS
from spmd_compiler.sharding.runs import Run, missing, runs_of, sample_ranks
from spmd_compiler.sharding.sizes import Size, TensorType, chunk, is_static, quotient

aten, prims = torch.ops.aten, torch.ops.prims


class Window(NamedTuple):
    """Position `p` of a result dim reads `reach` positions of an operand dim, from `p * stride + offset`."""

    source: int  # the extents of the two dims
    target: int
    offset: int
    stride: int = 1
    reach: int = 1

    def wanted(self, ranks: int) -> RunsByRank:
        count = chunk(self.target, ranks)

        def runs(rank: int) -> tuple[Run, ...]:
            first = rank * count if self.target > 1 else 0  # a dim of size 1 is never cut
            ends = (first * self.stride, (first + count - 1) * self.stride)
            return (Run(min(ends) + self.offset, abs(ends[1] - ends[0]) + self.reach),)

        return runs

    def received(self, ranks: int) -> int:
        cut, wanted = make_cut(0, 1, self.source, ranks) if self.source > 1 else None, self.wanted(ranks)
        return max(missing(self.source, runs_of(self.source, cut, ranks, r), wanted(r)) for r in sample_ranks(ranks))


def exchanging(windows: dict[str, list[Window]]) -> dict[str, Any]:
    """The traits of a rule that reads these windows along each label."""

    def received(group: list[Window]) -> Callable[[int], int]:
        return lambda ranks: sum(window.received(ranks) for window in group)

    return {"exchanged": {label: received(group) for label, group in windows.items()}, "chunked": set(windows)}


def read(site: Site, operand: int, x: Tensor, dim: int, window: Window, axis: int, fill: Any = 0) -> Tensor:
    return site.fetch([Request(operand, x, dim, window.wanted(site.mesh.ranks[axis]), fill)], axis)[0]


def _overlaid(site: Site, sources: list[tuple[int, Tensor, Window]], dim: int, base: Tensor | None = None) -> Tensor:
    """Each position of the result comes from the last source whose window covers it."""
    (axis,), ranks = site.axes("n"), site.mesh.ranks
    fetched = site.fetch([Request(i, x, dim, window.wanted(ranks[axis])) for i, x, window in sources], axis)
    result = fetched[0] if base is None else base
    positions = along(site.results[0].positions(dim, result.device), dim, result.ndim)
    for x, (_, _, window) in zip(fetched, sources, strict=True):
        result = torch.where((positions >= -window.offset) & (positions < window.source - window.offset), x, result)
    return result


def _bounds(extent: Size, start: Any, end: Any) -> tuple[Size, Size] | None:
    """The start and length of a slice, if they are known without a guard."""
    start, end = start or 0, extent if end is None or end == torch.iinfo(torch.int64).max else end
    if is_static(extent, start, end):
        positions = range(extent)[start:end]
        return positions.start, len(positions)
    return (0, extent) if (start, end) == (0, extent) else None


def _as_block(extent: Size, start: Size, length: Size) -> tuple[int, int] | None:
    """(index, count) if the slice is one of a few equal blocks, like q in a fused projection."""
    if length == extent:
        return 0, 1
    index, count = quotient(start, length), quotient(extent, length)
    return (index, count) if index is not None and count and count <= MOST_RUNS and length > 1 else None


@rule_for(aten.slice.Tensor)
def _slice(x: TensorType, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Rule:
    dim %= x.ndim
    dims, bounds = replaced(labels(x.ndim), {dim: "n"}), _bounds(x.shape[dim], start, end)
    if bounds and step == 1 and (block := _as_block(x.shape[dim], *bounds)):
        blocks = replaced(dims, {dim: (Part(None, block[1]), Part("n", bounds[1]))})

        def take_block(site: Site, x: Tensor, *_: Any) -> Tensor:
            length = site.results[0].shape[dim]
            return x if block[1] == 1 else x.narrow(dim, block[0] * length, length)

        return Rule([blocks], [dims], linear=(0,), local=take_block)
    if not bounds or not is_static(x.shape[dim], step):
        return Rule([replaced(dims, {dim: None})], [replaced(dims, {dim: None})], linear=(0,))
    window = Window(x.shape[dim], chunk(bounds[1], step), bounds[0], step)

    def local(site: Site, x: Tensor, *args: Any) -> Tensor:
        if not site.axes("n"):
            return site.op(x, *args)
        return aten.slice(read(site, 0, x, dim, window, *site.axes("n")), dim, None, None, step)

    return Rule([dims], [dims], linear=(0,), local=local, combined={"n"}, **exchanging({"n": [window]}))


@rule_for(aten.slice_scatter.default)
def _slice_scatter(
    x: TensorType, source: TensorType, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Rule:
    dim %= x.ndim
    dims, bounds = replaced(labels(x.ndim), {dim: "n"}), _bounds(x.shape[dim], start, end)
    if not bounds or step != 1:
        dims = replaced(dims, {dim: None})
        return Rule([dims, dims], [dims], linear=((0, 1),))
    if block := _as_block(x.shape[dim], *bounds):
        blocks = replaced(dims, {dim: (Part(None, block[1]), Part("n", bounds[1]))})

        def put_block(site: Site, x: Tensor, source: Tensor, *_: Any) -> Tensor:
            return site.op(x, source, dim, block[0] * source.shape[dim], (block[0] + 1) * source.shape[dim])

        return Rule([blocks, dims], [blocks], linear=((0, 1),), local=put_block)
    window = Window(bounds[1], x.shape[dim], -bounds[0])

    def local(site: Site, x: Tensor, source: Tensor, *args: Any) -> Tensor:
        return _overlaid(site, [(1, source, window)], dim, x) if site.axes("n") else site.op(x, source, *args)

    return Rule([dims, dims], [dims], linear=((0, 1),), local=local, **exchanging({"n": [window]}))


@rule_for(aten.cat.default)
def _cat(tensors: list[TensorType], dim: int = 0) -> Rule:
    ndim = max(x.ndim for x in tensors)
    dim %= ndim
    dims, count = replaced(labels(ndim), {dim: "n"}), len(tensors)
    sizes, linear = [x.shape[dim] if x.ndim == ndim else 0 for x in tensors], (tuple(range(count)),)
    if len(set(sizes)) == 1 and (count <= MOST_RUNS or sizes[0] == 1):
        blocks = replaced(dims, {dim: (Part(None, count), Part("n", sizes[0]))})
        return Rule([dims] * count, [blocks], linear=linear)
    if not is_static(*sizes) or len({x.dtype for x in tensors}) > 1:
        return Rule([replaced(dims, {dim: None})] * count, [replaced(dims, {dim: None})], linear=linear)
    windows = [Window(size, sum(sizes), -sum(sizes[:index])) for index, size in enumerate(sizes)]

    def local(site: Site, tensors: list[Tensor], *args: Any) -> Tensor:
        if not site.axes("n"):
            return site.op(tensors, *args)
        return _overlaid(site, list(zip(range(count), tensors, windows, strict=True)), dim)

    return Rule([dims] * count, [dims], linear=linear, local=local, **exchanging({"n": windows}))


@rule_for(aten.constant_pad_nd.default)
def _pad(x: TensorType, pad: list[Any], value: Any = 0) -> Rule:
    dims, windows = labels(x.ndim), {}
    for index in range(0, len(pad), 2):
        dim, (before, after) = x.ndim - 1 - index // 2, pad[index : index + 2]
        if not is_static(x.shape[dim], before, after):
            dims[dim] = dims[dim] if (before, after) == (0, 0) else None
        elif before or after:
            windows[dim] = Window(x.shape[dim], x.shape[dim] + before + after, -before)

    def local(site: Site, x: Tensor, pad: list[Any], value: Any = 0) -> Tensor:
        pad = list(pad)
        for dim, window in windows.items():
            for axis in site.axes(dims[dim]):
                x, index = read(site, 0, x, dim, window, axis, value), 2 * (x.ndim - 1 - dim)
                pad[index : index + 2] = 0, 0
        return site.op(x, pad, value)

    traits = exchanging({dims[dim]: [window] for dim, window in windows.items()})
    return Rule([dims], [dims], linear=(0,) if value == 0 else (), local=local, combined=traits["chunked"], **traits)


@rule_for(aten.roll.default)
def _roll(x: TensorType, shifts: list[Any], rolled: list[int]) -> Rule:
    """Decomposition leaves one dim to a call."""
    dim, shift = rolled[0] % x.ndim, shifts[0]
    extent = x.shape[dim]
    if not is_static(extent, shift) or not extent:
        return Rule([replaced(labels(x.ndim), {dim: None})], [replaced(labels(x.ndim), {dim: None})], linear=(0,))
    dims = replaced(labels(x.ndim), {dim: "n"})
    windows = [Window(extent, extent, -(shift % extent)), Window(extent, extent, extent - shift % extent)]

    def local(site: Site, x: Tensor, *args: Any) -> Tensor:
        return _overlaid(site, [(0, x, window) for window in windows], dim) if site.axes("n") else site.op(x, *args)

    return Rule([dims], [dims], linear=(0,), local=local, **exchanging({"n": windows}))


@rule_for(prims.rev.default)
def _flip(x: TensorType, flipped: list[int]) -> Rule:
    dims = replaced(labels(x.ndim), {dim: None for dim in flipped if not is_static(x.shape[dim])})
    windows = {dim: Window(x.shape[dim], x.shape[dim], x.shape[dim] - 1, -1) for dim in flipped if dims[dim]}

    def local(site: Site, x: Tensor, flipped: list[int]) -> Tensor:
        for dim, window in windows.items():
            for axis in site.axes(f"d{dim}"):
                x = read(site, 0, x, dim, window, axis)
        return site.op(x, flipped)

    return Rule([dims], [dims], linear=(0,), local=local, **exchanging({f"d{d}": [w] for d, w in windows.items()}))
