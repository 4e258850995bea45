"""Repeats light ops in backward where their operands are saved anyway.

Within one graph Inductor does that by fusing them. Between sections or pieces each value that is read takes memory.
"""

from torch import fx

from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.nodes import is_backward, is_heavy, is_pointwise, is_random, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import descendants
from spmd_compiler.passes.pieces import is_remade, readers_of, sources_of

LONGEST_CHAIN = 6  # ops
SMALL = 16  # times smaller than the value. Such an operand is saved in its place.


def remake_light_values(program: Program, only_fused: bool = False) -> None:
    """With `only_fused`, what a product reads stays saved. Forward stores that anyway, so repeating it takes time."""
    graph = program.graph
    late = descendants(filter(is_backward, graph.nodes))
    readers = [node for node in graph.nodes if is_backward(node) and node.op == "call_function" and not is_remade(node)]
    saved = {source for node in readers for source in sources_of(node)} - late
    light: set[fx.Node] = set()

    def chain(node: fx.Node, size: int, length: int) -> set[fx.Node] | None:
        """The ops that make it from what is at hand."""
        if not length or not is_pointwise(node) or is_random(node):
            return None
        found = {node}
        for source in sources_of(node):
            is_small = is_tensor(source) and SMALL * local_bytes(program, source) <= size
            if not (source in saved or source.op == "placeholder" or is_small):
                if (before := chain(source, size, length - 1)) is None:
                    return None
                found |= before
        return found

    for node in saved:
        if not (only_fused and any(map(is_heavy, readers_of(node)))):
            light |= chain(node, local_bytes(program, node), LONGEST_CHAIN) or set()
    copies: dict[tuple[fx.Node, int | None], fx.Node] = {}

    def again(node: fx.Node, reader: fx.Node) -> fx.Node:
        if node not in light and not (is_remade(node) and is_tensor(node) and not light.isdisjoint(sources_of(node))):
            return node
        if (key := (node, Notes(reader).stage)) not in copies:
            sources = {source: again(source, reader) for source in node.all_input_nodes}
            with graph.inserting_before(reader):
                notes = Notes(copies.setdefault(key, graph.node_copy(node, sources.__getitem__)))
            notes.autograd_backward, notes.flows_back, notes.stage = True, Notes(reader).flows_back, key[1]
        return copies[key]

    for reader in readers:
        for source in reader.all_input_nodes if Notes(reader).stage is not None or not program.mesh.pipeline else ():
            reader.replace_input_with(source, again(source, reader))
    graph.eliminate_dead_code()
