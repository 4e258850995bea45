"""The pipeline. `PLANNING` sees forward and backward joined; `ORDERING` and `lower` see one at a time."""

import logging

from spmd_compiler.ir.printing import format_program
from spmd_compiler.ir.program import Pass, Program
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.passes.randomize import randomize
from spmd_compiler.passes.regather import regather
from spmd_compiler.passes.regions import find_regions
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.reshard import reshard
from spmd_compiler.passes.route_locally import route_locally
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.passes.simplify import simplify

PLANNING: list[Pass] = [find_regions, simplify, route_locally, randomize, rematerialize, propagate, reshard, regather]
ORDERING: list[Pass] = [schedule]


def run(passes: list[Pass], program: Program) -> None:
    """To see the graph after a pass, set the logger `spmd_compiler.passes.NAME` to DEBUG."""
    for each in passes:
        each(program)
        log = logging.getLogger(each.__module__)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("after %s:\n%s", each.__name__, format_program(program))
