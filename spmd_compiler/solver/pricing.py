"""Turns the options along one mesh axis into a cost minimisation problem."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from spmd_compiler.cost.collectives import CostModel, cost_model
from spmd_compiler.cost.compute import op_time
from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.nodes import is_backward, is_getitem, is_view
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import awaited_by, batch_axes_of, free_of, weight_gradients
from spmd_compiler.rules.factoring import Strategy
from spmd_compiler.sharding.layout import Cut, Layout, cuts
from spmd_compiler.sharding.sizes import TensorType
from spmd_compiler.solver.elimination import Problem
from spmd_compiler.solver.ties import leaders_of
from spmd_compiler.solver.vertices import Value, Vertex

MOST_KEPT = 8  # buckets of weights
IMPOSSIBLE = 1e6  # seconds
LAST_RESORT = 1e3  # times its true cost, for moving a value that is to stay where it is
MOVED_RESULT = 1.05  # rather move the gradient of a result, which may never come, than the result
CUT_RESULT = 0.01  # latencies; of two equally cheap layouts, a user would rather get the whole tensor


class Choice(NamedTuple):
    """A strategy, and a second layout of its result that is made once for all the readers that want it."""

    strategy: Strategy
    shared: Layout | None


class Pricing:
    def __init__(self, program: Program, vertices: list[Vertex]) -> None:
        self.cost, self.vertices = cost_model(program), vertices
        self.leaders = leaders_of(vertices)
        self.batch_axes = batch_axes_of(program)
        self.all_axes = frozenset(range(len(program.mesh.ranks)))
        heavy = {vertex.node for vertex in vertices if vertex.strategy.is_heavy}
        self.urgent = awaited_by(program.graph, heavy.__contains__)
        self.early = free_of(program.graph, heavy.__contains__)
        self.immovable = self._narrow_gradients(weight_gradients(program))
        weights = (local_bytes(program, x) * Notes(x).repeats for x in program.inputs if Notes(x).is_weight)
        # Then each micro-batch gathers and reduces. It does not go by the budget, which `plan` sets after solving.
        self.is_short = program.has_micro_batches and sum(weights) > MOST_KEPT * program.options.profile.bucket_bytes
        self.memory_price = program.options.memory_price
        self.saved = _saved_values(vertices) if self.memory_price else set()
        self._edge = program.memo(_cached, _edge_costs, self.cost)
        self._time = program.memo(_cached, op_time, self.cost)

    def problem(self, strategies: dict[Vertex, list[Strategy]]) -> tuple[Problem, list[list[Choice]]]:
        """It has a variable for each leader, in their order, and these choices for it."""
        strategies = self._pooled(strategies)
        choices = self._pooled({vertex: self._choices(vertex, strategies) for vertex in self.vertices})
        problem, variables = Problem(), dict[Vertex, int]()
        for vertex, leader in self.leaders.items():
            unary = self._own_costs(vertex, choices[vertex])
            variables[vertex] = problem.add_variable(unary) if vertex is leader else variables[leader]
            if vertex is not leader:
                problem.unary[variables[leader]] += unary
        for vertex in self.vertices:
            for slot, value in enumerate(vertex.inputs):
                held = tuple((c.strategy.results[value.index], c.shared) for c in choices[value.producer])
                wanted = tuple(c.strategy.operands[slot] for c in choices[vertex])
                if is_getitem(vertex.node):  # it names a result, and so cannot differ from it
                    costs = IMPOSSIBLE * np.array([[have != want for want in wanted] for have, _ in held])
                else:
                    price = self.memory_price * (is_view(vertex.node) and vertex.outputs[0] in self.saved)
                    costs = self._edge(value.tensor, held, wanted, self._bucketed(value), price)
                    costs = costs * self.weight(value, vertex)
                problem.add_edge(variables[value.producer], variables[vertex], costs)
            if vertex.twin:
                differ = [
                    [a.strategy.results != b.strategy.results for b in choices[vertex]] for a in choices[vertex.twin]
                ]
                problem.add_edge(variables[vertex.twin], variables[vertex], IMPOSSIBLE * np.array(differ))
            if vertex.follows:
                results = [[isinstance(s, Cut) and s for s in c.strategy.operands[0]] for c in choices[vertex.follows]]
                own = [[isinstance(s, Cut) and s for s in c.strategy.results[0]] for c in choices[vertex]]
                costs = IMPOSSIBLE * np.array([[a != b for b in own] for a in results])
                problem.add_edge(variables[vertex.follows], variables[vertex], costs)
        return problem, [choices[leader] for leader in dict.fromkeys(self.leaders.values())]

    def _pooled[T](self, by_vertex: dict[Vertex, list[T]]) -> dict[Vertex, list[T]]:
        """Tied vertices share all that any of them has."""
        pools: dict[Vertex, dict[T, None]] = collections.defaultdict(dict)
        for vertex, leader in self.leaders.items():
            pools[leader] |= dict.fromkeys(by_vertex[vertex])
        lists = {leader: list(pool) for leader, pool in pools.items()}
        return {vertex: lists[leader] for vertex, leader in self.leaders.items()}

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
                            step.move.communicates and step.axis != self.cost.mesh.time
                            for step in self.cost.mesh.route(value.tensor.shape, strategy.results[0], layout)
                        )
                    ]
        return choices

    def weight(self, value: Value, reader: Vertex) -> float:
        """How much a change of layout on the way from `value` to `reader` counts."""
        count = Notes(value.producer.node).repeats
        if reader.node.op != "output":
            count = min(count, Notes(reader.node).repeats)
        node = value.producer.node
        is_per_turn = self.is_short and (Notes(node).in_time or (node in self.early and node in self.urgent))
        count *= self.cost.ranks[-1] if is_per_turn else min(self._turns(value.producer), self._turns(reader))
        return count * (MOVED_RESULT if reader.freedom else 1) * (LAST_RESORT if value in self.immovable else 1)

    def _turns(self, vertex: Vertex) -> int:
        option = Notes(vertex.node).in_time
        return self.cost.ranks[-1] if option and option.cut else 1

    def _own_costs(self, vertex: Vertex, choices: list[Choice]) -> list[float]:
        if vertex.freedom:
            layouts = [choice.strategy.operands[0] for choice in choices]
            return [sum(CUT_RESULT * self.cost.links[axis].latency for axis, _ in cuts(x)) for x in layouts]
        view, count, costs = is_view(vertex.node), Notes(vertex.node).repeats, []
        saved = [x for x in vertex.outputs if x and x in self.saved and vertex.node.op == "call_function" and not view]
        for strategy, shared in choices:
            kept = sum(self.cost.local_bytes(value.tensor, strategy.results[value.index]) for value in saved)
            costs.append(count * (self._turns(vertex) * self._time(strategy, view) + self.memory_price * kept))
            if shared and (value := vertex.outputs[0]):
                once = self.cost.reshard_time(value.tensor, strategy.results[0], shared, self._bucketed(value))
                costs[-1] += once * max(self.weight(value, reader) for reader, _ in value.readers)
        return costs

    def _bucketed(self, value: Value) -> frozenset[int]:
        """The axes along which the value's collectives can wait for a bucket, and so pay little latency.

        That holds after the last heavy op, for gradients, and before the first, for weights. Weights get it only along
        axes that cut the batch. Along the others the user split the model, and does not want it gathered.
        """
        if value.producer.node not in self.urgent:
            return self.all_axes
        return self.batch_axes if value.producer.node in self.early else frozenset()

    def _narrow_gradients(self, gradients: set[fx.Node]) -> set[Value]:
        """The 16-bit values on their way to becoming the gradient of a float32 weight, which is summed in float32."""
        on_the_way = {node for node in gradients if node.meta["val"].dtype is torch.float32}
        found: set[Value] = set()
        for vertex in reversed(self.vertices):
            factoring = vertex.strategy.factoring
            if vertex.node in on_the_way and factoring and factoring.linear_options and not vertex.strategy.is_heavy:
                terms = [x for x in vertex.inputs if x.producer.node not in self.urgent]
                on_the_way.update(x.producer.node for x in terms)
                found.update(x for x in terms if x.tensor.dtype.itemsize == 2)
        return found


def _saved_values(vertices: list[Vertex]) -> set[Value]:
    """What forward makes and backward reads, itself or through a view."""
    found: set[Value] = set()
    for vertex in reversed(vertices):
        if is_backward(vertex.node) or (is_view(vertex.node) and vertex.outputs[0] in found):
            found.update(value for value in vertex.inputs if not is_backward(value.producer.node))
    return found


def _cached(function: Callable[..., Any], cost: CostModel) -> Callable[..., Any]:
    return functools.cache(functools.partial(function, cost))


def _edge_costs(
    cost: CostModel,
    tensor: TensorType,
    held: tuple[tuple[Layout, Layout | None], ...],
    wanted: tuple[Layout, ...],
    bucketed: frozenset[int],
    memory_price: float,
) -> np.ndarray:
    """A `memory_price` says that the value stays alive until backward in the layout that is wanted."""
    sources = {source for pair in held for source in pair if source}
    times = {s: np.array([cost.reshard_time(tensor, s, target, bucketed) for target in wanted], float) for s in sources}
    costs = np.array([np.minimum(times[own], times[shared]) if shared else times[own] for own, shared in held])
    if memory_price:
        before, after = ([cost.local_bytes(tensor, x) for x in each] for each in ([own for own, _ in held], wanted))
        costs += memory_price * -np.subtract.outer(before, after).clip(max=0)
    return costs
