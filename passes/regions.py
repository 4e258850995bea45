"""Marks the nodes that the compiler may partition.

What is computed from plain tensors alone may differ by rank (it may have come from `to_local`), so it runs as written.
"""

from torch import fx

from spmd_compiler import ops
from spmd_compiler.program import (
    DEMANDS,
    DISTRIBUTED,
    MEETS_DISTRIBUTED,
    PLACED,
    Program,
    is_getitem,
    is_user_collective,
    operands,
)


def find_regions(program: Program) -> None:
    nodes = [node for node in program.graph.nodes if node.op != "output"]
    from_nothing: set[fx.Node] = set()
    for node in nodes:
        node.meta[DISTRIBUTED] = node.target is not ops.to_local and (
            node.meta.get(PLACED) is not None
            or node.target in (ops.from_local, ops.constrain)
            or any(source.meta[DISTRIBUTED] for source in _sources(node))
        )
        if node.op == "call_function" and from_nothing.issuperset(_sources(node)):
            from_nothing.add(node)

    # Zeros, positions and noise that meet DTensors count as replicated, so each rank can make just its shard.
    output = program.graph.output_node()
    feeds_distributed = {node for node, demand in zip(output.args[0], output.meta[DEMANDS], strict=True) if demand}
    feeds_from_local: set[fx.Node] = set()
    for node in reversed(nodes):
        if node in from_nothing and node in feeds_distributed and node not in feeds_from_local:
            node.meta[DISTRIBUTED] = True
        if node.target is ops.from_local or (node in feeds_from_local and not node.meta[DISTRIBUTED]):
            feeds_from_local.update(_sources(node))
        elif node.meta[DISTRIBUTED] or (node in feeds_distributed and not is_user_collective(node)):
            # The user's own collective can make one value out of tensors that differ by rank.
            feeds_distributed.update(_sources(node))
    for node in nodes:
        if is_getitem(node) and node.args[0].meta[DISTRIBUTED]:
            node.meta[DISTRIBUTED] = True
        if node.op == "placeholder":
            node.meta[MEETS_DISTRIBUTED] = node in feeds_distributed and not node.meta[DISTRIBUTED]


def _sources(node: fx.Node) -> list[fx.Node]:
    return [node.args[0]] if is_getitem(node) else operands(node)
