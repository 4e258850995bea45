"""Shards as runs of global positions along one dim, for ops that take elements from their neighbours."""

from typing import NamedTuple

from spmd_compiler.sharding.layout import Cut
from spmd_compiler.sharding.shards import bounds
from spmd_compiler.sharding.sizes import chunk


class Run(NamedTuple):
    start: int | None  # None: padding
    length: int


class Piece(NamedTuple):
    """`length` elements that go from one place in a held shard to another in a wanted one."""

    source: int
    target: int
    length: int


Runs = tuple[Run, ...]


def runs_of(extent: int, cut: Cut | None, ranks: int, rank: int) -> Runs:
    """What `rank` holds of a dim, in local order."""
    if cut is None:
        return (Run(0, extent),)
    rest, full = extent // (cut.outer * cut.size), chunk(cut.size, ranks)
    start, stop = bounds(cut.size, ranks, rank)
    held, runs = stop - start, []
    for outer in range(cut.outer):
        runs += [Run((outer * cut.size + start) * rest, held * rest), Run(None, (full - held) * rest)]
    return tuple(run for run in runs if run.length)


def overlap(held: Runs, wanted: Runs) -> list[Piece]:
    pieces, target = [], 0
    for want in wanted:
        source = 0
        for have in held:
            if want.start is not None and have.start is not None:
                start = max(want.start, have.start)
                length = min(want.start + want.length, have.start + have.length) - start
                if length > 0:
                    pieces.append(Piece(source + start - have.start, target + start - want.start, length))
            source += have.length
        target += want.length
    return pieces


def missing(extent: int, held: Runs, wanted: Runs) -> int:
    """How many of the `wanted` positions must come from other ranks."""
    count = [sum(piece.length for piece in overlap(runs, wanted)) for runs in ((Run(0, extent),), held)]
    return count[0] - count[1]


def sample_ranks(ranks: int) -> set[int]:
    """The ranks at which traffic is estimated, so that planning does not slow down with the mesh."""
    return {0, ranks // 2, ranks - 1}
