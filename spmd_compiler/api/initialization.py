"""Runs a module's own initialisation on shards, with values that do not depend on the layout.

The initialiser sees stand-ins of the global shape. Its elementwise writes go to the shard. For anything else, such as
`orthogonal_` or a write to one row, that one tensor is whole for the length of the op.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.local import noise
from spmd_compiler.modules import adapters
from spmd_compiler.modules.names import names_by_tensor, substituted
from spmd_compiler.runtime.agreement import first_ranks_generator
from spmd_compiler.sharding.mesh import Mesh, Placed, gathered
from spmd_compiler.sharding.shards import held_positions
from spmd_compiler.sharding.stages import is_elsewhere

aten = torch.ops.aten

BLOCK = 1 << 18  # elements drawn at a time, which bounds the generator's temporaries
_FILLS = (aten.fill_.Scalar, aten.zero_.default)


def reset_parameters(module: nn.Module) -> None:
    """What the constructors would have done: torch's own defaults, then a Hugging Face model's, then peft's."""
    _reset_layers(module, None)
    adapters.reset(module)


def _reset_layers(module: nn.Module, owner: Any) -> None:
    owner = module if hasattr(module, "_init_weights") else owner
    for child in module.children():
        _reset_layers(child, owner)
    for name in ("reset_parameters", "_reset_parameters"):
        getattr(module, name, lambda: None)()
    if owner is not None:
        owner._init_weights(module)


def initialize_shards(
    module: nn.Module,
    initialize: Callable[[Any], object],
    blank: Mapping[Tensor, DTensor],
    loaded: Mapping[Tensor, DTensor],
    mesh: Mesh,
) -> None:
    """Fills the shards in `blank`. All other tensors keep their values, and the module is left as it was."""
    names, streams = names_by_tensor(module), itertools.count()
    with first_ranks_generator(mesh), torch.no_grad():
        seed = torch.randint(1 << 62, (), device="cpu")
        targets = {x: _Target(names[x][0], blank.get(x, loaded.get(x, x)), x in blank, seed, streams) for x in names}
        with substituted(module, lambda x: _StandIn.of(targets[x])):
            initialize(module)
            _take_replacements(module, {name: targets[x] for x, aliases in names.items() for name in aliases})
        if missed := [names[x][0] for x in blank if not targets[x].written]:
            raise SpmdError(
                f"nothing gives a value to {missed[0]}, which is on the meta device. Write all of it in its module's "
                "reset_parameters(), or pass distribute an `initialize` function or `weights`."
            )
        for x in blank:
            targets[x].flush()


def _take_replacements(module: nn.Module, targets: Mapping[str, _Target]) -> None:
    """An initialiser that puts a new tensor in a stand-in's place means that tensor's values."""
    found = {name: x for x, names in names_by_tensor(module).items() for name in names}
    if changed := sorted(found.keys() ^ targets.keys()):
        raise SpmdError(f"the initialisation adds or removes {changed[0]}. Do that in the constructor.")
    for name, x in found.items():
        if isinstance(x, _StandIn) and x.target is not targets[name]:
            raise SpmdError(f"the initialisation ties {name} to another tensor. Do that in the constructor.")
        if not (isinstance(x, _StandIn) and x.covers_target):
            _StandIn.of(targets[name]).data = x


class _Target:
    """Writes wait in `pending`, so that one that is overwritten costs nothing."""

    def __init__(self, name: str, tensor: Any, writable: bool, seed: Tensor, streams: Iterator[int]) -> None:
        self.name = name
        self.tensor = tensor
        self.writable = writable
        self.seed = seed
        self.streams = streams
        self.pending: list[Callable[[Tensor], object]] = []
        self.written = False
        if tensor.is_floating_point():  # so that elements that no write reaches show
            self.pending.append(lambda local: local.fill_(torch.nan))

    def write_elementwise(self, op: Any, args: tuple, kwargs: dict) -> bool:
        if op in (aten.uniform_.default, aten.normal_.default):
            first, second = args + (0.0, 1.0)[len(args) :]  # the mean and the deviation, or the bounds
            kind, scale = ("normal", second) if op is aten.normal_.default else ("uniform", second - first)
            self.pending = [functools.partial(self._draw, next(self.streams), kind, scale, first)]
        elif op in _FILLS or torch.Tag.pointwise in op.tags:
            self.pending = [*([] if op in _FILLS else self.pending), lambda local: op(local, *args, **kwargs)]
        else:
            return False
        self.written = self.written or op in _FILLS or torch.Tag.pointwise not in op.tags
        return True

    def flush(self) -> None:
        for write in self.pending if self.writable and not is_elsewhere(self.tensor.device_mesh) else ():
            write(self.tensor.to_local())
        self.pending = []

    def whole(self) -> Tensor:
        self.flush()
        whole = gathered(self.tensor) if isinstance(self.tensor, DTensor) else self.tensor
        return whole.clone(memory_format=torch.contiguous_format)

    def store(self, whole: Tensor) -> None:
        shard = distribute_tensor(whole, self.tensor.device_mesh, self.tensor.placements, src_data_rank=None)
        self.tensor.to_local().copy_(shard.to_local())
        self.written = self.written or not whole.isnan().any()

    def _draw(self, stream: int, kind: str, scale: float, shift: float, local: Tensor) -> None:
        shape, local, seed = self.tensor.shape or (1,), torch.atleast_1d(local), self.seed.to(local.device)
        rows, *others = (
            torch.tensor(held_positions(extent, dim, Placed.of(self.tensor)), dtype=torch.int64, device=local.device)
            for dim, extent in enumerate(shape)
        )
        step, dtype = max(BLOCK // max(local.shape[1:].numel(), 1), 1), torch.promote_types(local.dtype, torch.float32)
        for block, positions in zip(local.split(step), rows.split(step), strict=True):
            block.copy_(noise.draw(seed + stream, shape, [positions, *others], kind, dtype) * scale + shift)


class _StandIn(Tensor):
    """The part of a target that `geometry`, a view of a meta tensor, covers."""

    target: _Target
    geometry: Tensor

    @staticmethod
    def __new__(cls, target: _Target, geometry: Tensor) -> _StandIn:
        placing = {"strides": geometry.stride(), "storage_offset": geometry.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, geometry.shape, dtype=geometry.dtype, device=target.tensor.device, **placing
        )
        self.target, self.geometry = target, geometry
        return self

    @staticmethod
    def of(target: _Target) -> _StandIn:
        return _StandIn(target, torch.empty(target.tensor.shape, dtype=target.tensor.dtype, device="meta"))

    @property
    def covers_target(self) -> bool:
        return self.shape == self.target.tensor.shape and self.is_contiguous()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Stock assignment would swap the storage without any op that could be seen here."""
        if value.shape != self.shape or (value.is_meta and self.target.writable):
            raise SpmdError(
                f"the initialisation replaces {self.target.name} by a tensor of shape {list(value.shape)} on "
                f"{value.device}. It must have values, and the shape {list(self.shape)}."
            )
        self.copy_(value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op.is_view:
            views = op(first.geometry, *args[1:], **kwargs)
            return pytree.tree_map_only(Tensor, lambda view: _StandIn(first.target, view), views)
        if op._schema.is_mutable and isinstance(first, _StandIn):
            alone = not any(isinstance(x, Tensor) for x in pytree.tree_leaves((args[1:], kwargs)))
            is_noted = alone and first.covers_target and first.target.write_elementwise(op, args[1:], kwargs)
            if is_noted or not first.target.writable:
                return first

        whole = functools.cache(_Target.whole)
        real_args, real_kwargs = pytree.tree_map_only(
            _StandIn, lambda x: whole(x.target).as_strided(x.shape, x.stride(), x.storage_offset()), (args, kwargs)
        )
        result, written = op(*real_args, **real_kwargs), kwargs.get("out", first)
        if not (op._schema.is_mutable and isinstance(written, _StandIn)):
            return result
        if written.target.writable:
            written.target.store(whole(written.target))
        return written
