"""Keeps `backward()`, the optimizer and `zero_grad` in the graph."""

import inspect
import logging
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from spmd_compiler.capture.optimizer_state import create_state
from spmd_compiler.capture.origins import example

_HAS_HOOKS, _WAS_NUMBER = "_spmd_has_hooks", "_spmd_was_number"


def call_function(stock: Callable[..., Any], tx: Any, function: Any, args: list, kwargs: dict) -> Any:
    """torch.optim breaks the graph around `step`, and hides `_init_group`, `zero_grad` and its fused kernels."""
    function = function.realize()
    if tx.f_code.co_name == "_use_grad" and getattr(function, "value", None) is torch._dynamo.graph_break:
        return tx.push(variables.ConstantVariable.create(None))
    if getattr(raw := vars(function).get("fn") or vars(function).get("value"), "_wrapped_by_lr_sched", False) is True:
        optimizer = inspect.getclosurevars(raw).nonlocals["opt_ref"]()
        optimizer._opt_called = True  # all that a scheduler's wrapper does
        source = function.source.base
        owner = VariableTracker.build(
            tx, optimizer, source.base if getattr(source, "member", "") == "__dict__" else source
        )
        step = VariableTracker.build(tx, type(optimizer).step, AttrSource(TypeSource(owner.source), "step"))
        return stock(tx, step, [owner, *args], kwargs)
    if in_optimizer(tx) and getattr(raw, "__name__", "").startswith("_fused_") and _is_none(kwargs.get("found_inf")):
        unfused = tx.f_globals[raw.__name__.replace("_fused_", "_single_tensor_")]  # Inductor fuses it again
        return stock(tx, variables.UserFunctionVariable(unfused), args, kwargs)
    owner = vars(function).get("obj") or vars(function).get("im_self")
    if isinstance(owner and owner.realize(), variables.OptimizerVariable):
        name = _method_name(function)
        if name == "_init_group" and in_optimizer(tx) and not kwargs:
            create_state(tx, owner.realize(), len(args) - 1)
        if name in ("_init_group", "zero_grad"):
            function = variables.UserFunctionVariable(inspect.unwrap(getattr(type(owner.realize().value), name)))
            args = [owner, *args]
    return stock(tx, function, args, kwargs)


def _is_none(variable: Any) -> bool:
    return variable is not None and variable.is_constant_none()


def _method_name(method: Any) -> str | None:
    fields = vars(method)
    return fields.get("name") or fields.get("method_name") or method.get_function().__name__


def in_optimizer(tx: Any) -> bool:
    return tx.output.current_tx.f_code.co_filename.startswith(torch.optim.__path__[0])


def deferred_logging() -> dict[str, Any]:
    """Dynamo's setting that prints Hugging Face's one-time messages after the graph, in place of breaking it."""
    added = {vars(logging.Logger).get(name) for name in ("warning_once", "info_once")} - {None}
    return {"reorderable_logging_functions": torch._dynamo.config.reorderable_logging_functions | added}


def wrap_literal(stock: Callable[..., Any], builder: Any, value: Any) -> Any:
    """A number that a scheduler changes enters the graph as a tensor."""
    if type(value) is float and in_optimizer(builder.tx) and _is_scheduled(builder.tx, builder.source):
        with mock.patch.object(builder.tx.output.tracing_context.fake_mode.fake_tensor_converter, "export", True):
            number = builder.wrap_unspecialized_primitive(np.float64(value)).as_proxy()  # `export`: no guard on .item()
        del builder.tx.output.tracing_context.tensor_to_context[number.node.meta["grapharg"].example]  # nor later
        tensor = wrap_fx_proxy(builder.tx, builder.tx.output.create_proxy("call_method", "clone", (number,), {}))
        setattr(example(tensor.as_proxy().node), _WAS_NUMBER, True)
        return tensor
    return stock(builder, value)


def _is_scheduled(tx: Any, source: Any) -> bool:
    """The learning rate; and Adam's first beta, if a cyclic schedule has left its bounds in the group."""
    if re.search(r"param_groups.*\['betas'\]\[0\]$", source.name):
        group = tx.output.resolve_source_value(source.base.base)
        return "base_momentum" in group and (not group.get("foreach") or group.get("capturable", False))
    return bool(re.search(r"param_groups.*\['lr'\]$", source.name))


def was_number(fake: torch.Tensor) -> bool:
    return hasattr(fake, _WAS_NUMBER)


def record_leaf(stock: Callable[..., Any], builder: Any, x: torch.Tensor) -> Any:
    """A traced `backward()` would pass over the tensors that Dynamo holds by address, as an optimizer makes it do."""
    variable = stock(builder, x)
    if x.requires_grad and x.is_leaf:
        setattr(example(variable.as_proxy().node), _HAS_HOOKS, bool(x._backward_hooks or x._post_accumulate_grad_hooks))
        if builder.source not in builder.tx.output.input_source_to_var:
            builder.tx.output.leaf_var_creation_order.append(variable)
    return variable


def break_before_backward(tx: Any) -> None:
    """A traced `backward()` sees only its own graph, and would silently skip what autograd has outside it."""
    inputs = list(tx.output.input_source_to_var.values())
    for variable in (*tx.output.leaf_var_creation_order, *inputs):
        if getattr(example(variable.as_proxy().node), _HAS_HOOKS, False):
            _leave_to_autograd(variable, "has a gradient hook")
    for variable in inputs:
        if getattr(variable, "has_grad_fn", False) and variable.requires_grad:
            _leave_to_autograd(variable, "was computed outside this graph")


def _leave_to_autograd(variable: Any, reason: str) -> None:
    explanation = f"An input {reason}, which only eager or compiled autograd can follow."
    unimplemented(
        gb_type="backward() beyond the graph", context=str(variable.source), explanation=explanation, hints=[]
    )
