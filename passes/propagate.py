"""Chooses a strategy for every node: the cheapest along one mesh axis, given the others, until none improves."""

import functools

from spmd_compiler.layout import with_state
from spmd_compiler.program import DEMANDS, LAYOUT, PLACED, STRATEGY, Program, is_getitem, is_tensor
from spmd_compiler.solver.candidates import find_options
from spmd_compiler.solver.elimination import minimise
from spmd_compiler.solver.factoring import Factoring, Option, Strategy
from spmd_compiler.solver.pricing import Pricing
from spmd_compiler.solver.vertices import Vertex, build_vertices

MOST_SWEEPS = 2


def propagate(program: Program) -> None:
    vertices = build_vertices(program)
    pricing = Pricing(program, vertices)
    solve(program, pricing, sorted(range(len(program.mesh.ranks)), key=lambda axis: axis not in pricing.batch_axes))
    record(program, vertices)


def solve(program: Program, pricing: Pricing, order: list[int]) -> float:
    """Leaves the chosen strategies on the vertices, and returns their cost."""
    vertices = pricing.vertices
    pins = {v: v.strategy.options for v in vertices if not (v.strategy.factoring or v.freedom or v.follows)}
    for vertex in pins:  # a pin comes into force along an axis when that axis is first solved
        vertex.strategy = Strategy(None, tuple(map(_cleared, vertex.strategy.options)))
    axes = [axis for axis in order if program.mesh.ranks[axis] > 1]
    intern = program.memos.setdefault(Strategy, functools.cache(_valid_strategy))
    settled, cost = 0, 0.0
    for axis in axes * MOST_SWEEPS:
        if settled == len(axes):
            break
        options = find_options(vertices, program.mesh, axis, {vertex: pin[axis] for vertex, pin in pins.items()})
        strategies = {
            vertex: [
                strategy
                for option in options[vertex]
                if (strategy := intern(vertex.strategy.factoring, with_state(vertex.strategy.options, axis, option)))
            ]
            for vertex in vertices
        }
        problem, choices = pricing.problem(strategies)
        cost = problem.cost(picks := minimise(problem))
        chosen = [each[index].strategy for each, index in zip(choices, picks, strict=True)]
        changed = any(
            strategy.options != vertex.strategy.options for vertex, strategy in zip(vertices, chosen, strict=True)
        )
        settled = 1 if changed else settled + 1
        for vertex, strategy in zip(vertices, chosen, strict=True):
            vertex.strategy = strategy
    return cost


def record(program: Program, vertices: list[Vertex]) -> None:
    output, axes = program.graph.output_node(), len(program.mesh.ranks)
    for vertex in vertices:
        node = vertex.node
        if node is not output:
            node.meta[STRATEGY] = vertex.strategy
        if is_tensor(node) and node is not output:
            source, index = (node.args[0], node.args[1]) if is_getitem(node) else (node, 0)
            node.meta[LAYOUT] = source.meta[STRATEGY].results[index]
    exits = [vertex for vertex in vertices if vertex.node is output]
    output.meta[STRATEGY] = Strategy.fixed([vertex.strategy.operands[0] for vertex in exits], [], axes)

    demands = output.meta[DEMANDS]
    for vertex, index in zip(exits, [i for i, node in enumerate(output.args[0]) if is_tensor(node)], strict=True):
        if vertex.freedom:
            layout, shape = vertex.strategy.operands[0], vertex.inputs[0].tensor.shape
            demands[index] = program.mesh.placed_as(layout, shape, vertex.freedom.mesh)
    for vertex in vertices:
        if vertex.follows:
            vertex.node.meta[PLACED] = demands[vertex.node.meta[PLACED].output]


def _cleared(option: Option) -> Option:
    return Option(None, (None,) * len(option.operands), (None,) * len(option.results))


def _valid_strategy(factoring: Factoring | None, options: tuple[Option, ...]) -> Strategy | None:
    strategy = Strategy(factoring, options)
    return strategy if strategy.is_valid else None
