"""Finds the few options along one mesh axis that are worth pricing, by spreading the cuts that are there."""

import collections

from spmd_compiler.ir.notes import Notes
from spmd_compiler.rules.factoring import Option
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import SUM, Cut, Layout, Pending, State, chunk_cut, is_valid, whole, with_state
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.sizes import TensorType, is_data_dependent
from spmd_compiler.solver.vertices import Value, Vertex

MOST_OPTIONS = 8


def find_options(
    vertices: list[Vertex], mesh: Mesh, axis: int, pins: dict[Vertex, Option]
) -> dict[Vertex, list[Option]]:
    """`pins` has the only option of each vertex that has no choice."""
    ranks = mesh.ranks[axis]
    options: dict[Vertex, dict[Option, None]] = collections.defaultdict(dict)
    seen: set[tuple[Value, State]] = set()
    queue: collections.deque[tuple[Value, State]] = collections.deque()

    twins = {a: b for vertex in vertices if vertex.twin for a, b in [(vertex, vertex.twin), (vertex.twin, vertex)]}

    def reach(value: Value | None, state: State) -> None:
        if value and state and (value, state) not in seen:
            seen.add((value, state))
            queue.append((value, state))

    def offer(vertex: Vertex, option: Option) -> None:
        if option not in options[vertex] and len(options[vertex]) < MOST_OPTIONS:
            options[vertex][option] = None
            if vertex in twins:
                offer(twins[vertex], option)
            for value, state in zip(vertex.inputs, option.operands, strict=True):
                reach(value, state if isinstance(state, Cut) else None)  # a sum is never made pending for its own sake
            for made, state in zip(vertex.outputs, option.results, strict=True):
                reach(made, state)

    def spread_cut(value: Value, cut: Cut) -> None:
        slot = len(value.producer.inputs) + value.index
        for vertex, tensor in [(value.producer, slot), *value.readers]:
            if factoring := vertex.strategy.factoring:
                option = factoring.option_through(tensor, cut, ranks)
                blocked = option is None and vertex is not value.producer  # another dim beats a gather
                for each in factoring.chunking_options(ranks) if blocked else [option] if option else []:
                    offer(vertex, each)
                    if each.cut and each.cut.label in factoring.rule.causal:
                        others = [x for other, x in enumerate(vertex.strategy.options) if other != axis]
                        if balanced := factoring.interleaved(each.cut.label, others, ranks):
                            offer(vertex, balanced)

    def spread_pending(value: Value, state: Pending) -> None:
        for vertex, slot in value.readers:
            for option in vertex.strategy.factoring.linear_options if vertex.strategy.factoring else []:
                if option.operands[slot] == state == SUM:
                    offer(vertex, option)
        held = with_state(value.producer.strategy.results[value.index], axis, None)
        reach(value, _first_even_cut(value.tensor, held, axis, ranks))

    for vertex in vertices:
        if vertex in pins:
            offer(vertex, pins[vertex])
        elif vertex.strategy.factoring:
            offer(vertex, vertex.strategy.factoring.whole)
            offer(vertex, vertex.strategy.options[axis])
    for vertex in vertices:
        if vertex.follows and not Notes(vertex.node).is_incoming_gradient:  # its cuts have no other source
            for state in _exit_states(vertex.follows, mesh, axis, set()):
                reach(vertex.outputs[0], state)
        elif vertex.node.target is ops.stack and (stack := vertex.outputs[0]):  # nor has a cut among owners
            held = [x.strategy.operands[slot] for x, slot in stack.readers]
            for earlier in dict.fromkeys(with_state(each, axis, None) for each in held):
                reach(stack, chunk_cut(stack.tensor.shape, 0, earlier, ranks))
    while queue:
        value, state = queue.popleft()
        if isinstance(state, Cut):
            spread_cut(value, state)
        elif state:
            spread_pending(value, state)

    cut_dims = {(value, state.dim) for value, state in seen if isinstance(state, Cut)}
    for vertex in vertices:
        if vertex.freedom:
            options[vertex] = dict.fromkeys(Option(None, (s,), ()) for s in _exit_states(vertex, mesh, axis, cut_dims))
    for vertex in vertices:
        if vertex.follows:
            states = [option.operands[0] for option in options[vertex.follows]]
            options[vertex] = dict.fromkeys(Option(None, (), (s if isinstance(s, Cut) else None,)) for s in states)
    return {vertex: list(options[vertex]) for vertex in vertices}


def _first_even_cut(tensor: TensorType, held: Layout, axis: int, ranks: int) -> Cut | None:
    """Where a reduce-scatter could leave the value."""
    for dim in range(tensor.ndim):
        cut = None if 0 in tensor.shape else chunk_cut(tensor.shape, dim, held, ranks)
        if cut and cut.size == ranks and is_valid(with_state(held, axis, cut)):
            return cut
    return None


def _exit_states(vertex: Vertex, mesh: Mesh, axis: int, reached: set[tuple[Value, int]]) -> list[State]:
    """The states in which a DTensor can hold a result. It gets an uneven cut only on a dim that may be cut anyway."""
    assert vertex.freedom
    value, layout, ranks = vertex.inputs[0], vertex.strategy.operands[0], mesh.ranks[axis]
    shape, states = value.tensor.shape, list[State]([None])
    own_axes = [axes[0] for axes in mesh.axes_of(vertex.freedom.mesh)]
    for dim, extent in enumerate(shape if axis in own_axes else ()):
        allowed = (own_axes.index(axis), dim) not in vertex.freedom.forbidden
        if allowed and extent != 1 and not is_data_dependent(extent):
            cut = chunk_cut(shape, dim, (*layout[:axis], *whole(mesh.ranks[axis:])), ranks)
            if cut and (cut.size == ranks or (value, dim) in reached):
                states.append(cut)
    possible = [
        state for state in states if mesh.placed_as(with_state(layout, axis, state), shape, vertex.freedom.mesh)
    ]
    return list(dict.fromkeys([*possible, layout[axis]]))
