"""Ties the vertices that play the same part in repeated layers to one choice.

Solved one by one, layers would settle near ties in different ways, and each would then be compiled by itself.
"""

from collections.abc import Hashable, Iterator

from spmd_compiler.ir.likeness import best_run
from spmd_compiler.ir.nodes import is_getitem
from spmd_compiler.solver.vertices import Vertex

SHORTEST_PERIOD = 8  # vertices
FEWEST_LAYERS = 3
SMALLEST_SAVING = 100  # vertices


def leaders_of(vertices: list[Vertex]) -> dict[Vertex, Vertex]:
    """For each vertex, the first that must choose as it does."""
    ops = [vertex for vertex in vertices if vertex.node.op == "call_function"]
    numbers: dict[Hashable, int] = {}
    items = [numbers.setdefault(_kind(vertex), len(numbers)) for vertex in ops]
    earlier = dict(_repeats(ops, items, 0, len(ops)))
    leaders: dict[Vertex, Vertex] = {}
    for vertex in vertices:
        is_tied = vertex in earlier and vertex.strategy.factoring
        leaders[vertex] = leaders[earlier[vertex]] if is_tied else vertex
    return leaders


def _kind(vertex: Vertex) -> Hashable:
    """Calls that look alike share a factoring. Their weights must be placed alike too."""
    sources = [x.producer for x in vertex.inputs]
    if is_getitem(vertex.node) and sources:  # it has no choice but its source's
        return vertex.strategy.factoring, vertex.node.args[1], _kind(sources[0])
    pinned = [source.strategy.options for source in sources if source.node.op == "placeholder"]
    return vertex.strategy.factoring or vertex.node.target, vertex.strategy.options, *pinned


def _repeats(ops: list[Vertex], items: list[int], start: int, stop: int) -> Iterator[tuple[Vertex, Vertex]]:
    """Only runs with heavy ops count. The updates of two weights look alike even where their layouts are not."""
    run = best_run(items[start:stop], SHORTEST_PERIOD)
    if not run or run.saving < SMALLEST_SAVING:
        return
    first, second, end = start + run.start, start + run.start + run.period, start + run.stop
    if run.count >= FEWEST_LAYERS and any(vertex.strategy.is_heavy for vertex in ops[first:second]):
        yield from zip(ops[second:end], ops[first:end], strict=False)
    yield from _repeats(ops, items, start, second)
    yield from _repeats(ops, items, end if run.count >= FEWEST_LAYERS else second, stop)
