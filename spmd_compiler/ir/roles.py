"""The part that a node plays in a training step."""

from collections.abc import Callable

from torch import fx

from spmd_compiler.ir.nodes import communicates, is_backward, is_heavy, is_input_write, is_ordered, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding.layout import batch_axes
from spmd_compiler.sharding.mesh import Placed

type Test = Callable[[fx.Node], bool]


def awaited_by(graph: fx.Graph, test: Test = is_heavy) -> set[fx.Node]:
    """The nodes that a heavy op waits for."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in found or test(node):
            found.update(node.all_input_nodes)
    return found


def free_of(graph: fx.Graph, test: Test = is_heavy) -> set[fx.Node]:
    """The nodes that are not heavy and wait for none that is, and can therefore run at any time."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if found.issuperset(node.all_input_nodes) and not test(node):
            found.add(node)
    return found


class Roles:
    """What holds of a graph's nodes once its collectives are among them."""

    def __init__(self, graph: fx.Graph) -> None:
        free = free_of(graph, lambda node: communicates(node) or is_heavy(node) or is_ordered(node))
        self.urgent = awaited_by(graph)
        # The collectives that need nothing but light ops on the inputs.
        self.prefetchable = {x for x in graph.nodes if communicates(x) and free.issuperset(x.all_input_nodes)}
        self.blocking = set(filter(communicates, self.urgent)) - self.prefetchable


def batch_axes_of(program: Program) -> frozenset[int]:
    """The data are the inputs that are neither weights nor written."""
    return batch_axes(
        program.mesh.layout_of(placed, program.type_of(node).shape)
        for node in program.inputs
        if isinstance(placed := Notes(node).placed, Placed) and not (Notes(node).is_weight or write_to(node))
    )


def token_axes_of(program: Program) -> frozenset[int]:
    """As `batch_axes_of`, but a matrix of tokens may also need a gradient."""
    matrices = [x for x in program.inputs if is_tensor(x) and x.meta["val"].ndim == 2 and not Notes(x).is_parameter]
    leaves = [(x, placed) for x in matrices if Notes(x).is_weight and isinstance(placed := Notes(x).placed, Placed)]
    return batch_axes_of(program) or batch_axes(program.mesh.layout_of(p, program.type_of(x).shape) for x, p in leaves)


def kind_of_step(program: Program) -> str:
    return "training step" if any(map(is_backward, program.graph.nodes)) else "inference"


def write_to(node: fx.Node) -> fx.Node | None:
    return next((user for user in node.users if is_input_write(user) and user.args[0] is node), None)


def weight_gradients(program: Program) -> set[fx.Node]:
    """What leaves the backward pass in the shape and dtype of a weight."""
    weights = {program.type_of(node) for node in program.inputs if Notes(node).is_weight}
    return {
        node
        for node in program.graph.nodes
        if is_tensor(node) and is_backward(node) and not all(map(is_backward, node.users))
        if program.type_of(node) in weights
    }
