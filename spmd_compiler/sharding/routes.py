"""The steps that take a value from one layout to another, one mesh axis at a time."""

import enum
import functools
from typing import NamedTuple

from spmd_compiler.sharding.layout import Cut, Layout, Pending, State, compatible, cutting, is_valid, with_state
from spmd_compiler.sharding.sizes import Shape, is_static

MOST_RUNS = 8  # a cut in more runs than this is gathered, not exchanged run by run


class Move(enum.Enum):
    """In the order of preference: what shrinks the data goes first."""

    SLICE = "slice"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    RECUT = "recut"  # between two overlapping cuts of one dim
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    DISPATCH = "dispatch"  # tokens go to their experts or back, and the layout stays. No route has it.
    UNREDUCE = "unreduce"  # a whole value becomes a term of a pending reduction

    @property
    def communicates(self) -> bool:
        return self not in (Move.SLICE, Move.UNREDUCE)


class Step(NamedTuple):
    move: Move
    axis: int
    source: Layout
    target: Layout


@functools.lru_cache(maxsize=1 << 16)
def route(shape: Shape, source: Layout, target: Layout) -> tuple[Step, ...]:
    if source == target:
        return ()
    changing = [axis for axis in range(len(source)) if source[axis] != target[axis]]
    direct = [step for axis in changing if (step := _step(shape, source, axis, target[axis]))]
    # Where every axis waits for another, one of them gives up its state first. Reductions must come anyway.
    clearing = [step for axis in reversed(changing) if source[axis] and (step := _step(shape, source, axis, None))]
    step = min(direct or clearing, key=_preference)
    return (step, *route(shape, step.target, target))


def _preference(step: Step) -> tuple[int, int]:
    """The first axes have the slowest links, so they get the data when it is smallest."""
    return list(Move).index(step.move), -step.axis if step.move is Move.REDUCE_SCATTER else 0


def _step(shape: Shape, source: Layout, axis: int, wanted: State) -> Step | None:
    target = with_state(source, axis, wanted)
    move = _move(shape, source, axis, wanted) if is_valid(target) else None
    return move and Step(move, axis, source, target)


def _move(shape: Shape, source: Layout, axis: int, wanted: State) -> Move | None:
    held = source[axis]
    if held is None:
        return Move.SLICE if isinstance(wanted, Cut) else Move.UNREDUCE
    if wanted is None:
        return Move.ALL_GATHER if isinstance(held, Cut) else Move.ALL_REDUCE
    if isinstance(wanted, Pending):
        return None
    if isinstance(held, Pending):
        return Move.REDUCE_SCATTER
    if compatible(held, wanted):
        return Move.ALL_TO_ALL
    few_runs = is_static(shape[held.dim], *held, *wanted) and max(held.outer, wanted.outer) <= MOST_RUNS
    return Move.RECUT if few_runs and cutting(source, held.dim) == [axis] else None
