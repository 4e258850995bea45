"""Guards on a graph's inputs. Those on a DTensor are global, so that all ranks recompile on the same calls."""

import collections
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo import compiled_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, Source
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.capture import origins
from spmd_compiler.runtime.boundary import has_plain_shard
from spmd_compiler.runtime.views import CopiedView, lost_write


class Input(NamedTuple):
    source: Source
    value: Tensor  # on the call that is traced
    variable: Any


def inputs_of(tx: Any) -> list[Input]:
    """The tensors that the trace has read so far."""
    return vars(tx.output).setdefault("_spmd_inputs", [])


def take_inputs(tx: Any) -> list[Input]:
    """The trace may outlive the call, and must not keep its tensors alive."""
    return vars(tx.output).pop("_spmd_inputs", [])


def require(source: Source, holds: Callable[[Any], bool], description: str) -> None:
    def SPMD_MATCH(guards: GuardBuilder, guard: Guard) -> None:  # Dynamo reports a guard by its function's name
        guards.get_guard_manager(guard).add_lambda_guard(holds, [f"{guard.name} {description}"], guard.user_stack)

    install_guard(source.make_guard(SPMD_MATCH))


def has_local_guards(stock: Callable[[Any], bool], x: Any) -> bool:
    """Once a DTensor is a graph input, the only question left about its class is whether to guard its local tensor."""
    return stock(x) and not (isinstance(x, DTensor) and x in InstructionTranslator.current_tx().output.side_effects)


def guard_global_hooks(source: Source) -> None:
    """Dynamo does not guard what lives in torch's own modules. Any `source` will do."""
    module = torch.nn.modules.module
    tables = [vars(module)[f"_global_{way}_{when}hooks"] for way in ("forward", "backward") for when in ("", "pre_")]
    traced = [dict(table) for table in tables]
    require(source, lambda _: tables == traced, "meets the same global module hooks")


def wrap_dtensor(stock: Callable[..., Any], self: Any, x: DTensor) -> Any:
    variable = stock(self, x)
    in_list = getattr(getattr(self.source, "base", None), "local_name", None) == "inputs"
    if not (in_list and compiled_autograd.in_compiled_autograd_region):  # there, stock Dynamo guards the whole tensor
        self.install_guards(GuardBuilder.TENSOR_MATCH)
    return variable


def record_input(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    fake = stock(x, *args, **kwargs)
    if isinstance(x, DTensor) and fake is not x:
        origins.record_dtensor(fake, x)
        require(kwargs["source"], _placed_like(x), f"is placed as {x.placements}")
    return fake


def _placed_like(traced: DTensor) -> Callable[[Any], bool]:
    spec, is_plain = traced._spec, has_plain_shard(traced)

    def holds(x: Any) -> bool:
        if not isinstance(x, DTensor) or has_plain_shard(x) != is_plain:
            return False
        other = x._spec
        return other is spec or (
            other.placements == spec.placements and other.mesh == spec.mesh and other.shard_order == spec.shard_order
        )

    return holds


def memory_of(x: Tensor) -> Tensor:
    """The tensor that holds this rank's data."""
    x = x._local_tensor if isinstance(x, DTensor) else x
    return x.elem if type(x) is AsyncCollectiveTensor else x


def storage_address(x: Tensor) -> int:
    return torch._C._storage_address(memory_of(x))


def are_apart(tensors: list[Tensor], addresses: list[int]) -> bool:
    """Whether each of the tensors has a storage to itself, which is none of these."""
    own = set(map(storage_address, tensors))
    return len(own) == len(tensors) and own.isdisjoint(addresses)


def guard_sharing(inputs: list[Input], watched: Collection[int], held: Callable[[], list[Tensor]]) -> None:
    """Later calls must pass the inputs that share one of these storages as this one did, and no others."""
    inputs = [each for each in inputs if each.value.layout is torch.strided]
    addresses, offsets = [0] * len(inputs), [0] * len(inputs)

    def note(index: int, x: Any) -> bool:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            memory = memory_of(x)
            addresses[index] = torch._C._storage_address(memory)
            offsets[index] = memory.storage_offset()
        return True

    for index, each in enumerate(inputs):
        note(index, each.value)
        require(each.source, functools.partial(note, index), "is looked at")
    indices = [index for index, address in enumerate(addresses) if address in watched]

    def sharing() -> list[list[tuple[int, int]]]:
        if len(set(addresses)) == len(addresses):
            return []
        groups = collections.defaultdict(list)
        for index, address in enumerate(addresses):
            groups[address].append((index, offsets[index]))
        return [group for index in indices if len(group := groups[addresses[index]]) > 1]

    def SHARING_MATCH(guards: GuardBuilder, guard: Guard) -> None:
        description = ["the inputs that are written share memory as before"]
        guards.guard_manager.root.add_epilogue_lambda_guard(
            lambda _: sharing() == traced and are_apart(held(), addresses), description, None
        )

    traced = sharing()
    if indices:
        install_guard(inputs[indices[0]].source.make_guard(SHARING_MATCH))


def check_writes(written: list[tuple[str, Any]], read: list[Tensor], where: str) -> set[int]:
    """Refuses a write that would not reach everything that it reaches on one device. Returns the storages written."""
    by_storage = collections.defaultdict(list)
    for x in read:
        if isinstance(x, CopiedView) and any(x is each or x.base is each for _, each in written):
            raise lost_write(x.made_at)
        if x.layout is torch.strided:
            by_storage[storage_address(x)].append(x)
    written = [(name, x) for name, x in written if x is not None and x.layout is torch.strided]
    for name, x in written:
        for other in by_storage[storage_address(x)]:
            pair = [memory_of(x), memory_of(other)]
            is_unknown = other is not x and (isinstance(x, DTensor) or isinstance(other, DTensor))
            if is_unknown and all(map(Tensor.numel, pair)) and compute_overlapping_tensors(pair, symbolic=False):
                raise shared_storage(name, where)
    return {storage_address(x) for _, x in written}


def shared_storage(name: str, where: str) -> SpmdError:
    return SpmdError(
        f"{where} writes to {name}, which shares memory with another argument without being a view of the same "
        "DTensor. Pass one DTensor and take the views inside the function, or pass a clone."
    )
