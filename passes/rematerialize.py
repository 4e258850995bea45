"""Honours activation checkpointing in a graph that holds a whole step. Otherwise AOTAutograd's partitioner does."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler.ir.nodes import is_backward, is_getitem, is_random
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def rematerialize(program: Program) -> None:
    """torch's own pass refuses dropout, and more than one `backward()`."""
    graph = program.graph
    if any(Notes(node).is_incoming_gradient for node in graph.find_nodes(op="placeholder")):
        return
    dropped: dict[fx.Node, int] = {}
    for position, node in enumerate(graph.nodes):
        if _is_dropped(node) and (not is_getitem(node) or node.args[0] in dropped):
            dropped[node] = position
    again: dict[fx.Node, fx.Node] = {}
    for reader in [node for node in graph.nodes if dropped and is_backward(node)]:
        needed, stack = set(), [reader]
        while stack:
            fresh = [n for n in stack.pop().all_input_nodes if n in dropped and n not in again and n not in needed]
            needed.update(fresh)
            stack += fresh
        with graph.inserting_before(reader):
            for node in sorted(needed, key=dropped.__getitem__):
                again[node] = graph.node_copy(node, lambda argument: again.get(argument, argument))
                Notes(again[node]).autograd_backward = True
        for argument in reader.all_input_nodes:
            reader.replace_input_with(argument, again.get(argument, argument))
    graph.eliminate_dead_code()


def _is_dropped(node: fx.Node) -> bool:
    """What one checkpointed region hands to the next is kept, and so is what cannot be made a second time."""
    if node.op != "call_function" or Notes(node).recompute not in _RECOMPUTE or is_backward(node):
        return False
    region = Notes(node).ac_graph_id
    leaves = any(Notes(user).ac_graph_id not in (None, region) for user in node.users if not is_backward(user))
    return not (leaves or is_random(node) or "unbacked_bindings" in node.meta)
