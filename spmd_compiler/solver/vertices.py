"""The graph as the solver sees it: what is pinned, what has a rule, and who reads whom."""

import dataclasses
import math
from typing import Any

import torch
from torch import fx

from spmd_compiler.base.errors import SpmdError, source_line
from spmd_compiler.ir.nodes import is_backward, is_getitem, is_input_write, is_random, is_tensor, operands, results
from spmd_compiler.ir.notes import Follows, Notes, Unpinned
from spmd_compiler.ir.program import Program
from spmd_compiler.rules import rule_of
from spmd_compiler.rules.factoring import Factoring, Strategy
from spmd_compiler.rules.notation import Rule
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import FIRST, Cut, Layout, whole, with_state
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import TensorType

_IDENTITY = Rule(["..."], ["..."], linear=(0,))


@dataclasses.dataclass(eq=False)
class Value:
    tensor: TensorType
    producer: Vertex
    index: int
    readers: list[tuple[Vertex, int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Vertex:
    """A node, or one result of the graph. With a factoring or a freedom it has a choice; else `strategy` is final."""

    node: fx.Node
    inputs: list[Value]
    strategy: Strategy
    freedom: Unpinned | None = None  # on a result of the graph
    follows: Vertex | None = None  # on an input: the result whose layout it shares
    twin: Vertex | None = None  # on a seam: the one at the other end of the layer, whose layout it shares
    outputs: list[Value | None] = dataclasses.field(default_factory=list)


def build_vertices(program: Program) -> list[Vertex]:
    """In the graph's order, and last one for each result of the graph that is a tensor."""
    factorings = Factorings(program)
    axes, everywhere = len(program.mesh.ranks), whole(program.mesh.ranks)
    by_node: dict[fx.Node, Vertex] = {}
    vertices: list[Vertex] = []

    def add(vertex: Vertex) -> Vertex:
        for slot, value in enumerate(vertex.inputs):
            value.readers.append((vertex, slot))
        vertices.append(vertex)
        return vertex

    def value_of(node: fx.Node, index: int = 0) -> Value:
        value = by_node[node].outputs[index]
        assert value
        return value

    for node in program.graph.nodes:
        if node.op == "output":
            continue
        made = [program.symbols.type_of(x) if isinstance(x, torch.Tensor) else None for x in results(node)]
        selects = is_getitem(node) and is_tensor(node)
        inputs = [value_of(*node.args)] if selects else [value_of(operand) for operand in operands(node)]
        strategy = _pinned(program, node, len(inputs), made)
        if strategy is None and (factoring := factorings.of(node, [value.tensor for value in inputs], made)):
            strategy = Strategy(factoring, (factoring.whole,) * axes)
        strategy = strategy or Strategy.fixed([everywhere] * len(inputs), [everywhere] * len(made), axes)
        if option := Notes(node).in_time:
            strategy = Strategy(strategy.factoring, (*strategy.options[:-1], option))
        vertex = by_node[node] = add(Vertex(node, inputs, strategy))
        vertex.outputs = [tensor and Value(tensor, vertex, index) for index, tensor in enumerate(made)]

    output, exits = program.graph.output_node(), {}
    for index, (node, demand) in enumerate(zip(program.outputs, program.demands, strict=True)):
        if is_tensor(node):
            value = value_of(node)
            layout = program.mesh.layout_of(demand, value.tensor.shape) if isinstance(demand, Placed) else everywhere
            freedom = demand if isinstance(demand, Unpinned) else None
            exits[index] = add(Vertex(output, [value], Strategy.fixed([layout], [], axes), freedom))
    for node in program.inputs:
        if isinstance(follows := Notes(node).placed, Follows):
            by_node[node].follows = exits[follows.output]
    entries: dict[tuple[str, bool], Vertex] = {}
    for node in program.graph.find_nodes(op="call_function", target=ops.seam):
        _, layer, enters = node.args
        if enters:
            entries[layer, is_backward(node)] = by_node[node]
        else:
            by_node[node].twin = entries.get((layer, is_backward(node)))
    return vertices


def _pinned(program: Program, node: fx.Node, count: int, made: list[TensorType | None]) -> Strategy | None:
    mesh = program.mesh
    axes, everywhere = len(mesh.ranks), whole(mesh.ranks)

    def layout(placed: Any, of: fx.Node) -> Layout:
        return mesh.layout_of(placed, program.type_of(of).shape) if isinstance(placed, Placed) else everywhere

    if node.op == "placeholder":
        return Strategy.fixed([], [layout(Notes(node).placed, node)], axes)
    if is_input_write(node):
        target = layout(Notes(node.args[0]).placed, node.args[0])
        same_shape = program.type_of(node.args[0]).shape == program.type_of(node.args[1]).shape
        assert same_shape or target == everywhere
        return Strategy.fixed([target, target], [target], axes)
    if node.target is ops.constrain:
        pin = layout(ops.placed_at(node.args[1]), node)
        return Strategy.fixed([pin], [pin], axes)
    if node.target is ops.to_local:
        return Strategy.fixed([layout(ops.placed_at(node.args[1]), node.args[0])], [everywhere], axes)
    if node.target is ops.from_local:
        shards = mesh.layout_of_shards(ops.placed_at(node.args[2]), program.type_of(node).shape)
        return Strategy.fixed([everywhere], [shards], axes)
    if node.target is ops.routes or node.target is ops.send_rows:
        by_block = everywhere
        for axis in node.args[-2]:
            outer = math.prod(mesh.ranks[other] for other in node.args[-2] if other < axis)
            by_block = with_state(by_block, axis, Cut(0, outer, mesh.ranks[axis]))
        return Strategy.fixed(
            [everywhere if node.target is ops.routes else by_block] * count, [by_block] * len(made), axes
        )
    if Notes(node).distributed and is_random(node):  # ranks may be seeded differently
        first = tuple(FIRST if ranks > 1 and axis != mesh.time else None for axis, ranks in enumerate(mesh.ranks))
        return Strategy.fixed([everywhere] * count, [first] * len(made), axes)
    return None


class Factorings:
    """Calls that look alike share one factoring, so repeated layers share its caches."""

    def __init__(self, program: Program) -> None:
        self.symbols = program.symbols
        self.known = program.memo(dict[Any, Factoring | None])

    def of(self, node: fx.Node, inputs: list[TensorType], made: list[TensorType | None]) -> Factoring | None:
        if node.op != "call_function" or not Notes(node).distributed or not any(made):
            return None
        if is_getitem(node) and is_tensor(node):
            key: Any = self._alike(made[0])
        elif any(isinstance(x, list | tuple) and any(y is not None for y in x) for x in results(node)):
            return None  # only flat results have layouts
        elif isinstance(node.target, torch._ops.OperatorBase):
            key = (node.target, self._plain(node.args), tuple((k, self._plain(v)) for k, v in node.kwargs.items()))
            key = (*key, tuple(map(self._alike, made)))
        else:
            return None
        if key not in self.known:
            try:
                rule = _IDENTITY if is_getitem(node) else rule_of(key[0], key[1], dict(key[2]))
                self.known[key] = Factoring(rule, inputs, made) if rule else None
            except SpmdError as error:
                raise SpmdError(f"{node.target} at {source_line(node)}: {error}") from None
        return self.known[key]

    def _alike(self, tensor: TensorType | None) -> TensorType | None:
        return tensor and tensor._replace(shape=self.symbols.as_in_first_layer(tensor.shape))

    def _plain(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._plain, argument))
        value = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
        if isinstance(value, dict):
            return tuple(value.items())
        if isinstance(value, torch.Tensor):
            return self._alike(self.symbols.type_of(value))
        return value.node.expr if isinstance(value, torch.SymFloat | torch.SymBool) else self.symbols.size(value)
