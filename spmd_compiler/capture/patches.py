"""Every change that is made to torch, with its reason.

Beside these, capture sets fields of objects that belong to one compilation of ours: the fake tensor converter's
`export` (optimizers.py), the `fw_metadata` (aot.py, inductor.py), its node's `saved_tensors` (results.py), and the
`speculation_log` (recordings.py).
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import convert_frame, variables
from torch._dynamo.eval_frame import OptimizedModule, set_code_exec_strategy
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import builder, builtin, ctx_manager
from torch._dynamo.variables.invoke_subgraph import InvokeSubgraphHigherOrderVariable
from torch._functorch import partitioners
from torch._functorch._aot_autograd import frontend_utils
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd
from torch._subclasses import meta_utils
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.garbage import collecting_rarely
from spmd_compiler.capture import aot, dtensor, guards, inputs, layers, optimizers, origins, recordings
from spmd_compiler.capture.fragments import Fragments, trace_from_own_frame
from spmd_compiler.capture.graph import compile_graph
from spmd_compiler.capture.kernels import autocast_on_cpu
from spmd_compiler.capture.naming import place_of
from spmd_compiler.runtime import progress
from spmd_compiler.runtime.agreement import rehearse

TORCH = "2.16"


class Patch(NamedTuple):
    owners: Any  # one, or a tuple
    name: str
    replacement: Callable[..., Any]  # takes the stock function first
    reason: str


# These hold only while Dynamo, under its lock, converts a frame for one of our backends.
PATCHES = {
    "plain fakes": Patch(
        meta_utils, "is_traceable_wrapper_subclass", origins.hides_dtensor, "Fake a DTensor as its global tensor."
    ),
    "views": Patch(
        meta_utils.MetaTensorDescriber, "describe_tensor", origins.describe_globally, "Inputs alias as on one device."
    ),
    "tensors": Patch(
        builder.VariableBuilder, "wrap_tensor", inputs.wrap_tensor, "Guard global shapes, and note leaves."
    ),
    "no local guards": Patch(builder, "is_traceable_wrapper_subclass", guards.has_local_guards, "They differ by rank."),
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
    "attributes": Patch(
        variables.TensorVariable, "tp_getattro_impl", dtensor.get_attribute, "For x.placements, x.is_leaf."
    ),
    "hasattr": Patch(
        variables.TensorVariable, "call_obj_hasattr", dtensor.has_attribute, "For hasattr(x, 'to_local')."
    ),
    "methods": Patch(variables.TensorVariable, "call_method", dtensor.call_method, "For x.redistribute(...)."),
    "functions": Patch(
        (variables.TorchInGraphFunctionVariable, variables.UserFunctionVariable),
        "call_function",
        dtensor.call_function,
        "For from_local, constrain and the factories.",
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
    "regions": Patch(
        InvokeSubgraphHigherOrderVariable, "call_function", dtensor.inline_region, "A reused region loses gradients."
    ),
    "layers": Patch(
        variables.UnspecializedNNModuleVariable, "call_function", layers.call_module, "Trace alike layers once."
    ),
    "sources": Patch(builder.VariableBuilder, "__call__", recordings.note_source, "Note what a layer has read."),
    "mutations": Patch(SideEffects, "mutation", recordings.note_mutation, "And what it has changed."),
    "wide gradients": Patch(builder, "safe_has_grad", inputs.forget_gradient, "For x.grad_dtype."),
    "pending shards": Patch(
        frontend_utils, "_resolve_input_async_collectives", inputs.keep_pending_shards, "For async_op=True."
    ),
    "gradients": Patch(
        AOTDispatchAutograd, "process_runtime_tangent", aot.process_tangent, "Let DTensor gradients in."
    ),
    "draws": Patch(partitioners, "choose_saved_values_set", aot.choose_saved, "Save all draws, and no micro-batch."),
}
WHILE_PLANNING = [Patch(ctx_manager.AutocastModeVariable, "create", autocast_on_cpu, "There may be no GPU here.")]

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


def claim[Backend: Callable[..., Any]](backend: Backend) -> Backend:
    """Makes `backend` one of ours."""
    vars(backend)["_dynamo_backend_init"] = _install
    return backend


@functools.cache
def _install() -> Fragments:
    """The lasting changes, all inert for other backends. `torch.compile` offers a backend none of these hooks."""
    check_version(torch.__version__)

    def is_ours(compiler: Any) -> bool:
        while compiler and getattr(compiler, "__dict__", {}).get("_dynamo_backend_init") is not _install:
            compiler = getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None)
        return bool(compiler)

    def compile_frame(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not is_ours(given["compiler_fn"]):
            return stock(*args, **kwargs)
        with progress.compiling(place_of(given["code"])), _converting():
            return stock(*args, **kwargs)

    def initialize_module(stock: Callable[[Any], None], module: Any) -> None:
        stock(module)
        if is_ours(module.dynamo_ctx.callback):
            trace_from_own_frame(module)

    def one_op(module: Any, inputs: list[Any]) -> Callable[..., Any]:
        return compile_graph(module, inputs, {}, None, use_inductor=False)

    fragments, signature = Fragments(claim(one_op), is_ours), inspect.signature(convert_frame._compile)
    for owner, name, replacement, _ in (
        Patch(convert_frame, "_compile", compile_frame, "Apply the patches above."),
        Patch(OptimizedModule, "_initialize", initialize_module, "Trace a forward that another backend gave up on."),
        Patch(DTensor, "set_", fragments.set_, "It bypasses __torch_function__."),
        Patch(PipelineStage, "_forward_metadata_inference", rehearse, "It runs on uninitialised inputs."),
    ):
        setattr(owner, name, _around(replacement, getattr(owner, name)))
    # During a call, `fragments` is DTensor's `__torch_function__`, and gets Dynamo back inside an untraced checkpoint.
    WrapBackendDebug.backend_ctx_ctor = property(
        lambda x: (lambda: fragments) if is_ours(x) else contextlib.nullcontext
    )
    vars(checkpoint.__wrapped__)["__dynamo_disable"] = fragments.checkpoint  # what its decorator calls
    return fragments


def partitioning_eager_code() -> contextlib.AbstractContextManager:
    """Within the block, ops on DTensors run as those do that Dynamo leaves to eager in a compiled call."""
    return _install()


def check_version(version: str) -> None:
    if not version.startswith(f"{TORCH}."):
        raise SpmdError(f"spmd-compiler relies on torch's internals and is tested with torch {TORCH}, not {version}")


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owners, name, replacement, _ in patches:
            for owner in owners if isinstance(owners, tuple) else [owners]:
                stack.enter_context(mock.patch.object(owner, name, _around(replacement, getattr(owner, name))))
        yield


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(DYNAMO_CONFIG | _deferred_logging()))
        stack.enter_context(applied(PATCHES.values()))
        stack.enter_context(collecting_rarely())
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
