"""The list of changes to torch. They hold only while Dynamo, under its lock, converts a frame for our backends."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import convert_frame, variables
from torch._dynamo.eval_frame import OptimizedModule, set_code_exec_strategy
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import builder, builtin
from torch._dynamo.variables.invoke_subgraph import InvokeSubgraphHigherOrderVariable
from torch._functorch._aot_autograd import frontend_utils
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd
from torch._subclasses import meta_utils
from torch.utils.checkpoint import checkpoint

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.capture import aot, dtensor, guards, inputs, optimizers, origins
from spmd_compiler.capture.fragments import Fragments, trace_from_own_frame

TORCH = "2.16"


class Patch(NamedTuple):
    owner: Any
    name: str
    replacement: Callable[..., Any]  # takes the stock function first
    reason: str


PATCHES = {
    "plain fakes": Patch(
        meta_utils, "is_traceable_wrapper_subclass", origins.hides_dtensor, "Fake a DTensor as its global tensor."
    ),
    "views": Patch(
        meta_utils.MetaTensorDescriber, "describe_tensor", origins.describe_globally, "Inputs alias as on one device."
    ),
    "no local guards": Patch(
        builder.VariableBuilder, "wrap_tensor", inputs.wrap_tensor, "Stock guards differ by rank and miss the shape."
    ),
    "inputs": Patch(
        builder, "wrap_to_fake_tensor_and_record", guards.record_input, "Note and guard each input's placements."
    ),
    "intermediates": Patch(
        builder, "construct_tensor_variable", origins.record_result, "Note which results are DTensors."
    ),
    "type": Patch(variables.TensorVariable, "python_type", dtensor.python_type, "For isinstance(x, DTensor)."),
    "parameter type": Patch(
        builtin, "is_traceable_wrapper_subclass", dtensor.is_subclass, "For isinstance(x, Parameter) on a DTensor."
    ),
    "attributes": Patch(variables.TensorVariable, "dynamic_getattr", dtensor.get_attribute, "For x.placements."),
    "hasattr": Patch(
        variables.TensorVariable, "call_obj_hasattr", dtensor.has_attribute, "For hasattr(x, 'to_local')."
    ),
    "methods": Patch(variables.TensorVariable, "call_method", dtensor.call_method, "For x.redistribute(...)."),
    "from_local": Patch(
        variables.TorchInGraphFunctionVariable, "call_function", dtensor.call_function, "For from_local."
    ),
    "functions": Patch(
        variables.UserFunctionVariable, "call_function", dtensor.call_function, "For constrain and the factories."
    ),
    "optimizers": Patch(
        InstructionTranslatorBase, "call_function", optimizers.call_function, "Trace torch.optim without graph breaks."
    ),
    "learning rates": Patch(
        builder.VariableBuilder, "wrap_literal", optimizers.wrap_literal, "A schedule must not recompile the step."
    ),
    "data": Patch(
        variables.TensorVariable.tp_getset["data"], "setter", dtensor.set_data, "A graph cannot rebind a shard."
    ),
    "retain_grad": Patch(
        variables.TensorVariable, "method_attr_retain_grad", dtensor.retain_grad, "A break would hide earlier uses."
    ),
    "regions": Patch(
        InvokeSubgraphHigherOrderVariable, "call_function", dtensor.inline_region, "A reused region loses gradients."
    ),
    "wide gradients": Patch(builder, "safe_has_grad", inputs.forget_gradient, "For x.grad_dtype."),
    "pending shards": Patch(
        frontend_utils, "_resolve_input_async_collectives", inputs.keep_pending_shards, "For async_op=True."
    ),
    "gradients": Patch(
        AOTDispatchAutograd, "process_runtime_tangent", aot.process_tangent, "Let DTensor gradients in."
    ),
}

# What Dynamo leaves to eager would run on stock DTensor, which may refuse it.
DYNAMO_CONFIG = {
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "trace_autograd_ops": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # Python's side effects happen once, as without it
    "allow_rnn": True,
    # By default Dynamo assumes that these facts do not change.
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
}


def _deferred_logging() -> dict[str, Any]:
    """The setting that prints Hugging Face's one-time messages after the graph, in place of breaking it."""
    added = {vars(logging.Logger).get(name) for name in ("warning_once", "info_once")} - {None}
    return {"reorderable_logging_functions": torch._dynamo.config.reorderable_logging_functions | added}


@functools.cache
def install(spmd: Callable, spmd_eager: Callable) -> None:
    """The lasting changes, all inert for other backends. `torch.compile` offers a backend none of these hooks."""
    check_version(torch.__version__)

    def is_ours(compiler: Any) -> bool:
        while compiler and compiler is not spmd and compiler is not spmd_eager:
            compiler = getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None)
        return bool(compiler)

    def compile_frame(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with (
            _applied()
            if is_ours(signature.bind(*args, **kwargs).arguments["compiler_fn"])
            else contextlib.nullcontext()
        ):
            return stock(*args, **kwargs)

    def context_of_calls(wrapper: Any) -> Callable[[], Any]:
        return (lambda: fragments) if is_ours(wrapper) else contextlib.nullcontext

    def initialize_module(stock: Callable[[Any], None], module: Any) -> None:
        stock(module)
        if is_ours(module.dynamo_ctx.callback):
            trace_from_own_frame(module)

    fragments = Fragments(spmd_eager, is_ours)
    signature = inspect.signature(convert_frame._compile)
    convert_frame._compile = _around(compile_frame, convert_frame._compile)
    vars(checkpoint.__wrapped__)["__dynamo_disable"] = fragments.checkpoint  # what its decorator calls
    WrapBackendDebug.backend_ctx_ctor = property(context_of_calls)
    OptimizedModule._initialize = _around(initialize_module, OptimizedModule._initialize)


def check_version(version: str) -> None:
    if not version.startswith(f"{TORCH}."):
        raise SpmdError(f"spmd-compiler relies on torch's internals and is tested with torch {TORCH}, not {version}")


@contextlib.contextmanager
def _applied() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(DYNAMO_CONFIG | _deferred_logging()))
        for owner, name, replacement, _ in PATCHES.values():
            stack.enter_context(mock.patch.object(owner, name, _around(replacement, getattr(owner, name))))
        forget_methods = builder.VariableBuilder._type_dispatch_impl.cache_clear  # Dynamo keeps a table of them
        forget_methods()
        stack.callback(forget_methods)
        try:
            yield
        except TorchDynamoException as error:
            # Past its recompile limit Dynamo would switch itself off, and so leave the function to stock DTensor.
            if error.frame_exec_strategy and error.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY:
                error.frame_exec_strategy = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT)
            raise


def _around(replacement: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:  # a function, so that it binds as a method
        return replacement(stock, *args, **kwargs)

    set_code_exec_strategy(patched.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))  # never trace it
    return patched
