"""Makes each change of layout a node: one step of a route, shared by all who need it."""

import collections
import itertools

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import is_getitem, is_input_write, operands, replace_operands
from spmd_compiler.ir.notes import Notes, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Layout, Pending
from spmd_compiler.sharding.routes import Move, Step

_INHERITED = ("stack_trace", "nn_module_stack", "recompute", "ac_graph_id", "partitioner_tag", "autograd_backward")


def reshard(program: Program) -> None:
    readers = [node for node in program.graph.nodes if node.op != "placeholder" and not is_getitem(node)]
    wanted: dict[fx.Node, dict[Layout, None]] = collections.defaultdict(dict)
    for reader in readers:
        for operand, layout in zip(operands(reader), strategy_of(reader).operands, strict=True):
            if layout != program.layout_of(operand):
                wanted[operand][layout] = None
    trees = {value: _route_tree(program, value, list(layouts)) for value, layouts in wanted.items()}
    made: dict[tuple[fx.Node, Layout], fx.Node] = {}
    numbers = itertools.count()

    def in_layout(value: fx.Node, layout: Layout, reader: fx.Node) -> fx.Node:
        if layout == program.layout_of(value):
            return value
        if (value, layout) not in made:
            step = trees[value][layout]
            source = in_layout(value, step.source, reader)
            # A sum is reduced where it is made. Its reader may come after all of backward, and its terms are large.
            # Likewise an updated weight is gathered at once, though it is written last.
            is_early = isinstance(step.source[step.axis], Pending) or is_input_write(reader)
            with program.graph.inserting_before(_after(source) if is_early else reader):
                node = made[value, layout] = program.graph.create_node(
                    "call_function", ops.reshard, (source, next(numbers)), name=step.move.value
                )
            origin = value if reader.op == "output" else reader
            node.meta = {key: origin.meta[key] for key in _INHERITED if key in origin.meta}
            node.meta["val"] = value.meta["val"]
            notes = Notes(node)
            notes.step, notes.layout, notes.distributed = step, layout, True
            notes.layer, notes.repeats = Notes(origin).layer, min(Notes(value).repeats, Notes(origin).repeats)
        return made[value, layout]

    for reader in readers:
        pairs = list(zip(operands(reader), strategy_of(reader).operands, strict=True))
        if any(layout != program.layout_of(operand) for operand, layout in pairs):
            replace_operands(reader, [in_layout(operand, layout, reader) for operand, layout in pairs])
    for node in program.graph.find_nodes(op="call_function", target=ops.send_rows):
        Notes(node).step = Step(Move.DISPATCH, node.args[-1], program.layout_of(node), program.layout_of(node))


def _after(node: fx.Node) -> fx.Node:
    node = node.next
    while node.op == "placeholder" or is_getitem(node):
        node = node.next
    return node


def _route_tree(program: Program, value: fx.Node, wanted: list[Layout]) -> dict[Layout, Step]:
    """The last step to each layout. The dearest goes first, because the others are often a slice of it."""
    tensor, origin = program.type_of(value), program.layout_of(value)

    def time(source: Layout, target: Layout) -> float:
        return cost_model(program).reshard_time(tensor, source, target, frozenset())

    tree: dict[Layout, Step] = {}
    for target in sorted(wanted, key=lambda target: -time(origin, target)):
        # What waits for all micro-batches is no source for one of them.
        sources = [x for x in [origin, *tree] if program.mesh.time is None or x[-1] in (origin[-1], target[-1])]
        nearest = min(sources, key=lambda source: time(source, target))
        for step in program.mesh.route(tensor.shape, nearest, target):
            if step.target != origin:
                tree.setdefault(step.target, step)
    return tree
