"""`explain`."""

from collections.abc import Callable, Mapping
from typing import Any

from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.roles import kind_of_step
from spmd_compiler.report import Report
lazy from spmd_compiler.capture.observe import plans_of


def explain(
    function: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """How `function(*args, **kwargs)` is partitioned. Print the result.

    A function that traces as one graph is planned but not run. One with graph breaks runs once, on every rank.
    """
    graphs = []
    for phase, program, _ in plans_of(function, args, kwargs, options or {}):
        graphs.append(
            report_on(program, f"{program.where}: {kind_of_step(program) if phase == 'inference' else phase}")
        )
    return Report(graphs)
