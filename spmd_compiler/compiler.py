"""The pipeline, from a `Program` to an `Executable`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler.ir import verify
from spmd_compiler.ir.nodes import communicates, exchanges, is_random
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.printing import format_program
from spmd_compiler.ir.program import Agreement, Program
from spmd_compiler.passes.assign_stages import assign_stages
from spmd_compiler.passes.compare import compare
from spmd_compiler.passes.cut_logits import cut_logits
from spmd_compiler.passes.defer import defer
from spmd_compiler.passes.dispatch import dispatch
from spmd_compiler.passes.divide import divide
from spmd_compiler.passes.emit import emit
from spmd_compiler.passes.expand import expand
from spmd_compiler.passes.fold_masks import fold_masks
from spmd_compiler.passes.link import link
from spmd_compiler.passes.micro_batch import micro_batch
from spmd_compiler.passes.outline import outline
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.passes.randomize import randomize
from spmd_compiler.passes.regather import regather
from spmd_compiler.passes.regions import find_regions
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.reshard import reshard
from spmd_compiler.passes.route_locally import route_locally
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.passes.simplify import simplify
from spmd_compiler.passes.spill import spill
from spmd_compiler.passes.stack import stack
from spmd_compiler.passes.turns import is_remade_in_backward
from spmd_compiler.runtime import progress
from spmd_compiler.runtime.executable import Executable

type Pass = Callable[[Program], None]

# Each pass, and what holds from then on. With SPMD_VERIFY=1 in the environment, that is checked.
PASSES: dict[Pass, verify.Check | None] = {
    find_regions: verify.regions_are_closed,
    simplify: None,
    fold_masks: None,
    route_locally: None,
    stack: None,
    randomize: None,
    rematerialize: None,
    micro_batch: None,
    cut_logits: None,
    dispatch: None,
    propagate: verify.layouts_are_chosen,
    reshard: verify.layouts_meet,
    regather: None,
    assign_stages: None,
    compare: None,
    # Here a joint graph is `split`, and forward and backward go on alone.
    divide: None,
    # If it has made sections, those go on.
    defer: None,
    expand: None,
    outline: None,
    schedule: verify.collectives_are_bucketed,
}


def advance(program: Program, through: Pass = schedule) -> Program:
    """Runs the passes that `program` has not had yet. Each logs the graph, as `spmd_compiler.passes.NAME`, at DEBUG."""
    passes = list(PASSES)
    for each in passes[program.passes_run : passes.index(through) + 1]:
        progress.note("partitioning")
        each(program)
        program.passes_run += 1
        if program.course:
            for section in program.course.sections:
                section.program.passes_run = program.passes_run
                advance(section.program, through)
            program.passes_run = len(passes)
            break
        if (log := logging.getLogger(each.__module__)).isEnabledFor(logging.DEBUG):
            log.debug("after %s:\n%s", each.__name__, format_program(program))
        if os.environ.get("SPMD_VERIFY") == "1":
            verify.verify(program, filter(None, list(PASSES.values())[: program.passes_run]), each.__name__)
    return program


def split(joint: Program, partition: Callable[[], Sequence[fx.GraphModule]], result_count: int) -> list[Program]:
    """Has `partition` take a planned joint graph apart, into forward and backward."""
    for node in is_remade_in_backward(joint) if joint.mesh.time is not None else ():
        Notes(node).is_never_saved = True
    for node in joint.graph.nodes:
        if is_random(node) or ((communicates(node) or exchanges(node)) and Notes(node).recompute is None):
            Notes(node).recompute = CheckpointPolicy.MUST_SAVE
    forward, backward = (dataclasses.replace(joint, module=module) for module in partition())
    spill(forward, backward, result_count)
    if joint.agreement:  # the arguments of backward come from forward, so only a rank that skips it is to be found
        backward.agreement = Agreement(joint.agreement.fixed | {"the pass": "backward"})
    return [forward, backward]


class Compiled(NamedTuple):
    phase: str
    program: Program
    executable: Executable | None  # None: it was only planned


_watchers: list[list[Compiled]] = []


def compile_program(program: Program, phase: str, lowers: bool = True) -> Compiled:
    advance(program)
    compiled = Compiled(phase, program, (link if program.course else emit)(program) if lowers else None)
    for watcher in _watchers:
        watcher.append(compiled)
    return compiled


def is_watched() -> bool:
    return bool(_watchers)


@contextlib.contextmanager
def watching() -> Iterator[list[Compiled]]:
    """Collects all that is compiled within the block. Dynamo offers no other way to the graphs of a function."""
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()
