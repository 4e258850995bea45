"""Where a value lives: one state per mesh axis.

Inside a graph all shards of a value have the same shape. Where a cut is uneven, the last shards end in padding
whose contents are arbitrary, so every rank runs the same kernels under the same guards.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from spmd_compiler.sharding.sizes import Shape, Size, TensorType, chunk, divides, floor_div, product


class Cut(NamedTuple):
    """`dim` is seen as `[outer, size, rest]`, and the middle factor is chunked over the axis.

    An even cut always has `size` equal to the number of ranks, which makes equal cuts compare equal.
    """

    dim: int
    outer: Size
    size: Size


class Pending(NamedTuple):
    """The value is the reduction of what the ranks hold: sum, avg, max, min, product, or the first rank's."""

    op: str


State = Cut | Pending | None  # None: every rank of the axis holds the same
Layout = tuple[State, ...]
Ranks = tuple[int, ...]  # the mesh's shape

SUM = Pending("sum")
FIRST = Pending("first")


class Factor(NamedTuple):
    """A factor of a dim, and the mesh axis that cuts it, if any."""

    size: Size
    axis: int | None


def make_cut(dim: int, outer: Size, size: Size, ranks: int) -> Cut:
    return Cut(dim, outer, ranks if divides(ranks, size) else size)


def whole(ranks: Ranks) -> Layout:
    return (None,) * len(ranks)


def with_state[T](layout: tuple[T, ...], axis: int, state: T) -> tuple[T, ...]:
    return (*layout[:axis], state, *layout[axis + 1 :])


def cuts(layout: Layout) -> list[tuple[int, Cut]]:
    return [(axis, state) for axis, state in enumerate(layout) if isinstance(state, Cut)]


def cutting(layout: Layout, dim: int) -> list[int]:
    """The axes that cut `dim`."""
    return [axis for axis, cut in cuts(layout) if cut.dim == dim]


def batch_axes(data: Iterable[Sequence[Any]], leading: int = 1) -> frozenset[int]:
    """The axes that cut the rows of the data, or one of its `leading` dims. It takes layouts or placements."""
    return frozenset(axis for each in data for axis, cut in enumerate(each) if getattr(cut, "dim", leading) < leading)


def precedes(first: Cut, second: Cut) -> bool:
    return divides(first.outer * first.size, second.outer) and first != second


def compatible(first: State, second: State) -> bool:
    """Whether two axes can be in these states at once."""
    if isinstance(first, Cut) and isinstance(second, Cut):
        return first.dim != second.dim or precedes(first, second) or precedes(second, first)
    if isinstance(first, Pending) and isinstance(second, Pending):
        return first == second
    return True


def is_valid(layout: Layout) -> bool:
    return all(compatible(*pair) for pair in itertools.combinations(layout, 2))


def factors(extent: Size, dim: int, layout: Layout) -> list[Factor]:
    """`dim` as a product of cut and whole factors, outermost first."""
    on_dim = [(axis, cut) for axis, cut in cuts(layout) if cut.dim == dim]
    result, covered = [], 1
    for axis, cut in sorted(on_dim, key=lambda entry: sum(precedes(other, entry[1]) for _, other in on_dim)):
        result += [Factor(floor_div(cut.outer, covered), None), Factor(cut.size, axis)]
        covered = cut.outer * cut.size
    result.append(Factor(floor_div(extent, covered), None))
    return [factor for factor in result if factor != (1, None)]


def local_size(factor: Factor, ranks: Ranks) -> Size:
    return factor.size if factor.axis is None else chunk(factor.size, ranks[factor.axis])


def local_shape(shape: Shape, layout: Layout, ranks: Ranks) -> Shape:
    """The shape of every shard, padding included."""
    result = list(shape)
    for dim in {cut.dim for _, cut in cuts(layout)}:
        result[dim] = product(local_size(factor, ranks) for factor in factors(shape[dim], dim, layout))
    return tuple(result)


def chunk_cut(shape: Shape, dim: int, earlier: Layout, ranks: int) -> Cut | None:
    """The cut that chunks what the `earlier` axes leave of `dim`, as `Shard(dim)` does. None if no cut does."""
    parts = factors(shape[dim], dim, earlier)
    taken = [cut for _, cut in cuts(earlier) if cut.dim == dim]
    if not taken:
        return make_cut(dim, 1, shape[dim], ranks)
    outer = product(cut.size for cut in taken)
    if any(part.axis is None for part in parts[:-1]) or not divides(outer, shape[dim]):
        return None
    return make_cut(dim, outer, floor_div(shape[dim], outer), ranks)


def describe(tensor: TensorType, layout: Layout, names: tuple[str, ...], ranks: Ranks) -> str:
    """For example `f32[s0/dp, 3*256/tp] +pp`."""
    dims = [_describe_dim(extent, dim, layout, names, ranks) for dim, extent in enumerate(tensor.shape)]
    pending = [
        f" +{name}" if state == SUM else f" {state.op}:{name}"
        for name, state in zip(names, layout, strict=True)
        if isinstance(state, Pending)
    ]
    dtype = str(tensor.dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    return f"{dtype}[{', '.join(dims)}]{''.join(pending)}"


def _describe_dim(extent: Size, dim: int, layout: Layout, names: tuple[str, ...], ranks: Ranks) -> str:
    parts: list[tuple[Size, str]] = []
    for factor in reversed(factors(extent, dim, layout)):
        suffix = "" if factor.axis is None else f"/{names[factor.axis]}"
        if factor.axis is not None and factor.size == ranks[factor.axis] and parts:  # even: it chunks the rest too
            size, inner_suffix = parts.pop()
            parts.append((factor.size * size, suffix + inner_suffix))
        else:
            parts.append((factor.size, suffix))
    texts = [(str(size).replace(" ", ""), suffix) for size, suffix in reversed(parts)]
    if len(texts) <= 1 and not cutting(layout, dim):
        return str(extent).replace(" ", "")
    return "*".join((text if text.isalnum() else f"({text})") + suffix for text, suffix in texts)
