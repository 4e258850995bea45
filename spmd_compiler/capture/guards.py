"""Guards a DTensor by its global shape and placements, so that all ranks recompile on the same calls."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch._dynamo import compiled_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder
from torch._guards import Guard
from torch.distributed.tensor import DTensor

from spmd_compiler.capture import origins


def wrap_tensor(stock: Callable[..., Any], self: Any, x: Any) -> Any:
    if not isinstance(x, DTensor):
        return stock(self, x)
    is_subclass = builder.is_traceable_wrapper_subclass

    def all_but_last_question(value: Any) -> bool:
        """Once `x` is a graph input, the only question left is whether to guard its local tensor."""
        return is_subclass(value) and not (value is x and x in self.tx.output.side_effects)

    with mock.patch.object(builder, "is_traceable_wrapper_subclass", all_but_last_question):
        variable = stock(self, x)
    in_list = getattr(getattr(self.source, "base", None), "local_name", None) == "inputs"
    if not (in_list and compiled_autograd.in_compiled_autograd_region):  # there, stock Dynamo guards the whole tensor
        self.install_guards(GuardBuilder.TENSOR_MATCH)
    return variable


def record_input(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    fake = stock(x, *args, **kwargs)
    if isinstance(x, DTensor) and fake is not x:
        origins.record_dtensor(fake, x)
        install_guard(AttrSource(kwargs["source"], "_spec").make_guard(PLACEMENTS_MATCH))
    return fake


def PLACEMENTS_MATCH(guards: GuardBuilder, guard: Guard) -> None:
    """Dynamo reports a guard by its function's name."""
    spec = guards.get(guard)
    mesh, placements, order = spec.mesh, spec.placements, spec.shard_order

    def matches(other: Any) -> bool:
        return other is spec or (other.placements == placements and other.mesh == mesh and other.shard_order == order)

    guards.get_guard_manager(guard).add_lambda_guard(
        matches, [f"{guard.name}.placements == {placements}"], guard.user_stack
    )
