"""Turns the options along one mesh axis into a cost minimisation problem."""

import collections
import functools
from typing import NamedTuple

import numpy as np
import torch

from spmd_compiler.cost.collectives import CostModel
from spmd_compiler.cost.compute import compute_time, exchanged_bytes
from spmd_compiler.ir.program import Program, is_getitem, is_view, repeats
from spmd_compiler.rules.factoring import Strategy
from spmd_compiler.sharding.layout import Cut, Layout, cuts
from spmd_compiler.sharding.routes import route
from spmd_compiler.sharding.sizes import TensorType
from spmd_compiler.solver import roles
from spmd_compiler.solver.elimination import Problem
from spmd_compiler.solver.vertices import Value, Vertex

IMPOSSIBLE = 1e6  # seconds
MOVED_RESULT = 1.05  # rather move the gradient of a result, which may never come, than the result
CUT_RESULT = 0.01  # latencies; of two equally cheap layouts, a user would rather get the whole tensor


class Choice(NamedTuple):
    """A strategy, and a second layout of its result that is made once for all the readers that want it."""

    strategy: Strategy
    shared: Layout | None


class Pricing:
    def __init__(self, program: Program, vertices: list[Vertex]) -> None:
        self.cost, self.vertices = program.cost, vertices
        self.batch_axes = roles.batch_axes(program)
        urgent = roles.before_heavy(vertices)
        self.bucketed = roles.bucketed_axes(vertices, urgent, self.batch_axes)
        self.widened = roles.widened_gradients(vertices, urgent)
        self.memory_price = program.options.memory_price
        self.saved = roles.saved_values(vertices) if self.memory_price else set()
        self._edge = program.memos.setdefault(_edge_costs, functools.cache(functools.partial(_edge_costs, self.cost)))
        self._time = program.memos.setdefault(_op_time, functools.cache(functools.partial(_op_time, self.cost)))

    def problem(self, strategies: dict[Vertex, list[Strategy]]) -> tuple[Problem, list[list[Choice]]]:
        problem, choices = Problem(), {vertex: self._choices(vertex, strategies) for vertex in self.vertices}
        variables = {v: problem.add_variable(self._own_costs(v, choices[v])) for v in self.vertices}
        for vertex in self.vertices:
            for slot, value in enumerate(vertex.inputs):
                held = tuple((c.strategy.results[value.index], c.shared) for c in choices[value.producer])
                wanted = tuple(c.strategy.operands[slot] for c in choices[vertex])
                if is_getitem(vertex.node):  # it names a result, and so cannot differ from it
                    costs = IMPOSSIBLE * np.array([[have != want for want in wanted] for have, _ in held])
                else:
                    price = self.memory_price * (is_view(vertex.node) and vertex.outputs[0] in self.saved)
                    costs = self._edge(self._sent_as(value), held, wanted, self.bucketed[value], price)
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

    def weight(self, value: Value, reader: Vertex) -> float:
        """How much a change of layout on the way from `value` to `reader` counts."""
        if reader.node.op == "output":
            return repeats(value.producer.node) * (MOVED_RESULT if reader.freedom else 1)
        return min(repeats(value.producer.node), repeats(reader.node))

    def _own_costs(self, vertex: Vertex, choices: list[Choice]) -> list[float]:
        if vertex.freedom:
            layouts = [choice.strategy.operands[0] for choice in choices]
            return [sum(CUT_RESULT * self.cost.links[axis].latency for axis, _ in cuts(x)) for x in layouts]
        view, count, costs = is_view(vertex.node), repeats(vertex.node), []
        saved = [x for x in vertex.outputs if x and x in self.saved and vertex.node.op == "call_function" and not view]
        for strategy, shared in choices:
            kept = sum(self.cost.local_bytes(value.tensor, strategy.results[value.index]) for value in saved)
            costs.append(count * (self._time(strategy, view) + self.memory_price * kept))
            if shared and (value := vertex.outputs[0]):
                once = self.cost.reshard_time(self._sent_as(value), strategy.results[0], shared, self.bucketed[value])
                costs[-1] += once * max(self.weight(value, reader) for reader, _ in value.readers)
        return costs

    def _sent_as(self, value: Value) -> TensorType:
        """Gradients are to be summed in float32, so sending one before it is widened is made to look dearer."""
        return value.tensor._replace(dtype=torch.complex128) if value in self.widened else value.tensor


def _op_time(cost: CostModel, strategy: Strategy, is_view: bool) -> float:
    exchanges = sum(cost.message_time(*each) for each in exchanged_bytes(cost, strategy).items())
    return exchanges + compute_time(cost, strategy, is_view)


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
