"""Compiles a function only to look at its plans."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from spmd_compiler.backend import spmd_eager
from spmd_compiler.capture.fragments import fresh_caller, with_own_cache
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

    function = torch._dynamo.eval_frame.innermost_fn(getattr(function, "_orig_mod", function))

    def call(backend: Any, fullgraph: bool) -> None:
        """A copy of the function, or Dynamo would find the graphs in its cache."""
        vars(backend).update(vars(spmd_eager), compiler_fn=spmd_eager)  # so that capture knows the frame for ours
        is_plain = inspect.isfunction(function) and not torch._dynamo.trace_rules.check(function)
        entry, first = (with_own_cache(function), ()) if is_plain else (fresh_caller(), (function,))
        torch.compile(entry, backend=backend, fullgraph=fullgraph, dynamic=False)(*first, *args, **kwargs)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        with contextlib.suppress(torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError), watching() as compiled:
            with contextlib.suppress(_Planned):
                call(plan_only, fullgraph=True)
            return compiled
        with watching() as compiled:
            call(lambda graph, inputs: spmd_eager(graph, inputs, options=options), fullgraph=False)
        return compiled
