"""Traces `backward()` and `autograd.grad` only where a graph can do all that autograd would, and guards that."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._dynamo.exc import Unsupported, unimplemented
from torch._dynamo.variables import RemovableHandleVariable
from torch._dynamo.variables.base import Method
from torch.utils.hooks import RemovableHandle

from spmd_compiler.capture import guards
from spmd_compiler.capture.origins import example
from spmd_compiler.capture.recordings import require_full_trace

_HAS_HOOKS = "_spmd_has_hooks"  # on a fake: they were registered in this trace


def before_differentiating(tx: Any, function: Callable[..., Any], args: list, kwargs: dict) -> None:
    """A traced backward pass sees only its own graph, and would silently skip what autograd has outside it."""
    accumulates = function is Tensor.backward
    again = dict(zip(inspect.signature(function).parameters, args, strict=False), **kwargs).get("create_graph")
    if again is not None and again.as_python_constant():
        require_full_trace(tx)
    guarded = vars(tx.output).setdefault("_spmd_autograd_guards", set())
    for source, x, variable in guards.inputs_of(tx):
        if not x.requires_grad:
            continue
        if hasattr(example(variable.as_proxy().node), _HAS_HOOKS) or _has_hooks(x) or _has_accumulator_hooks(x):
            _leave_to_autograd(source, "has a gradient hook")
        if accumulates and not x.is_leaf:
            _leave_to_autograd(source, "was computed outside this graph")
        if source not in guarded:  # `backward` comes here again as `grad`, and so does each further batch
            guarded.add(source)
            guards.require(source, _same_autograd_state(x), "has no new hook, grad_fn or grad_dtype")


def record_leaf(builder: Any, x: Tensor, variable: Any) -> None:
    """A traced `backward()` would pass over the tensors that Dynamo holds by address, as an optimizer makes it do."""
    if x.requires_grad and x.is_leaf and builder.source not in builder.tx.output.input_source_to_var:
        builder.tx.output.leaf_var_creation_order.append(variable)


def register_hook(register: Callable[[], Any], variable: Any) -> Any:
    if variable.source:
        setattr(example(variable.as_proxy().node), _HAS_HOOKS, True)
    try:
        handle = register()
    except Unsupported:
        observe_gradient(variable)
        raise
    return _HandleInGraph(handle.mutation_type) if getattr(handle, "idx", 0) is None else handle


class _HandleInGraph(RemovableHandleVariable):
    """A hook on an intermediate becomes a node, which Dynamo cannot take out again."""

    def remove(self, *_: Any) -> None:
        _leave_frame_to_autograd("a hook that is removed", "Only eager autograd can remove it.")

    tp_methods: ClassVar = {"remove": Method(remove)}


def before_reading(variable: Any, name: str) -> None:
    if name == "retain_grad":
        observe_gradient(variable)
    if name in ("is_leaf", "grad_fn") and variable.source and variable.requires_grad:
        is_leaf = not variable.has_grad_fn
        guards.require(variable.source, lambda x: x.is_leaf == is_leaf, "is a leaf or not, as before")


def observe_gradient(variable: Any) -> None:
    """The graph must break here. Autograd could not see the uses that the intermediate has had inside it."""
    node = variable.as_proxy().node
    if not variable.source and node.users and example(node).requires_grad:
        _leave_frame_to_autograd("the gradient of a used intermediate", "Register the hook where the tensor is made.")


def _leave_frame_to_autograd(what: str, explanation: str) -> None:
    unimplemented(
        gb_type=what,
        context="",
        explanation=explanation,
        hints=[],
        skip_frame=True,
        preserve_skip_frame_after_inline=True,
    )


def accumulate_in_own_dtype(x: Tensor, gradient: Tensor | None) -> None:
    """Dynamo's own accumulation ignores `grad_dtype`."""
    if gradient is not None and x.grad is None:
        x.grad = torch.empty_like(x, dtype=gradient.dtype).copy_(gradient)
    elif gradient is not None:
        x.grad.add_(gradient)


def _has_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks or x.retains_grad)


def _has_accumulator_hooks(x: Tensor) -> bool:
    """A node does not list its hooks, but the handle of a new one leads to the others."""
    if not x.is_leaf:
        return False
    next_id = RemovableHandle.next_id
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(x).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        found = len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2
    RemovableHandle.next_id = next_id
    return found


def _same_autograd_state(traced: Tensor) -> Callable[[Tensor], bool]:
    is_leaf = traced.is_leaf
    grad_dtype = traced.grad_dtype if is_leaf else None
    handles = RemovableHandle.next_id  # while no hook at all is made, the slow question need not be asked

    def holds(x: Tensor) -> bool:
        nonlocal handles
        if not x.requires_grad or x.is_leaf != is_leaf or _has_hooks(x) or (is_leaf and x.grad_dtype != grad_dtype):
            return False
        if handles != RemovableHandle.next_id and _has_accumulator_hooks(x):
            return False
        handles = RemovableHandle.next_id
        return True

    return holds


def _leave_to_autograd(source: Any, reason: str) -> None:
    explanation = f"An input {reason}, which only eager or compiled autograd can follow."
    unimplemented(gb_type="backward() beyond the graph", context=source.name, explanation=explanation, hints=[])
