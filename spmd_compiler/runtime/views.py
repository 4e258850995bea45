"""Views that have left a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.runtime.boundary import shard_of
from spmd_compiler.sharding.mesh import Placed, gathered, redistributed

Steps = tuple[tuple[Callable[..., Any], tuple, dict[str, Any]], ...]  # each takes the result of the last


class CopiedView(DTensor):
    """A copy, because no DTensor could share the base's storage.

    Compiled code takes the view of the base again. For eager code the copy is renewed once the base has changed, and
    refuses writes.
    """

    __slots__ = ()
    made_at: str
    base: DTensor
    steps: Steps | None  # None: they are not known
    shard_of_base: Tensor  # it tells whether the base has been given other memory since
    version_of_base: int

    def can_be_replayed(self) -> bool:
        """Not if autograd knows this very tensor."""
        has_identity = self.requires_grad and (self.is_leaf or self.retains_grad or bool(self._backward_hooks))
        return self.steps is not None and not has_identity and self.base._local_tensor is self.shard_of_base

    @torch.compiler.disable
    def renewed(self) -> CopiedView:
        if self.version_of_base != _version(self.base) and self.base._local_tensor is self.shard_of_base:
            if self.steps is None:
                raise lost_write(self.made_at)
            with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
                whole = replay(gathered(self.base), self.steps).detach()
                self._local_tensor = shard_of(whole, Placed.of(self))  # type: ignore[misc]
            self.version_of_base = _version(self.base)  # type: ignore[misc]
        return self

    def to_local(self, **kwargs: Any) -> Tensor:
        return DTensor.to_local(self.renewed(), **kwargs)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return DTensor.redistribute(self.renewed(), *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = dict(zip((formal.name for formal in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for formal in func._schema.arguments:
            for x in pytree.tree_leaves(given.get(formal.name)):
                if isinstance(x, CopiedView) and formal.alias_info and formal.alias_info.is_write:
                    raise lost_write(x.made_at)
                if isinstance(x, CopiedView):
                    x.renewed()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.is_view and isinstance(view := args[0], CopiedView):
            step = (func, tuple(args[1:]), kwargs or {})
            parts = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
            for index, part in parts:
                further: Steps = (step,) if index is None else (step, (_select, (index,), {}))
                copied_view(part, view.base, view.steps and view.steps + further, view.made_at)
        return result


def _select(parts: Any, index: int) -> Tensor:
    return parts[index]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def copied_view(x: Any, base: DTensor, steps: Steps | None, made_at: str) -> Tensor:
    x.__class__ = CopiedView
    x.base, x.steps, x.made_at = base, steps, made_at
    x.shard_of_base, x.version_of_base = base._local_tensor, _version(base)
    return x


def replay(x: Any, steps: Steps) -> Any:
    with torch.enable_grad():
        for function, args, kwargs in steps:
            x = function(x, *args, **kwargs)
    return x


def with_placed_gradient(base: Tensor) -> Tensor:
    """Eager autograd takes the gradient back through a true view, and must bring it in the base's placements."""
    if not (base.requires_grad and isinstance(base, DTensor)):
        return base
    alias, placed = torch.ops.aten.alias(base), Placed.of(base).settled()
    if alias.requires_grad:
        alias.register_hook(lambda grad: redistributed(grad, placed) if isinstance(grad, DTensor) else grad)
    return alias


def lost_write(made_at: str) -> SpmdError:
    return SpmdError(
        f"The view made at {made_at} cuts across the shards of its base, so it left the compiled graph as a copy, and "
        "this write would not reach the base and the view alike. Write inside a compiled function, or to a clone()."
    )
