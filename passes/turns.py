"""Decides what runs for each micro-batch and what runs once, and makes the values between them nodes."""

import math

import torch
from torch import fx

from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.nodes import (
    accumulate,
    collect,
    collected,
    communicates,
    is_getitem,
    is_heavy,
    is_ordered,
    is_random,
    is_tensor,
    summed,
)
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors, descendants, insert_alike, keep_layouts
from spmd_compiler.ir.roles import free_of
from spmd_compiler.passes.pieces import is_remade, readers_of, sources_of
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Cut, Pending
from spmd_compiler.sharding.routes import Move

prims = torch.ops.prims


def needs_a_turn(program: Program, node: fx.Node) -> bool:
    """It works on the rows of one micro-batch."""
    if (time := program.mesh.time) is None or node.op != "call_function":
        return False
    if is_getitem(node):
        return needs_a_turn(program, node.args[0])
    if node.target is ops.reshard:
        step = step_of(node)
        return isinstance(step.target[time], Cut) or (step.axis == time and step.move is Move.UNREDUCE)
    option = Notes(node).in_time
    return bool(option and any(isinstance(state, Cut) for state in option.operands + option.results))


def is_remade_in_backward(program: Program) -> set[fx.Node]:
    """If backward is a graph of its own, it repeats each micro-batch's forward, or it would need them all in memory."""
    time, light = program.mesh.time, free_of(program.graph, lambda node: is_heavy(node) or is_random(node))
    assert time is not None
    by_turn = {node for node in program.graph.nodes if needs_a_turn(program, node) or program.layout_of(node)[time]}
    return {node for node in by_turn | light if node.op != "placeholder"}


class Turns:
    """`by_turn` runs for each micro-batch. So does `sunk`, which could run once, but would then be kept throughout."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # If only the head takes turns, its weights and their gradient would be whole meanwhile anyway.
        self.budget = program.options.profile.keep_gathered_bytes if program.has_micro_batches else math.inf
        self.by_turn = {node for node in program.graph.nodes if needs_a_turn(program, node)}
        self.sunk: set[fx.Node] = set()
        if self.by_turn:
            self._spend_budget()
            self._mark_ends()

    def _affords(self, node: fx.Node, size: int) -> bool:
        """Each rank of a pipeline holds a share."""
        pipeline = self.program.mesh.pipeline
        size = size * Notes(node).repeats // (pipeline.schedule.ranks if pipeline else 1)
        self.budget -= size if (affords := size <= self.budget) else 0
        return affords

    def _spend_budget(self) -> None:
        """Gathered weights save the most time for their bytes, then unreduced gradients, and casts the least."""
        program = self.program
        light = free_of(program.graph, lambda node: is_heavy(node) or is_ordered(node) or node in self.by_turn)
        prepared = descendants((x for x in program.inputs if Notes(x).is_weight), light.__contains__)
        gathered = descendants(filter(communicates, prepared), prepared.__contains__)
        read = [
            x
            for x in program.graph.nodes
            if x in prepared and is_tensor(x) and x.op != "placeholder" and not is_remade(x)
        ]
        stages = {node: {Notes(x).stage for x in readers_of(node) if x in self.by_turn} for node in read}
        read = [node for node in read if stages[node]]

        def keeps(node: fx.Node) -> bool:
            is_sent = stages[node] != {Notes(node).stage}
            return is_sent or self._affords(node, local_bytes(program, node))

        kept = {node for node in read if node in gathered and keeps(node)}
        self._keep_gradients()
        kept |= {node for node in read if node not in gathered and keeps(node)}
        dropped = set(read) - kept
        self.sunk = ancestors(dropped, lambda node: node in prepared and node.op != "placeholder" and node not in kept)

    def _keep_gradients(self) -> None:
        """One that there is no room for is scattered in each turn, and its shard is summed."""
        program, time = self.program, self.program.mesh.time
        assert time is not None

        def is_term(node: fx.Node) -> bool:
            return isinstance(program.layout_of(node)[time], Pending) and node not in self.by_turn

        for node in program.graph.find_nodes(op="call_function", target=ops.reshard):
            if is_term(node) and step_of(node).move is Move.REDUCE_SCATTER:
                chain, source = ancestors([node], is_term), node.args[0]
                stages = {Notes(x).stage for each in chain for x in (each, *sources_of(each))}
                if len(stages) == 1 and not self._affords(
                    node, local_bytes(program, source) - local_bytes(program, node)
                ):
                    self.by_turn |= chain

    def _mark_ends(self) -> None:
        program, time = self.program, self.program.mesh.time
        assert time is not None
        for node in [x for x in program.graph.nodes if x in self.by_turn and is_tensor(x)]:
            later = [user for user in node.users if user not in self.by_turn]
            if later and isinstance(program.layout_of(node)[time], Pending):
                total = self._total(node)
                for user in later:
                    user.replace_input_with(node, total)
        for node in program.graph.find_nodes(op="call_function", target=ops.reshard):
            if (step := step_of(node)).axis == time and step.move.communicates:
                source = self._parts(node.args[0]) if step.move is Move.ALL_GATHER else node.args[0]
                node.target, node.args = collected if step.move is Move.ALL_GATHER else summed, (source,)
                keep_layouts(program, node)

    def _total(self, node: fx.Node) -> fx.Node:
        """Terms of 16 bits are summed in 32."""
        dtype, after = node.meta["val"].dtype, self._after(node)
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        total = insert_alike(self.program, after, prims.convert_element_type.default, node, wide)
        total.target, total.args = accumulate, (node,)
        return (
            total
            if wide is dtype
            else insert_alike(self.program, after, prims.convert_element_type.default, total, dtype)
        )

    def _parts(self, node: fx.Node) -> fx.Node:
        program, turns = self.program, self.program.mesh.ranks[-1]
        parts = insert_alike(program, self._after(node), torch.ops.aten.clone.default, node)
        with program.fake_mode:
            parts.meta["val"] = node.meta["val"].new_empty(turns, *node.meta["val"].shape)
        layout = program.layout_of(node)
        Notes(parts).layout = tuple(x._replace(dim=x.dim + 1) if isinstance(x, Cut) else x for x in layout)
        parts.target = collect
        return parts

    @staticmethod
    def _after(node: fx.Node) -> fx.Node:
        while is_getitem(node.next):
            node = node.next
        return node.next
