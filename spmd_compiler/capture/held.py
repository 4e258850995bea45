"""Optimizer state that only repeated updates touch. It goes around Dynamo and AOTAutograd, straight to the `Program`.

It is three quarters of a step's inputs, and each would cost them milliseconds. One guard covers all of it.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.source import AttrSource, ConstDictKeySource, DictGetItemSource
from torch._dynamo.variables.base import VariableTracker
from torch.distributed.tensor import DTensor

from spmd_compiler.capture import guards
from spmd_compiler.capture.naming import path_of
from spmd_compiler.capture.optimizer_state import with_gradients
from spmd_compiler.capture.recordings import HOLDING, Variable, ledger_of, may_repeat
from spmd_compiler.runtime.boundary import has_plain_shard


class Place(NamedTuple):
    """Where an optimizer keeps a tensor."""

    optimizer: Callable[[], Any]  # a weak reference
    position: int  # of its parameter, in the optimizer's state
    key: str
    name: str


def fill_lists(tx: Any, traced: Variable, group: Variable, lists: Sequence[Variable]) -> Variable | None:
    """torch's `_init_group`, run on the real objects. The state in the lists is not looked at yet."""
    optimizer, init_group = traced.value, inspect.unwrap(type(traced.value)._init_group)
    is_stock = init_group.__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.SGD)
    if not (is_stock and group.source and may_repeat(tx, HOLDING)) or optimizer.state in tx.output.side_effects:
        return None  # SGD's step goes on to use the state itself
    real = tx.output.resolve_source_value(group.source)
    trained = list(with_gradients(tx, group, real))
    source, positions = AttrSource(traced.source, "state"), {id(p): at for at, p in enumerate(optimizer.state)}
    places, known = ledger_of(tx.output).places, dict[int, Variable]()
    before, stand_ins = [each.value.grad for each in trained], [each.value.detach() for each in trained]
    for each, stand_in in zip(trained, stand_ins, strict=True):
        known |= {id(each.value): each.variable, id(stand_in): each.gradient}
        position = positions.get(id(each.value), -1)
        own = DictGetItemSource(source, ConstDictKeySource(source, position))
        for key, x in optimizer.state.get(each.value, {}).items():
            known[id(x)] = variables.LazyVariableTracker.create(x, at := DictGetItemSource(own, key), tx=tx)
            places[id(x)] = Place(weakref.ref(optimizer), position, key, "".join(path_of(at)))
    filled: list[list] = [[] for _ in lists]
    try:
        for each, stand_in in zip(trained, stand_ins, strict=True):
            each.value.grad = stand_in
        result = init_group(optimizer, real | {"params": [each.value for each in trained]}, *filled)
    finally:
        for each, gradient in zip(trained, before, strict=True):
            each.value.grad = gradient
    if not all(x is None or id(x) in known for each in filled for x in each):
        return None
    for variable, values in zip(lists, filled, strict=True):
        variable.items += [variables.ConstantVariable.create(None) if x is None else known[id(x)] for x in values]
    tx.output.guard_on_key_order.add(source)
    if ledger_of(tx.output).known.setdefault(id(optimizer), filled) is filled:
        guards.require(traced.source, _has_same_state(), "has the same parameters, with state of the same kinds")
    return VariableTracker.build(tx, result)


def unread_state(tx: Any, x: Variable) -> Tensor | None:
    """The real tensor, if `x` is one from `fill_lists` that is no input of the graph."""
    if not isinstance(x, variables.LazyVariableTracker) or x.is_realized():
        return None
    value = x.peek_value()
    is_plain = type(value) is Tensor or (type(value) is DTensor and has_plain_shard(value))
    is_free = is_plain and not value.requires_grad and value not in tx.output.side_effects
    return value if is_free and id(value) in ledger_of(tx.output).places else None


def hold(tx: Any, x: Tensor) -> tuple[int]:
    """What stands for it among the arguments of a repeated call."""
    ledger = ledger_of(tx.output)
    return (ledger.held.setdefault(ledger.places[id(x)], len(ledger.held)),)


def kind_of_state(x: Any) -> Any:
    if type(x) is DTensor:
        return x._spec, x.requires_grad, has_plain_shard(x)
    return (type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else type(x)


def fetch(places: Sequence[Place]) -> list[Tensor]:
    states = {optimizer: list(optimizer().state.values()) for optimizer in {place.optimizer for place in places}}
    return [states[optimizer][position][key] for optimizer, position, key, _ in places]


def _has_same_state() -> Callable[[Any], bool]:
    """As on its first call, which Dynamo makes once the trace has ended and has made all state."""
    first: dict[None, Any] = {}

    def facts(optimizer: torch.optim.Optimizer) -> Any:
        parameters = [list(map(id, each)) for each in (optimizer.state, *(g["params"] for g in optimizer.param_groups))]
        with torch._C.DisableTorchFunctionSubclass():
            kinds = [(key, kind_of_state(x)) for state in optimizer.state.values() for key, x in state.items()]
        return id(optimizer), parameters, kinds

    return lambda optimizer: first.setdefault(None, now := facts(optimizer)) == now
