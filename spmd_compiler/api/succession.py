"""Hands all that belongs to a module's tensor, and all that refers to it, over to the tensor that replaces it.

A Parameter cannot become a DTensor in place: DTensor has slots, so neither `swap_tensors` nor an assignment to
`__class__` accepts the pair. The references to the old object are redirected instead.
"""

import gc
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from spmd_compiler.api.optimizers import distribute_state
from spmd_compiler.api.tensors import from_first_rank
from spmd_compiler.sharding.mesh import Placed


class Succession:
    """At the end of its block, whatever still holds a replaced tensor gets the new one."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self.replaced: list[tuple[weakref.ref[Tensor], Tensor]] = []  # weak, so that whole tensors can be freed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        held = tuple(old for reference, _ in self.replaced if (old := reference()) is not None)
        successors = {id(reference()): new for reference, new in self.replaced if reference() is not None}
        for holder in gc.get_referrers(*held) if held else ():
            _redirect(holder, successors)
        for old in held:
            if issubclass(type(old), nn.Parameter) and not hasattr(old, "__slots__"):
                old.__class__ = _Forwarding
                old.__dict__ = vars(successors[id(old)])
                _SUCCESSORS[id(old)] = successors[id(old)]
                weakref.finalize(old, _SUCCESSORS.pop, id(old))

    def parameter(self, old: nn.Parameter, values: DTensor) -> nn.Parameter:
        new = nn.Parameter(values, old.requires_grad)
        if old._has_grad_dtype_override:
            new.grad_dtype = old.grad_dtype
        if old.grad is not None and not old.grad.is_meta:
            new.grad = old.grad if isinstance(old.grad, DTensor) else from_first_rank(old.grad, Placed.of(new))
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(old, hooks) is not None:
                setattr(new, hooks, getattr(old, hooks))  # the same dict, from which the handles remove
        for optimizer in self.optimizers:
            distribute_state(optimizer, old, new)
        return self._succeed(old, new)

    def buffer(self, old: Tensor, values: Tensor) -> Tensor:
        if old.is_meta or type(old) is not Tensor or old.layout != torch.strided:
            return old if values is old else self._succeed(old, values)
        old.data = values
        return old

    def _succeed(self, old: Tensor, new: Tensor) -> Tensor:
        vars(new).update(vars(old) | vars(new))
        self.replaced.append((weakref.ref(old), new))
        return new


def _redirect(holder: Any, successors: Mapping[int, Tensor]) -> None:
    def current(x: Any) -> Any:
        return successors.get(id(x), x)

    if isinstance(holder, list):
        holder[:] = map(current, holder)
    elif isinstance(holder, dict):
        if "__module__" in holder:  # a class's namespace, whose entries the interpreter caches
            return
        entries = {current(key): current(value) for key, value in holder.items()}
        if any(id(key) in successors for key in holder):
            holder.clear()
        holder.update(entries)
    elif isinstance(holder, set):
        members = [current(x) for x in holder]
        holder.clear()
        holder.update(members)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = current(holder.cell_contents)
    elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
        _redirect(attributes, successors)


_SUCCESSORS: dict[int, Tensor] = {}  # by the id of a `_Forwarding`


class _Forwarding(nn.Parameter):
    """A replaced parameter, for tuples and local variables, which cannot be redirected. Every use goes to the new."""

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        args, named = pytree.tree_map_only(_Forwarding, lambda x: _SUCCESSORS[id(x)], (args, kwargs or {}))
        return function(*args, **named)
