"""Remembers which of Dynamo's fake tensors stand for DTensors."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from spmd_compiler.base.errors import SpmdError, source_line
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Mesh, Placed


@dataclasses.dataclass
class Origin:
    """The fake is a DTensor, made by `node`. `placed` is known if the user chose it."""

    mesh: DeviceMesh
    node: fx.Node | None
    placed: Placed | None = None
    advised: Placed | None = None


@dataclasses.dataclass
class LocalShard:
    """The fake is a plain tensor that differs by rank, since it comes from this call of `to_local`."""

    node: fx.Node


_TAG, _TAGS = "_spmd_origin", "spmd_argument_tags"
_COPY_ONLY_METADATA = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # from their second argument


def tag_of(fake: Any) -> Any:
    return getattr(fake, _TAG, None)


def origin_of(fake: Any) -> Origin | None:
    tag = tag_of(fake)
    return tag if isinstance(tag, Origin) else None


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def graphs_in(module: fx.GraphModule) -> list[fx.Graph]:
    """Its own, and then those of the branches and repeated calls within it."""
    return [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]


def storage_of(x: Any) -> int | None:
    return torch._C._storage_address(x) if isinstance(x, torch.Tensor) and torch._C._has_storage(x) else None


def record_dtensor(fake: torch.Tensor, real: DTensor) -> None:
    setattr(fake, _TAG, Origin(real.device_mesh, None, Placed.of(real)))


def hides_dtensor(stock: Callable[[Any], bool], x: Any) -> bool:
    return not isinstance(x, DTensor) and stock(x)


def describe_globally(stock: Callable[..., Any], describer: Any, x: torch.Tensor, **kwargs: Any) -> Any:
    """A DTensor view reports its local storage offset, and claims to be a view even if it had to copy."""
    description = stock(describer, x, **kwargs)
    if description.grad is not None and description.grad.dtype != x.dtype:  # a fake would refuse it
        description = dataclasses.replace(description, grad=None)
    if not isinstance(x, DTensor):
        return description
    base = x._base if isinstance(x._base, DTensor) else None
    if base is not None and torch._C._is_alias_of(x._local_tensor, base._local_tensor):
        return dataclasses.replace(description, storage_offset=_global_offset(x, base))
    if base is None and not x.storage_offset():
        return description
    storage = dataclasses.replace(description.storage, id=describer.get_storage_id(x._local_tensor.untyped_storage()))
    return dataclasses.replace(description, storage_offset=0, storage=storage, is_view=False, base=None)


def _global_offset(view: DTensor, base: DTensor) -> int:
    """A view that shares storage starts at position 0 of every cut dim."""
    local, cut = base._local_tensor, {p.dim for p in base.placements if hasattr(p, "dim")}
    remaining, offset = view._local_tensor.storage_offset() - local.storage_offset(), 0
    for dim in sorted(set(range(base.ndim)) - cut, key=lambda dim: -base.stride(dim)):
        if base.shape[dim] > 1 and local.stride(dim):
            position, remaining = divmod(remaining, local.stride(dim))
            offset += position * base.stride(dim)
    return offset


def record_result(stock: Callable[..., Any], cls: Any, tx: Any, proxy: fx.Proxy, *args: Any, **kwargs: Any) -> Any:
    variable, node = stock(cls, tx, proxy, *args, **kwargs), proxy.node
    fake = example(node)
    if not hasattr(fake, _TAG):
        setattr(fake, _TAG, _infer(node))
    elif node.target == "copy_" and not origin_of(fake):  # how Dynamo traces an in-place collective
        source = getattr(example(node.args[1]), _TAG, None)
        setattr(fake, _TAG, source if isinstance(source, LocalShard) else None)
    return variable


def _infer(node: fx.Node) -> Origin | LocalShard | None:
    if node.target in (ops.constrain, ops.from_local):
        placed = ops.placed_at(node.args[-2])
        return Origin(placed.mesh, node, placed)
    if node.target is ops.to_local:
        return None if all(p.is_replicate() for p in ops.placed_at(node.args[1]).placements) else LocalShard(node)
    if node.target is operator.getitem and node.args[0].target is torch.autograd.grad:
        inputs = node.args[0].args[1] if len(node.args[0].args) > 1 else node.args[0].kwargs["inputs"]
        tag = getattr(example(inputs[node.args[1]] if isinstance(inputs, list | tuple) else inputs), _TAG, None)
        return Origin(tag.mesh, node, advised=tag.placed and tag.placed.settled()) if isinstance(tag, Origin) else tag
    if "c10d_functional" in str(node.target):
        return None
    tags = list(_argument_tags(node))
    shards = [tag for tag in tags if isinstance(tag, LocalShard)]
    meshes = list({id(tag.mesh): tag.mesh for tag in tags if isinstance(tag, Origin)}.values())
    if not meshes:
        return shards[0] if shards else None
    producer = node.args[0] if node.target is operator.getitem else node
    if shards and not isinstance(producer.target, torch._ops.HigherOrderOperator):
        raise SpmdError(
            f"At {source_line(node)}, a DTensor meets a value from the to_local() at {source_line(shards[0].node)}, "
            "which differs by rank. Make it a DTensor again with DTensor.from_local."
        )
    try:
        return Origin(meshes[0] if len(meshes) == 1 else Mesh.covering(meshes).device_mesh, node)
    except SpmdError as error:
        raise SpmdError(f"At {source_line(node)}, {error}") from None


def _argument_tags(node: fx.Node) -> Iterator[Any]:
    for argument in node.args[:1] if node.target in _COPY_ONLY_METADATA else node.all_input_nodes:
        value = example(argument)
        if isinstance(value, list | tuple):
            if _TAGS not in argument.meta:  # each of a foreach op's many results asks
                argument.meta[_TAGS] = list({_kind(tag): tag for tag in _argument_tags(argument)}.values())
            yield from argument.meta[_TAGS]
        elif isinstance(value, torch.SymInt | torch.SymFloat) and free_unbacked_symbols(value):  # as from item()
            yield from (tag for tag in _argument_tags(argument) if isinstance(tag, LocalShard))
        else:
            yield getattr(value, _TAG, None)


def _kind(tag: Any) -> Any:
    return id(tag.mesh) if isinstance(tag, Origin) else type(tag)
