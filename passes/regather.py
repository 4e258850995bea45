"""Gathers weights and attention's keys again for later uses, where keeping them would pass the memory budget."""

import itertools
from typing import NamedTuple

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import is_heavy, operands
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import free_of
from spmd_compiler.rules.attention import NEVER_DRAW
from spmd_compiler.rules.masked import masked_attention
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.routes import Move

SHORTEST_GAP = 4  # in heavy ops; nearer uses always share a gather


class _Reuse(NamedTuple):
    gap: int
    kept_bytes: int
    copies: list[fx.Node]  # the gather, and the views and casts of it
    later: list[fx.Node]  # their readers after the gap


def regather(program: Program, budget: int | None = None) -> None:
    if program.has_micro_batches and not program.is_section:  # each section is done by itself
        return
    early = free_of(program.graph) | _gathered_keys(program.graph)
    # At the end of a layer that stands for many, the others run.
    ticks = (SHORTEST_GAP if node.target is ops.seam else is_heavy(node) for node in program.graph.nodes)
    clock = dict(zip(program.graph.nodes, itertools.accumulate(ticks), strict=True))
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    reuses, seen = [], set()
    for node in program.graph.find_nodes(op="call_function", target=ops.reshard):
        if node in early and node not in seen and step_of(node).move is Move.ALL_GATHER:
            copies = sorted(_copies(node, early), key=position.__getitem__)
            seen.update(copies)
            readers = sorted({user for copy in copies for user in copy.users} - {*copies}, key=position.__getitem__)
            gaps = [clock[after] - clock[before] for before, after in itertools.pairwise(readers)]
            if gaps and max(gaps) >= SHORTEST_GAP:
                kept = (
                    cost_model(program).local_bytes(program.type_of(node), program.layout_of(node))
                    * Notes(node).repeats
                )
                reuses.append(_Reuse(max(gaps), kept, copies, readers[gaps.index(max(gaps)) + 1 :]))

    budget = program.options.profile.keep_gathered_bytes if budget is None else budget
    for reuse in sorted(reuses, key=lambda reuse: reuse.gap):
        if reuse.kept_bytes <= budget:
            budget -= reuse.kept_bytes
        else:
            _repeat(program.graph, reuse)
    program.graph.eliminate_dead_code()


def _gathered_keys(graph: fx.Graph) -> set[fx.Node]:
    """With the light ops between the gather and the attention. Whole, they would not shrink with a rank's share."""
    found: set[fx.Node] = set()
    for op in (*NEVER_DRAW, masked_attention):
        for attention in graph.find_nodes(op="call_function", target=op):
            for node in attention.args[1:3]:
                chain = [node]
                while chain[-1].target is not ops.reshard and len(chain[-1].all_input_nodes) == 1:
                    chain += chain[-1].all_input_nodes
                found.update(chain if chain[-1].target is ops.reshard else ())
    return found


def _copies(gather: fx.Node, early: set[fx.Node]) -> set[fx.Node]:
    copies, stack = {gather}, [gather]
    while stack:
        for user in stack.pop().users:
            is_copy = user.op != "output" and user.target is not ops.seam and len(user.all_input_nodes) == 1
            if is_copy and user in early and user not in copies:
                copies.add(user)
                stack.append(user)
    return copies


def _repeat(graph: fx.Graph, reuse: _Reuse) -> None:
    again: dict[fx.Node, fx.Node] = {}
    in_backward = Notes(reuse.later[0]).partitioner_tag == "is_backward"
    with graph.inserting_before(reuse.later[0]):
        for node in reuse.copies:
            again[node] = graph.node_copy(node, lambda argument: again.get(argument, argument))
            again[node].meta.pop("recompute", None)  # torch tests for the key
            if in_backward:
                Notes(again[node]).partitioner_tag = "must_be_in_backward"
    for reader in reuse.later:
        for operand in operands(reader):
            reader.replace_input_with(operand, again.get(operand, operand))
