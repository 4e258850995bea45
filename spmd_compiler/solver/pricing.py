"""Turns the options along one mesh axis into a cost minimisation problem."""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from spmd_compiler.cost import CostModel
from spmd_compiler.layout import Cut, Layout, cuts, whole
from spmd_compiler.program import PARAMETER, Program, is_getitem, is_input_write
from spmd_compiler.routes import route
from spmd_compiler.sizes import TensorType
from spmd_compiler.solver.elimination import Problem
from spmd_compiler.solver.factoring import Factoring, Strategy
from spmd_compiler.solver.vertices import Value, Vertex

IMPOSSIBLE = 1e6  # seconds
FUSED_TRAFFIC = 0.5  # the share of an op's operands and results that still touches memory after fusion
MOVED_RESULT = 1.05  # rather move the gradient of a result, which may never come, than the result
CUT_RESULT = 0.01  # latencies; of two equally cheap layouts, a user would rather get the whole tensor


class Choice(NamedTuple):
    """A strategy, and a second layout of its result that is made once for all the readers that want it."""

    strategy: Strategy
    shared: Layout | None


class Pricing:
    def __init__(self, program: Program, vertices: list[Vertex]) -> None:
        self.cost, self.vertices = program.cost, vertices
        self.batch_axes = _batch_axes(vertices)
        self.bucketed = _bucketed_axes(vertices, self.batch_axes)
        self._edge = functools.cache(self._edge_costs)
        self._time = functools.cache(functools.partial(compute_time, self.cost))

    def problem(self, strategies: dict[Vertex, list[Strategy]]) -> tuple[Problem, list[list[Choice]]]:
        problem, choices = Problem(), {vertex: self._choices(vertex, strategies) for vertex in self.vertices}
        variables = {v: problem.add_variable([self._own_cost(v, c) for c in choices[v]]) for v in self.vertices}
        for vertex in self.vertices:
            for slot, value in enumerate(vertex.inputs):
                held = tuple((c.strategy.results[value.index], c.shared) for c in choices[value.producer])
                wanted = tuple(c.strategy.operands[slot] for c in choices[vertex])
                if is_getitem(vertex.node):  # it names a result, and so cannot differ from it
                    costs = IMPOSSIBLE * np.array([[have != want for want in wanted] for have, _ in held])
                else:
                    costs = self._edge(value.tensor, held, wanted, self.bucketed[value])
                problem.add_edge(
                    variables[value.producer], variables[vertex], costs * MOVED_RESULT if vertex.freedom else costs
                )
            if vertex.follows:
                results = [[isinstance(s, Cut) and s for s in c.strategy.operands[0]] for c in choices[vertex.follows]]
                own = [[isinstance(s, Cut) and s for s in c.strategy.results[0]] for c in choices[vertex]]
                costs = IMPOSSIBLE * np.array([[a != b for b in own] for a in results])
                problem.add_edge(variables[vertex.follows], variables[vertex], costs)
        return problem, list(choices.values())

    def _choices(self, vertex: Vertex, strategies: dict[Vertex, list[Strategy]]) -> list[Choice]:
        choices = [Choice(strategy, None) for strategy in strategies[vertex]]
        value = vertex.outputs[0] if len(vertex.outputs) == 1 else None
        if value and len(value.readers) > 1:
            wanted = collections.Counter(
                layout
                for reader, slot in value.readers
                for layout in dict.fromkeys(strategy.operands[slot] for strategy in strategies[reader])
            )
            for layout, count in wanted.items():
                if count > 1 and not any(state and not isinstance(state, Cut) for state in layout):
                    choices += [
                        Choice(strategy, layout)
                        for strategy in strategies[vertex]
                        if any(
                            step.move.communicates for step in route(value.tensor.shape, strategy.results[0], layout)
                        )
                    ]
        return choices

    def _own_cost(self, vertex: Vertex, choice: Choice) -> float:
        strategy = choice.strategy
        if vertex.freedom:
            return sum(CUT_RESULT * self.cost.links[axis].latency for axis, _ in cuts(strategy.operands[0]))
        is_view = is_getitem(vertex.node) or getattr(vertex.node.target, "is_view", False)
        time = self._time(strategy, is_view) if strategy.factoring else 0.0
        if choice.shared and (value := vertex.outputs[0]):
            time += self.cost.reshard_time(value.tensor, strategy.results[0], choice.shared, self.bucketed[value])
        return time

    def _edge_costs(
        self,
        tensor: TensorType,
        held: tuple[tuple[Layout, Layout | None], ...],
        wanted: tuple[Layout, ...],
        bucketed: frozenset[int],
    ) -> np.ndarray:
        def time(sources: tuple[Layout, Layout | None], target: Layout) -> float:
            return min(self.cost.reshard_time(tensor, source, target, bucketed) for source in sources if source)

        return np.array([[time(sources, target) for target in wanted] for sources in held])


def compute_time(cost: CostModel, strategy: Strategy, is_view: bool) -> float:
    factoring = strategy.factoring
    assert factoring
    layouts = strategy.operands + strategy.results
    time = sum(cost.message_time(axis, sent) for axis, sent in exchanged_bytes(cost, strategy).items())
    if not is_view:
        touched = sum(cost.local_bytes(x, layout) for x, layout in zip(factoring.tensors, layouts, strict=True) if x)
        time += cost.memory_time(FUSED_TRAFFIC * touched)
    if factoring.rule.contraction and (first := factoring.tensors[0]):
        time += cost.arithmetic_time(_flops(cost, factoring, strategy), first.dtype.itemsize)
    return time


def exchanged_bytes(cost: CostModel, strategy: Strategy) -> dict[int, int]:
    """What an op that communicates by itself receives, by mesh axis."""
    sent, layouts = {}, strategy.operands + strategy.results
    for axis in strategy.exchanging_axes:
        factoring, cut = strategy.factoring, strategy.options[axis].cut
        assert factoring and cut
        index = next(i for i, spans in enumerate(factoring.spans) if cut.label in spans)
        tensor, dim = factoring.tensors[index], factoring.spans[index][cut.label].dim
        assert tensor
        if rows := cost.estimate(factoring.rule.exchanged[cut.label](cost.ranks[axis])):
            sent[axis] = rows * cost.row_bytes(tensor, layouts[index], dim)
    return sent


def _flops(cost: CostModel, factoring: Factoring, strategy: Strategy) -> float:
    """Unlabelled dims, such as a kernel's or a head's width, count through the operand that has the most."""
    sizes = {label: cost.estimate(span.size) for spans in factoring.spans for label, span in spans.items()}
    unlabelled = max(
        cost.local_bytes(x, whole(cost.ranks))
        / x.dtype.itemsize
        / max(math.prod(cost.estimate(span.size) for span in spans.values()), 1)
        for x, spans in zip(factoring.tensors, factoring.spans, strict=True)
        if x
    )
    share = 1.0
    for ranks, option in zip(cost.ranks, strategy.options, strict=True):
        if option.cut:
            size = max(cost.estimate(option.cut.size or sizes[option.cut.label]), 1)
            share *= math.ceil(size / ranks) / size
    return 2 * math.prod(sizes.values()) * unlabelled * share


def _batch_axes(vertices: list[Vertex]) -> frozenset[int]:
    written = {vertex.node.args[0] for vertex in vertices if is_input_write(vertex.node)}
    return frozenset(
        axis
        for vertex in vertices
        if vertex.node.op == "placeholder" and not vertex.node.meta.get(PARAMETER) and vertex.node not in written
        for axis, cut in cuts(vertex.strategy.results[0])
        if cut.dim == 0
    )


def _bucketed_axes(vertices: list[Vertex], batch_axes: frozenset[int]) -> dict[Value, frozenset[int]]:
    """The axes along which a value's collectives can wait for a bucket, and so pay little latency.

    That holds after the last heavy op, for gradients, and before the first, for weights. Weights get it only along axes
    that cut the batch. Along the others the user split the model, and does not want it gathered to save latency.
    """
    after_heavy: set[Vertex] = set()
    for vertex in vertices:
        if vertex.strategy.is_heavy or any(value.producer in after_heavy for value in vertex.inputs):
            after_heavy.add(vertex)
    before_heavy: set[Value] = set()
    for vertex in reversed(vertices):
        if vertex.strategy.is_heavy or any(value in before_heavy for value in vertex.outputs):
            before_heavy.update(vertex.inputs)
    all_axes = frozenset(range(len(vertices[0].strategy.options)))
    return {
        value: all_axes if value not in before_heavy else frozenset() if vertex in after_heavy else batch_axes
        for vertex in vertices
        for value in vertex.outputs
        if value
    }
