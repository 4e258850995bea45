"""Runs the compiler's own passes on a training step in given layouts, and predicts its time and memory."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler import passes
from spmd_compiler.capture.training_step import TrainingStep
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.program import DEMANDS, LAYER, NAME, PARAMETER, PLACED, UPDATED_LIKE, Program, is_backward
from spmd_compiler.passes.regather import regather
from spmd_compiler.planning.plans import Placements
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed


class Layouts(NamedTuple):
    parameters: dict[str, Placements]
    state: dict[str, Placements]
    inputs: dict[str, Placements]


class Trial:
    """Solved once. It can then be scheduled with any budget for gathered weights."""

    def __init__(self, step: TrainingStep, program: Program, layouts: Layouts, recompute: Collection[str] = ()) -> None:
        self.layouts, self.program = layouts, program.copy()
        self._place(step)
        regions = {layer: index for index, layer in enumerate(recompute)}
        for node in self.program.graph.nodes:
            if node.meta.get(LAYER) in regions and node.target is not ops.seam and not is_backward(node):
                node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": regions[node.meta[LAYER]]}
        passes.run([each for each in passes.PLANNING if each is not regather], self.program)
        self.leanest = self.report(0)

    def scheduled(self, keep_gathered_bytes: int) -> Program:
        program, options = self.program.copy(), self.program.options
        profile = dataclasses.replace(options.profile, keep_gathered_bytes=keep_gathered_bytes)
        program.options = dataclasses.replace(options, profile=profile)
        passes.run([regather, *passes.ORDERING], program)
        return program

    def report(self, keep_gathered_bytes: int) -> GraphReport:
        return report_on(self.scheduled(keep_gathered_bytes), "A training step")

    def _place(self, step: TrainingStep) -> None:
        graph, mesh = self.program.graph, self.program.mesh.device_mesh
        output, written = graph.output_node(), {name: [] for name in step.trained}  # type: ignore[var-annotated]
        for node in graph.find_nodes(op="placeholder"):
            if name := node.meta.get(UPDATED_LIKE):
                node.meta[PLACED] = Placed(mesh, self.layouts.state[name])
            elif name := node.meta.get(NAME):
                each = self.layouts.parameters if node.meta.get(PARAMETER) else self.layouts.inputs
                node.meta[PLACED] = Placed(mesh, each[name])
            if name in written and (node.meta.get(PARAMETER) or UPDATED_LIKE in node.meta):
                written[name].append(node)
        loss, *results = output.args[0]
        targets = [node for nodes in written.values() for node in nodes]
        with graph.inserting_before(output):
            for target, value in zip(targets, results[len(written) :], strict=True):
                graph.call_function(torch.ops.aten.copy_.default, (target, value)).meta = dict(value.meta)
        output.args, output.meta[DEMANDS] = ((loss,),), [Placed.replicated(mesh)]
