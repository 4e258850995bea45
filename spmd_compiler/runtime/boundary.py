"""Unwraps one DTensor for a local graph, and wraps one result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from spmd_compiler.local import shards
from spmd_compiler.runtime.executable import Form
from spmd_compiler.sharding.mesh import Mesh, Placed, gathered, redistributed
from spmd_compiler.sharding.shards import padded_shape, shard_shape
from spmd_compiler.sharding.stages import is_elsewhere
from spmd_compiler.sharding.strides import Order, dense, dense_strides

new_dtensor = torch.Tensor._dtensor__new__

_PLAIN = (Tensor, AsyncCollectiveTensor, torch.nn.Parameter)


class Boundary:
    """Takes DTensors of one form into a graph, or out of it."""

    def __init__(self, form: Form, mesh: Mesh) -> None:
        self.placed, self.regular = (Placed(mesh.parts[form.mesh], each) for each in (form.placements, form.regular))
        self.dtype, self.order, self.shape = form.dtype, form.order, form.shape
        self.static = form.shape is not None
        self.is_absent = is_elsewhere(self.placed.mesh)
        self.is_regular = form.placements == form.regular or self.is_absent
        self.regular = self.placed if self.is_absent else self.regular
        self.is_fixed = self.static and self.is_regular  # its local tensor is the graph's
        self.spec = functools.lru_cache(maxsize=64)(self._spec)
        self.shard_shape = functools.lru_cache(maxsize=64)(lambda shape: tuple(shard_shape(shape, self.regular)))
        self.entering = functools.lru_cache(maxsize=64)(self._entering)

    def unwrap(self, x: Tensor) -> Tensor:
        """Also takes a gradient as its producer left it: in any placements, or plain."""
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.regular.mesh)
        if x._spec.placements != self.regular.placements:
            x = _redistributed(x, self.regular)
        local, (shape, strides) = local_tensor(x), self.entering(x.shape)
        if local.shape == shape and local.stride() == strides:
            return local
        return dense(shards.pad(local, shape), self.order) if x.numel() else local.new_empty(shape)

    def wrap(self, local: Tensor, shape: tuple[int, ...]) -> DTensor:
        if not (self.static or self.is_absent) and local.shape != self.shard_shape(shape):
            local = dense(shards.trim(local, self.shard_shape(shape)), self.order)
        result = new_dtensor(DTensor, local, self.spec(shape), requires_grad=False)
        return result if self.is_regular else _redistributed(result, self.placed)

    def write_back(self, x: DTensor, unwrapped: Tensor) -> None:
        """Carries the graph's write to `x`, if `unwrap` had to copy."""
        if unwrapped.data_ptr() != local_tensor(x).data_ptr():
            local_tensor(x).copy_(local_tensor(self.wrap(unwrapped, tuple(x.shape))))

    def _entering(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        sizes = self.shard_shape(tuple(shape)) if self.static else padded_shape(shape, self.regular)
        return tuple(sizes), dense_strides(sizes, self.order)

    def _spec(self, shape: tuple[int, ...]) -> DTensorSpec:
        meta = TensorMeta(torch.Size(shape), dense_strides(shape, self.order), self.dtype)
        return DTensorSpec(self.regular.mesh, self.regular.placements, meta)


def local_tensor(x: DTensor) -> Tensor:
    local = x._local_tensor
    return local.trigger_wait() if type(local) is AsyncCollectiveTensor else local


def has_plain_shard(x: DTensor) -> bool:
    """Whether a generated kernel can read it, once any collective has arrived."""
    return type(x._local_tensor) in _PLAIN


def shard_of(whole: Tensor, placed: Placed) -> Tensor:
    """This rank's part of a tensor that all ranks have."""
    return DTensor.from_local(whole, placed.mesh).redistribute(placements=placed.placements).to_local().clone()


def plain_gradient(order: Order, x: Any) -> Tensor:
    x = gathered(x) if isinstance(x, DTensor) else x
    return dense(x.trigger_wait() if type(x) is AsyncCollectiveTensor else x, order)


def _redistributed(x: DTensor, target: Placed) -> DTensor:
    if not x.numel():
        local = x._local_tensor.new_empty(shard_shape(x.shape, target))
        return DTensor.from_local(local, target.mesh, target.placements, shape=x.shape, stride=x.stride())
    return redistributed(x.detach(), target)
