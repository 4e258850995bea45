"""`explain`."""

from collections.abc import Callable, Mapping
from typing import Any

from spmd_compiler.cost.timeline import report_on
from spmd_compiler.report import Report
lazy from spmd_compiler.capture.observe import plans_of


def explain(
    function: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """How `function(*args, **kwargs)` is partitioned. Print the result.

    A function that traces as one graph is planned but not run. One with graph breaks runs once, on every rank.
    """
    name = getattr(function, "__name__", type(function).__name__)
    return Report(
        [
            report_on(each.local.program, f"{name if each.where.startswith('call ') else each.where}: {each.phase}")
            for each in plans_of(function, args, kwargs, options or {})
        ]
    )
