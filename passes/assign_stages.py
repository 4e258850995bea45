"""Gives each op of a pipelined graph to a stage. One that reads nothing of a stage's runs wherever it is needed.

Forward only moves on and backward only moves back, so any assignment can run. A weight that is then read away from its
stage, as a tied embedding is, is sent there once.
"""

import collections

import torch
from torch import fx

from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.nodes import changes_layout, is_backward, is_getitem, is_input_write, is_ordered, is_tensor
from spmd_compiler.ir.notes import Notes, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import descendants, insert_alike
from spmd_compiler.passes.pieces import is_remade, readers_of, sources_of
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.stages import stage_of

aten = torch.ops.aten


def assign_stages(program: Program) -> None:
    if not program.mesh.pipeline:
        return
    for node in program.inputs:
        if isinstance(placed := Notes(node).placed, Placed) and (stage := stage_of(placed.mesh)):
            Notes(node).stage = stage.number
    ops = [
        x
        for x in program.graph.nodes
        if x.op == "call_function" and not (is_remade(x) or runs_on_all_stages(program, x))
    ]
    late = descendants(filter(is_backward, program.graph.nodes))
    forward = [node for node in ops if node not in late]
    for node in forward:
        Notes(node).stage = max(_stages_read(node), default=None)
    for node in reversed(forward):
        _follow_readers(program, node, late)
    at_hand = collections.defaultdict(set)
    for node in [*program.inputs, *forward]:
        if (number := Notes(node).stage) is not None:
            for source in (node, *sources_of(node)):
                at_hand[source].add(number)
    for node in (node for node in ops if node in late):
        Notes(node).flows_back = True
        Notes(node).stage = (
            _backward_stage(node, late, at_hand) if is_backward(node) else min(_stages_read(node), default=None)
        )
    for node in program.graph.nodes:
        if is_input_write(node):
            Notes(node).stage = Notes(node.args[0]).stage
        elif is_remade(node) and is_tensor(node) and not runs_on_all_stages(program, node):
            Notes(node).stage = next((Notes(source).stage for source in sources_of(node)), None)


def runs_on_all_stages(program: Program, node: fx.Node) -> bool:
    """It draws from the generator, or its value differs along the pipeline's axis."""
    if is_getitem(node):
        return runs_on_all_stages(program, node.args[0])
    assert program.mesh.pipeline
    layouts = [program.layout_of(x) for x in (node, *node.all_input_nodes)]
    return is_ordered(node) or any(layout[program.mesh.pipeline.axis] for layout in layouts)


def _staged_sources(node: fx.Node) -> list[fx.Node]:
    """A scalar, such as a norm of all gradients, goes to the tensors and not they to it."""
    staged = [source for source in sources_of(node) if Notes(source).stage is not None]
    return [x for x in staged if getattr(x.meta.get("val"), "ndim", is_getitem(node))] or staged


def _stages_read(node: fx.Node) -> list[int]:
    return [stage for source in _staged_sources(node) if (stage := Notes(source).stage) is not None]


def _follow_readers(program: Program, node: fx.Node, late: set[fx.Node]) -> None:
    """A norm goes to the layer that it feeds, whose stage gets its input anyway."""
    stage, stages = Notes(node).stage, [Notes(x).stage for x in readers_of(node) if x not in late]
    if stage is None or not stages or None in stages or not is_tensor(node) or is_getitem(node) or changes_layout(node):
        return
    if (first := min(each or 0 for each in stages)) > stage and not strategy_of(node).is_heavy:
        unsent = [x for x in _staged_sources(node) if all((Notes(y).stage or 0) < first for y in readers_of(x))]
        if all(x.op != "placeholder" for x in unsent) and sum(local_bytes(program, x) for x in unsent) <= local_bytes(
            program, node
        ):
            Notes(node).stage = first


def _backward_stage(node: fx.Node, late: set[fx.Node], at_hand: dict[fx.Node, set[int]]) -> int | None:
    """It stays on its gradients' stage until it reads what only an earlier one has."""
    sources = _staged_sources(node)
    saved = [at_hand[source] for source in sources if source not in late]
    flowing = [stage for source in sources if source in late and (stage := Notes(source).stage) is not None]
    stage = min(flowing) if flowing else max((max(stages) for stages in saved), default=None)
    for stages in saved:
        stage = max((each for each in stages if stage is not None and each <= stage), default=stage)
    return stage


def copy_what_leaves(program: Program) -> None:
    """An input that another rank reads is first made a value like any other, with its padding."""
    assert program.mesh.pipeline
    rank_of = program.mesh.pipeline.schedule.rank_of
    for node in program.inputs:
        if (stage := Notes(node).stage) is not None:

            def is_foreign(user: fx.Node, rank: int = rank_of(stage)) -> bool:
                readers = readers_of(user) if is_remade(user) else [user]
                return any((at := Notes(x).stage) is None or rank_of(at) != rank for x in readers if x.op != "output")

            if foreign := [user for user in node.users if is_foreign(user)]:
                copy = insert_alike(program, min(foreign), aten.clone.default, node)
                for user in foreign:
                    user.replace_input_with(node, copy)
