"""Captures a function only to look at it."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.capture import links, patches
from spmd_compiler.capture.aot import run_aot
from spmd_compiler.capture.fragments import fresh_caller, with_own_cache
from spmd_compiler.capture.graph import compile_graph, trace_of
from spmd_compiler.capture.kernels import pose_as_gpu
from spmd_compiler.capture.reading import Captured
from spmd_compiler.capture.recordings import HOLDING, restart_without
from spmd_compiler.capture.templates import CannotHold
from spmd_compiler.compiler import Compiled, watching


class _Seen(Exception):
    """Ends the compilation, so that nothing runs."""


def plans_of(function: Callable[..., Any], args: tuple, kwargs: dict, options: Mapping[str, Any]) -> list[Compiled]:
    """A function that is one graph is not run. One with graph breaks must be, to reach its later graphs."""
    backend = functools.partial(compile_graph, given=options, mode=None, use_inductor=False)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        with contextlib.suppress(exc.Unsupported, exc.UserError), watching() as compiled:
            _look_at(function, args, kwargs, functools.partial(backend, lowers=False), options)
            return compiled
        with watching() as compiled:
            _call(function, args, kwargs, backend, options, fullgraph=False)
        return compiled


def capture_step(step: Callable[..., Any], args: tuple, kwargs: dict, device_type: str) -> Captured:
    """The one graph of `step`, before any pass, with the kernels of this type of device."""
    found = []

    def read(module: fx.GraphModule, inputs: list[Any]) -> None:
        if not (trace := trace_of(module, inputs, {}, None, use_inductor=False)):
            raise SpmdError("it computes nothing from its inputs or from a module's parameters")
        if device_type != "cpu":
            pose_as_gpu(module)

        def keep(module: fx.GraphModule, *_: Any) -> None:
            found.append(trace.read(module))
            trace.check(found[0].access)
            raise _Seen

        def refuse(*_: Any, **__: Any) -> None:
            raise SpmdError("it leaves its backward pass to the caller. Call backward() in it, or use torch.no_grad()")

        links.carry_writes(module)
        try:
            run_aot(trace, inference_compiler=keep, partition_fn=refuse, fw_compiler=refuse)
        except CannotHold:
            restart_without(InstructionTranslator.current_tx(), HOLDING)

    with (
        patches.applied(patches.WHILE_PLANNING),
        torch._dynamo.config.patch(ignore_logging_functions={print, warnings.warn}),
    ):
        _look_at(step, args, kwargs, read, {})
    if not found:
        raise SpmdError("it computes nothing")
    return found[0]


def _look_at(
    function: Callable[..., Any], args: tuple, kwargs: dict, look: Callable[..., Any], options: Mapping[str, Any]
) -> None:
    def backend(module: fx.GraphModule, inputs: list[Any]) -> None:
        look(module, inputs)
        raise _Seen

    try:
        _call(function, args, kwargs, backend, options, fullgraph=True)
    except exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, _Seen):
            raise error.inner_exception from None


def _call(
    function: Any, args: tuple, kwargs: dict, backend: Callable[..., Any], options: Mapping[str, Any], fullgraph: bool
) -> None:
    """Compiles a copy of the function, or Dynamo would find the graphs in its cache."""
    function = torch._dynamo.eval_frame.innermost_fn(getattr(function, "_orig_mod", function))
    is_plain = inspect.isfunction(function) and not torch._dynamo.trace_rules.check(function)
    name = getattr(function, "__name__", type(function).__name__)
    entry, first = (with_own_cache(function), ()) if is_plain else (fresh_caller(name), (function,))
    ours = patches.claim(lambda module, inputs, **_: backend(module, inputs))
    torch.compile(entry, backend=ours, options=dict(options), fullgraph=fullgraph, dynamic=False)(
        *first, *args, **kwargs
    )
