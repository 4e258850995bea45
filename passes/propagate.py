"""Chooses a strategy for every node: the cheapest along one mesh axis, given the others, until none improves."""

import functools
import itertools
import math
from collections.abc import Iterable

from spmd_compiler.ir.nodes import is_getitem, is_tensor
from spmd_compiler.ir.notes import Follows, Notes, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.rules.factoring import Option, Strategy
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.solver.candidates import find_options
from spmd_compiler.solver.elimination import LARGEST_TABLE, minimise
from spmd_compiler.solver.pricing import Pricing
from spmd_compiler.solver.vertices import Vertex, build_vertices

MOST_SWEEPS = 2
LARGEST_TIED_TABLE = 1 << 20  # ties roll a chain of layers up into one that is short, but wide
LARGEST_JOINT = 50_000  # pairs of strategies; a smaller problem is solved once more, for all axes at once
LARGEST_JOINT_TABLE = 1 << 21  # its variables have many choices, but are few

Seen = dict[Vertex, list[dict[Option, None]]]  # the options that have been offered, by axis


def propagate(program: Program) -> None:
    vertices = build_vertices(program)
    pricing = Pricing(program, vertices)
    solve(program, pricing, sorted(range(len(program.mesh.ranks)), key=lambda axis: axis not in pricing.batch_axes))
    record(program, vertices)


def solve(program: Program, pricing: Pricing, order: list[int]) -> float:
    """Leaves the chosen strategies on the vertices, and returns their cost."""
    vertices = pricing.vertices
    pins = {v: v.strategy.options for v in vertices if not (v.strategy.factoring or v.freedom or v.follows)}
    axes = [axis for axis in order if axis in program.mesh.solved_axes]
    for vertex, pin in pins.items():  # a pin comes into force along an axis when that axis is first solved
        vertex.strategy = Strategy(None, tuple(_cleared(x) if axis in axes else x for axis, x in enumerate(pin)))
    seen: Seen = {vertex: [{} for _ in program.mesh.ranks] for vertex in vertices}
    has_ties = any(vertex is not leader for vertex, leader in pricing.leaders.items())
    settled, cost = 0, 0.0
    for axis in axes * MOST_SWEEPS:
        if settled == len(axes):
            break
        options = find_options(vertices, program.mesh, axis, {vertex: pin[axis] for vertex, pin in pins.items()})
        before = [vertex.strategy.options for vertex in vertices]
        for vertex in vertices:
            seen[vertex][axis] |= dict.fromkeys(options[vertex])
        along_axis = {v: [with_state(v.strategy.options, axis, option) for option in options[v]] for v in vertices}
        valid = {vertex: _valid(program, vertex, each) for vertex, each in along_axis.items()}
        cost = _choose(pricing, valid, math.inf, LARGEST_TIED_TABLE if has_ties else LARGEST_TABLE)
        settled = settled + 1 if before == [vertex.strategy.options for vertex in vertices] else 1
    if len(axes) > 1 and _joint_size(seen) <= LARGEST_JOINT:
        return _choose(pricing, joint_strategies(program, seen), cost, LARGEST_JOINT_TABLE)
    return cost


def joint_strategies(program: Program, seen: Seen) -> dict[Vertex, list[Strategy]]:
    """Every combination of the options that were seen along each axis."""

    def of(vertex: Vertex) -> list[Strategy]:
        by_axis = [each or [option] for each, option in zip(seen[vertex], vertex.strategy.options, strict=True)]
        strategies = _valid(program, vertex, itertools.product(*by_axis))
        if freedom := vertex.freedom:
            shape = vertex.inputs[0].tensor.shape
            return [each for each in strategies if program.mesh.placed_as(each.operands[0], shape, freedom.mesh)]
        return strategies

    return {vertex: of(vertex) for vertex in seen}


def _joint_size(seen: Seen) -> int:
    counts = {vertex: math.prod(len(each) or 1 for each in by_axis) for vertex, by_axis in seen.items()}
    return sum(counts[vertex] * counts[value.producer] for vertex in seen for value in vertex.inputs)


def _valid(program: Program, vertex: Vertex, candidates: Iterable[tuple[Option, ...]]) -> list[Strategy]:
    intern = program.memo(functools.cache, Strategy)
    return [strategy for options in candidates if (strategy := intern(vertex.strategy.factoring, options)).is_valid]


def _choose(pricing: Pricing, strategies: dict[Vertex, list[Strategy]], to_beat: float, largest_table: int) -> float:
    problem, choices = pricing.problem(strategies)
    if (cost := problem.cost(picks := minimise(problem, largest_table))) >= to_beat * (1 - 1e-6):
        return to_beat
    leaders = dict.fromkeys(pricing.leaders.values())
    chosen = {leader: each[index] for leader, each, index in zip(leaders, choices, picks, strict=True)}
    for vertex, leader in pricing.leaders.items():
        vertex.strategy = chosen[leader].strategy
    return cost


def record(program: Program, vertices: list[Vertex]) -> None:
    output, axes = program.graph.output_node(), len(program.mesh.ranks)
    for vertex in vertices:
        node = vertex.node
        if node is not output:
            Notes(node).strategy = vertex.strategy
        if is_tensor(node) and node is not output:
            source, index = (node.args[0], node.args[1]) if is_getitem(node) else (node, 0)
            Notes(node).layout = strategy_of(source).results[index]
    exits = [vertex for vertex in vertices if vertex.node is output]
    Notes(output).strategy = Strategy.fixed([vertex.strategy.operands[0] for vertex in exits], [], axes)

    demands = list(program.demands)
    for vertex, index in zip(exits, [i for i, node in enumerate(program.outputs) if is_tensor(node)], strict=True):
        if vertex.freedom:
            layout, shape = vertex.strategy.operands[0], vertex.inputs[0].tensor.shape
            demands[index] = program.mesh.placed_as(layout, shape, vertex.freedom.mesh)
    placed = [demand if isinstance(demand, Placed) else None for demand in demands]
    program.demands = tuple(placed)
    for notes in map(Notes, program.inputs):
        if isinstance(notes.placed, Follows):
            notes.placed = placed[notes.placed.output]


def _cleared(option: Option) -> Option:
    return Option(None, (None,) * len(option.operands), (None,) * len(option.results))
