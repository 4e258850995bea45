"""Runs the compiler's own passes on a training step in given layouts, and predicts its time and memory."""

import dataclasses
from typing import Any, NamedTuple

from spmd_compiler import compiler
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.nodes import is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.recomputation import mark_for_recompute
from spmd_compiler.ir.roles import kind_of_step
from spmd_compiler.passes.reshard import reshard
from spmd_compiler.planning.plans import Placements
from spmd_compiler.planning.staging import Staging
from spmd_compiler.planning.steps import TracedStep
from spmd_compiler.sharding.layout import batch_axes
from spmd_compiler.sharding.mesh import Placed, cut_further


class Layouts(NamedTuple):
    parameters: dict[str, Placements]
    state: dict[str, Placements]
    inputs: dict[str, Placements]


class Thrift(NamedTuple):
    """The ways in which a step saves memory."""

    micro_batches: int = 1
    memory_price: float = 0.0
    recompute: tuple[str, ...] = ()
    recompute_except: tuple[str, ...] = ()


class Trial:
    """Solved once. It can then be scheduled with any budget for gathered weights."""

    def __init__(self, step: TracedStep, layouts: Layouts, thrift: Thrift, staging: Staging | None = None) -> None:
        self.step, self.layouts, self.thrift, self.staging = step, layouts, thrift, staging
        self.program = step.program.copy(options=dataclasses.replace(step.program.options, **thrift._asdict()))
        self._place()
        mark_for_recompute(self.program.graph, thrift.recompute, thrift.recompute_except)
        compiler.advance(self.program, through=reshard)
        self.leanest = self.report(0)

    def but(self, **changes: Any) -> Trial:
        return Trial(self.step, self.layouts, self.thrift._replace(**changes), self.staging)

    def scheduled(self, keep_gathered_bytes: int) -> Program:
        options = self.program.options
        profile = dataclasses.replace(options.profile, keep_gathered_bytes=keep_gathered_bytes)
        return compiler.advance(self.program.copy(options=dataclasses.replace(options, profile=profile)))

    def report(self, keep_gathered_bytes: int) -> GraphReport:
        report = report_on(program := self.scheduled(keep_gathered_bytes), kind_of_step(self.program).capitalize())
        return self.staging.report(program, report) if self.staging else report

    def _place(self) -> None:
        step, layouts, mesh = self.step, self.layouts, self.program.mesh.device_mesh
        chosen = {node: layouts.parameters[name] for name, node in step.weights.items()}
        chosen |= {node: layouts.inputs[name] for name, node in step.inputs.items()}
        for original, node in zip(step.program.inputs, self.program.inputs, strict=True):
            notes, shape = Notes(node), node.meta["val"].shape if is_tensor(node) else ()
            if original in chosen:
                notes.placed = Placed(mesh, chosen[original])
            elif notes.owner and shape == step.weights[notes.owner].meta["val"].shape:
                notes.placed = Placed(mesh, layouts.state[notes.owner])
            elif notes.placed:  # a factored moment, say
                notes.placed = cut_further(Placed.replicated(mesh), shape, batch_axes(layouts.inputs.values()))
