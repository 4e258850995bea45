"""Keeps `backward()`, the optimizer and `zero_grad` in the graph."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented


def call_function(stock: Callable[..., Any], tx: Any, function: Any, args: list, kwargs: dict) -> Any:
    """torch.optim breaks the graph around `step`, and hides `_init_group` and `zero_grad` from Dynamo."""
    function = function.realize()
    if tx.f_code.co_name == "_use_grad" and getattr(function, "value", None) is torch._dynamo.graph_break:
        return tx.push(variables.ConstantVariable.create(None))
    owner = vars(function).get("obj") or vars(function).get("im_self")
    if isinstance(owner and owner.realize(), variables.OptimizerVariable):
        name = _method_name(function)
        if name in ("_init_group", "zero_grad"):
            function = variables.UserFunctionVariable(inspect.unwrap(getattr(type(owner.realize().value), name)))
            args = [owner, *args]
    return stock(tx, function, args, kwargs)


def _method_name(method: Any) -> str | None:
    fields = vars(method)
    return fields.get("name") or fields.get("method_name") or method.get_function().__name__


def break_for_hooks(tx: Any) -> None:
    """A traced `backward()` would skip the hooks that were put on a parameter outside the graph."""
    for argument in tx.output.graphargs:
        x = argument.example
        if isinstance(x, torch.Tensor) and (x._backward_hooks or x._post_accumulate_grad_hooks):
            explanation = "An input has a gradient hook, which only eager or compiled autograd runs."
            unimplemented(gb_type="backward() with hooks", context=argument.source.name, explanation=explanation, hints=[])
