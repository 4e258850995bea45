"""Keeps the optimizer and `zero_grad` in the graph, with the arithmetic that they have in eager."""

import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables.base import ValueMutationNew, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.optim.optimizer import _get_value

from spmd_compiler.capture import held
from spmd_compiler.capture.naming import path_of
from spmd_compiler.capture.optimizer_state import create_state
from spmd_compiler.capture.origins import example
from spmd_compiler.capture.recordings import Arguments, Recorder, Recording, may_repeat

_WAS_NUMBER = "_spmd_was_number"
_UPDATE = re.compile(r"_(?:single_tensor|multi_tensor|fused)_(\w+)")
_DIVIDE_BY_THE_RATE = ("adam", "adamax")  # in the form that Dynamo selects, which makes NaN of a rate of 0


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
    if in_optimizer(tx) and getattr(getattr(raw, "__code__", None), "co_name", "") == "maybe_fallback":
        # It would leave Adafactor and Adagrad to eager once their counters are on a GPU, for a foreach op's sake.
        inner = VariableTracker.build(tx, raw.__wrapped__, AttrSource(function.source, "__wrapped__"))
        return stock(tx, inner, args, kwargs)
    if in_optimizer(tx) and (update := _UPDATE.fullmatch(getattr(raw, "__name__", ""))):
        return _update(stock, tx, update[1], args, kwargs)
    if in_optimizer(tx) and raw is _get_value:
        return tx.push(args[0].call_method(tx, "double", [], {}))  # eager makes a Python float of the step count
    owner = vars(function).get("obj") or vars(function).get("im_self")
    if isinstance(owner and owner.realize(), variables.OptimizerVariable):
        name = _method_name(function)
        if name == "_init_group" and in_optimizer(tx) and not kwargs:
            if not vars(tx).get("_spmd_has_state"):  # once for all groups of this step()
                tx._spmd_has_state = True
                create_state(tx, owner.realize(), len(args) - 1)
            if (result := held.fill_lists(tx, owner.realize(), args[0].realize(), args[1:])) is not None:
                return tx.push(result)
        if name in ("_init_group", "zero_grad"):
            function = variables.UserFunctionVariable(inspect.unwrap(getattr(type(owner.realize().value), name)))
            args = [owner, *args]
    return stock(tx, function, args, kwargs)


def _update(stock: Callable[..., Any], tx: Any, name: str, args: list, kwargs: dict) -> Any:
    """Every form of an update is traced as the plain loop over tensors. Inductor fuses it again."""
    update = VariableTracker.build(tx, tx.f_globals[f"_single_tensor_{name}"])
    if name in _DIVIDE_BY_THE_RATE:
        kwargs = kwargs | {"capturable": variables.ConstantVariable.create(False)}
    if "found_inf" in kwargs and not kwargs["found_inf"].is_constant_none():
        return stock(tx, variables.UserFunctionVariable(_update_unless_overflowed), [update, *args], kwargs)
    lists = [each for each in args if each.items]
    if not may_repeat(tx) or any(len(each.items) != len(args[0].items) for each in lists):
        return stock(tx, update, args, kwargs)
    known: dict[Hashable, Recording | None] = {}
    for index in range(len(args[0].items)):
        row = [variables.ListVariable(each.items[index : index + 1], mutation_type=ValueMutationNew()) for each in args]
        _update_one(tx, update, row, kwargs, known)
        for whole, part in zip(args, row, strict=True):  # SGD puts in the buffers that it makes
            whole.items[index : index + 1] = part.items
    return tx.push(variables.ConstantVariable.create(None))


def _update_one(tx: Any, update: Any, row: list, kwargs: dict, known: dict[Hashable, Recording | None]) -> None:
    """Only the first parameter of each kind is traced."""
    items = [(x, held.unread_state(tx, x)) for each in row for x in each.items]
    kinds = tuple(None if state is None else held.kind_of_state(state) for _, state in items)
    key = kinds, Arguments(tx, [x.realize() for x, state in items if state is None]).key
    if recording := known.get(key):
        tensors = [
            x if state is None else held.hold(tx, state) for x, state in items if state is not None or x.is_tensor()
        ]
        if recording.repeat(tx, zip(recording.arguments.tensors, tensors, strict=True)) is not None:
            return
    for each in row:
        each.items[:] = [x.realize() for x in each.items]
    recorder = Recorder(tx)
    result = update.call_function(tx, row, kwargs)
    if key not in known:
        states = [example(x.as_proxy().node) for x, state in items if state is not None]
        known[key] = None if free_symbols(states) else recorder.finish(row, result)


def _update_unless_overflowed(update: Any, *lists: list, grad_scale: Any, found_inf: Any, **kwargs: Any) -> None:
    """What a fused kernel does for a GradScaler. The second list has the gradients, and the others are written."""
    for gradient in lists[1] if grad_scale is not None else ():
        gradient.div_(grad_scale.reshape([]))
    written = [lists[0], *lists[2:]]
    before = [[None if x is None else x.clone() for x in each] for each in written]
    update(*lists, grad_scale=None, found_inf=None, **kwargs)
    for new_values, old_values in zip(written, before, strict=True):
        for new, old in zip(new_values, old_values, strict=True):
            if new is not None:
                new.copy_(torch.where(found_inf.reshape([]) != 0, 0 if old is None else old, new))


def _method_name(method: Any) -> str | None:
    fields = vars(method)
    return fields.get("name") or fields.get("method_name") or method.get_function().__name__


def in_optimizer(tx: Any) -> bool:
    return tx.output.current_tx.f_code.co_filename.startswith(torch.optim.__path__[0])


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
    match path_of(source):
        case [*_, ".param_groups", _, "['betas']", "[0]"]:
            return "base_momentum" in tx.output.resolve_source_value(source.base.base)
        case [*_, ".param_groups", _, "['lr']"]:
            return True
    return False


def was_number(fake: torch.Tensor) -> bool:
    return hasattr(fake, _WAS_NUMBER)
