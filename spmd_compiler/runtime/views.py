"""Views that have left a graph."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler.errors import SpmdError
from spmd_compiler.mesh import Placed


class ReadOnlyView(DTensor):
    """A copy, because no DTensor could share the base's storage. It refuses writes, and so do its own views."""

    __slots__ = ()
    made_at: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = dict(zip((formal.name for formal in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for formal in func._schema.arguments:
            if formal.alias_info and formal.alias_info.is_write:
                for x in pytree.tree_leaves(given.get(formal.name)):
                    if isinstance(x, ReadOnlyView):
                        raise lost_write(x.made_at)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.is_view and isinstance(args[0], ReadOnlyView):
            pytree.tree_map_only(DTensor, lambda x: read_only(x, args[0].made_at), result)
        return result


def read_only(x: Any, made_at: str) -> torch.Tensor:
    x.__class__, x.made_at = ReadOnlyView, made_at
    return x


def with_placed_gradient(base: DTensor) -> DTensor:
    """Eager autograd takes the gradient back through a true view, and must bring it in the base's placements."""
    if not base.requires_grad:
        return base
    alias, placements = torch.ops.aten.alias(base), Placed.of(base).settled().placements
    if alias.requires_grad:
        alias.register_hook(
            lambda grad: grad.redistribute(placements=placements) if isinstance(grad, DTensor) else grad
        )
    return alias


def lost_write(made_at: str) -> SpmdError:
    return SpmdError(
        f"The view made at {made_at} cuts across the shards of its base, so it left the compiled graph as a copy, and "
        "a write to it would not reach the base. Write to it in the function that makes it, or to a clone() of it."
    )
