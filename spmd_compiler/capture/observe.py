"""Compiles a function only to look at its plans."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from spmd_compiler.backend import spmd_eager
from spmd_compiler.capture.fragments import fresh_caller
from spmd_compiler.reporting import Compiled, watching


class _Planned(Exception):
    pass


def plans_of(function: Callable[..., Any], args: tuple, kwargs: dict, options: Mapping[str, Any]) -> list[Compiled]:
    """A function that is one graph is not run. One with graph breaks must be, to reach its later graphs."""

    def stop(*_: Any) -> None:
        raise _Planned

    def plan_only(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        spmd_eager(graph, inputs, options=options)
        return stop

    plan_only.compiler_fn = spmd_eager  # type: ignore[attr-defined]  # so that capture knows the frame for ours
    function = torch._dynamo.eval_frame.innermost_fn(getattr(function, "_orig_mod", function))
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        with contextlib.suppress(torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError), watching() as compiled:
            with contextlib.suppress(_Planned):
                torch.compile(fresh_caller(), backend=plan_only, fullgraph=True, dynamic=False)(
                    function, *args, **kwargs
                )
            return compiled
        with watching() as compiled:
            # A backend that Dynamo has not seen before, or it would find the graphs in its cache.
            def run(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
                return spmd_eager(graph, inputs, options=options)

            run.compiler_fn = spmd_eager  # type: ignore[attr-defined]
            torch.compile(fresh_caller(), backend=run, dynamic=False)(function, *args, **kwargs)
        return compiled
