"""Marks the nodes that the compiler may partition.

What is computed from plain tensors alone may differ by rank (it may have come from `to_local`), so it runs as written.
"""

import itertools

import torch
from torch import fx

from spmd_compiler.ir.nodes import is_getitem, is_input_write, is_random, is_user_collective, is_view, operands
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops

aten = torch.ops.aten

_FILLS = {aten.copy.default, aten.copy_.default, aten.slice_scatter.default, aten.select_scatter.default}


def find_regions(program: Program) -> None:
    nodes = [node for node in program.graph.nodes if node.op != "output"]
    from_nothing: set[fx.Node] = set()
    buffers = _filled_buffers(nodes)
    for node in nodes:
        Notes(node).distributed = (
            node.target is not ops.to_local
            and node not in buffers
            and (
                Notes(node).placed is not None
                or node.target in (ops.from_local, ops.constrain)
                or any(Notes(source).distributed for source in _sources(node))
            )
        )
        if node.op == "call_function" and from_nothing.issuperset(_sources(node)):
            from_nothing.add(node)

    # Zeros, positions and noise that meet DTensors count as replicated, so each rank can make just its shard.
    # So does a draw from plain operands, which must then follow the first rank.
    feeds_distributed = set(itertools.compress(program.outputs, program.demands))
    feeds_from_local: set[fx.Node] = set()
    for node in reversed(nodes):
        if (node in from_nothing or is_random(node)) and node in feeds_distributed and node not in feeds_from_local:
            Notes(node).distributed = True
        if node.target is ops.from_local or (node in feeds_from_local and not Notes(node).distributed):
            feeds_from_local.update(_sources(node))
        elif Notes(node).distributed or (node in feeds_distributed and not is_user_collective(node)):
            # The user's own collective can make one value out of tensors that differ by rank.
            feeds_distributed.update(_sources(node))
    for node in nodes:
        if is_getitem(node) and Notes(node.args[0]).distributed:
            Notes(node).distributed = True


def _filled_buffers(nodes: list[fx.Node]) -> set[fx.Node]:
    """The plain inputs that are written, in each state of being filled. What they held before may differ by rank."""
    found = {node.args[0] for node in nodes if is_input_write(node) and not Notes(node.args[0]).placed}
    for node in nodes:
        if (node.target in _FILLS or is_view(node)) and node.args[0] in found:
            found.add(node)
    return found


def _sources(node: fx.Node) -> list[fx.Node]:
    return [node.args[0]] if is_getitem(node) else operands(node)
