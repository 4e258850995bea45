"""`shard_batch`."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spmd_compiler.api.nests import key_of, map_tensors, tensors_in
from spmd_compiler.api.padding import Habits, Padding, Side, Values, padding_of
from spmd_compiler.api.tensors import cut
from spmd_compiler.base.errors import SpmdError, calling_line
from spmd_compiler.runtime import messages
from spmd_compiler.runtime.agreement import reporting_lost_ranks, require_agreement
from spmd_compiler.sharding.mesh import LayoutArgument, Mesh, Placed, gathered, parse_placements
from spmd_compiler.sharding.shards import bounds, splits
from spmd_compiler.sharding.strides import dense_strides
lazy from spmd_compiler.capture.batches import note_batch

_ROOT = "batch"
_ANY_DIMS = 64  # a rank without rows has no tensor to check the layout against

# By the first rank's calling line, so that it is the same on all ranks.
_habits: dict[str, Habits] = collections.defaultdict(Habits)


def shard_batch(
    batch: Any, mesh: DeviceMesh, layout: LayoutArgument | None = None, pad: Values = None, side: Side | None = None
) -> Any:
    """Joins the batches that the ranks hold into DTensors, in any nest of sequences, mappings and dataclasses.

    By default the rows are joined over every mesh dimension. Ranks that `layout` replicates must hold the same batch.
    Others may differ in their rows and lengths, and may have `None`. Hugging Face's usual keys are padded as their
    collator pads them. `pad` gives the value for other keys, and `side` the side, if no mask shows it.
    """
    layout = [Shard(0)] * mesh.ndim if layout is None else layout
    axes, where = Mesh(mesh), f"shard_batch at {calling_line()}"
    tensors = tensors_in(batch, _ROOT)
    rows = {name: x for name, x in tensors.items() if x.ndim}
    try:
        _check_arguments(rows, mesh, layout, pad, side)
        problem, placements = None, parse_placements(layout, mesh, _ANY_DIMS)
    except SpmdError as error:
        problem, placements = str(error), ()
    replicating = [axis for axis, p in enumerate(placements) if p.is_replicate()]
    replicas = {f"the rows of {name}": x for name, x in rows.items()} if replicating else {}
    facts = {"the layout": problem or str(placements), "the padding": f"{pad} on the side {side}"}
    require_agreement(axes, facts, where, replicas, replicating)
    if problem:
        raise SpmdError(f"{where}: {problem}")

    groups = messages.host_groups(axes) if axes.has_this_rank else []
    with reporting_lost_ranks(where):
        shares = _exchange_shares(groups, tensors, axes, where)
        holders = [share for share in shares if share.has_rows] or [max(shares, key=lambda share: len(share.shapes))]
        if not all(share.shapes for share in shares):
            offer = map_tensors(lambda _, x: _without_rows(x), batch, _ROOT) if holders[0].is_this_rank else None
            blank = messages.by_rank(groups, offer)[holders[0].rank]
            batch = batch if tensors else blank
        joining = _Joining(axes, layout, where, shares, holders, pad, side)
        joined = {name: joining.joined(name, x) for name, x in tensors_in(batch, _ROOT).items() if x.ndim}
    note_batch((x, joining.varying_dims(name)) for name, x in joined.items())
    return map_tensors(joined.get, batch, _ROOT)


def _check_arguments(
    rows: Mapping[str, Tensor], mesh: DeviceMesh, layout: LayoutArgument, pad: Values, side: Side | None
) -> None:
    for name, x in rows.items():
        if isinstance(x, DTensor):
            raise SpmdError(f"{name} is a DTensor already")
        if x.numel():
            parse_placements(layout, mesh, x.ndim)
    values = pad.values() if isinstance(pad, Mapping) else [0 if pad is None else pad]
    if not all(isinstance(value, int | float) for value in values):
        raise SpmdError(f"pad takes a number, or a number for each key, not {pad!r}")
    if side not in (None, "left", "right"):
        raise SpmdError(f"side is 'left' or 'right', not {side!r}")


def _exchange_shares(groups: list[Any], tensors: Mapping[str, Tensor], mesh: Mesh, where: str) -> list[_Share]:
    """Reading a mask on a GPU makes the host wait, so that is done only if there is something to pad."""
    own = _Share.of(tensors, mesh, where)
    shares = list(messages.by_rank(groups, own).values())
    if any(share.habits is None for share in shares) and any(share.shapes != own.shapes for share in shares):
        shares = list(messages.by_rank(groups, dataclasses.replace(own, habits=Habits.of(tensors))).values())
    return shares


def _sent_to(x: Tensor, device_type: str) -> Tensor:
    """A plain copy would wait for the last step. This one reads a pinned buffer of its own, since `x` may be reused."""
    if device_type == "cpu" or not x.is_cpu:
        return x
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device_type, non_blocking=True)


def _without_rows(x: Tensor) -> Tensor:
    return (x[:0] if x.ndim else x).detach().cpu().clone()


@dataclasses.dataclass
class _Share:
    """What a rank tells the others of its batch."""

    rank: int
    coordinate: tuple[int, ...]
    where: str
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    habits: Habits | None

    @staticmethod
    def of(tensors: Mapping[str, Tensor], mesh: Mesh, where: str) -> _Share:
        shapes = {name: tuple(x.shape) for name, x in tensors.items()}
        dtypes = {name: str(x.dtype) for name, x in tensors.items()}
        habits = Habits.of(tensors) if all(x.is_cpu for x in tensors.values()) else None
        return _Share(dist.get_rank(), mesh.coordinate, where, shapes, dtypes, habits)

    @property
    def has_rows(self) -> bool:
        return any(shape and math.prod(shape) for shape in self.shapes.values())

    @property
    def is_this_rank(self) -> bool:
        return self.rank == dist.get_rank()


class _Joining:
    """All ranks reach the same decisions and errors here, since they know the same. `holders` have any rows."""

    def __init__(
        self,
        mesh: Mesh,
        layout: LayoutArgument,
        where: str,
        shares: list[_Share],
        holders: list[_Share],
        pad: Values,
        side: Side | None,
    ) -> None:
        self.mesh = mesh
        self.where = where
        self.shares = shares
        self.holders = holders
        self._require_equal("the keys and dtypes of the batch", holders, lambda share: share.dtypes)
        self._require_equal("the keys of the batch", [s for s in shares if s.shapes], lambda s: list(s.shapes))
        self._require_equal_shapes(lambda shapes: list(map(len, shapes)), "The numbers of dims must be equal.")
        self.shapes = {name: [s.shapes[name] for s in holders] for name, shape in holders[0].shapes.items() if shape}
        self.placed = {
            name: Placed(mesh.device_mesh, parse_placements(layout, mesh.device_mesh, len(shapes[0])))
            for name, shapes in self.shapes.items()
        }
        self.is_even = len(holders) == len(shares) and all(s.shapes == holders[0].shapes for s in holders)
        habits = _habits[shares[0].where]
        habits.update(Habits.joined([share.habits for share in holders if share.habits]))
        self.paddings: dict[str, Padding] = {}
        for name in () if self.is_even else self.shapes:
            try:
                self._check_joinable(name)
                if self.varying_dims(name) - {self._joined_dim(name)}:
                    self.paddings[name] = padding_of(name, self.shapes, habits, pad, side)
            except SpmdError as error:
                self._require_equal_shapes(lambda shapes: shapes, str(error))
                raise SpmdError(f"{where}: a rank has no rows. {error}") from None

    def varying_dims(self, name: str) -> set[int]:
        return {dim for dim, sizes in enumerate(zip(*self.shapes[name], strict=True)) if len(set(sizes)) > 1}

    def joined(self, name: str, x: Tensor) -> DTensor:
        placed = self.placed[name]
        x = _sent_to(x, placed.mesh.device_type)
        if self.is_even:
            return DTensor.from_local(x, placed.mesh, placed.placements)
        dim, counts = self._joined_dim(name), self._counts(name)
        shape = list(map(max, zip(*self.shapes[name], strict=True)))

        def with_rows(count: int) -> list[int]:
            return [*shape[:dim], count, *shape[dim + 1 :]]

        if not any(holder.is_this_rank for holder in self.holders):
            x = x.new_empty(with_rows(0), dtype=getattr(torch, self.holders[0].dtypes[name].removeprefix("torch.")))
        if name in self.paddings:
            x = self.paddings[name].apply(x, with_rows(x.shape[dim]))
        whole_shape = torch.Size(with_rows(sum(counts)))
        if counts == _chunk_sizes(sum(counts), [ranks for _, _, ranks, _ in splits(placed)]):
            strides = dense_strides(whole_shape, tuple(range(x.ndim)))
            return DTensor.from_local(x.contiguous(), placed.mesh, placed.placements, shape=whole_shape, stride=strides)
        # A DTensor's first shards are its fullest, so rows must change ranks.
        filled = Padding(0, "right").apply(x, with_rows(max(counts)))
        blocks = gathered(DTensor.from_local(filled, placed.mesh, placed.placements)).split(max(counts), dim)
        whole = torch.cat([block.narrow(dim, 0, count) for block, count in zip(blocks, counts, strict=True)], dim)
        return cut(whole, placed)

    def _check_joinable(self, name: str) -> None:
        placements = self.placed[name].placements
        dims = {p.dim if type(p) is Shard else None for p in placements if not p.is_replicate()}
        if len(dims) != 1 or None in dims:
            raise SpmdError("They may differ only under a layout that cuts one dim.")
        if key_of(name).startswith("cu_seq"):
            raise SpmdError(f"{name} counts the tokens of one rank, and cannot be joined. Leave it out.")
        if dims != {0} and self.varying_dims(name) - dims:
            raise SpmdError("Only batches that are joined by rows are padded.")

    def _joined_dim(self, name: str) -> int:
        return next(splits(self.placed[name]))[0]

    def _counts(self, name: str) -> list[int]:
        """The rows of each shard, in their order."""
        cutting = [axis for axis, p in enumerate(self.placed[name].placements) if p.is_shard()]
        dim = self._joined_dim(name)
        counts = {
            tuple(share.coordinate[axis] for axis in cutting): share.shapes[name][dim] if share.has_rows else 0
            for share in self.shares
        }
        return [counts[place] for place in sorted(counts)]

    def _require_equal_shapes(self, aspect: Callable[[list[list[int]]], Any], advice: str) -> None:
        def shapes(share: _Share) -> list[list[int]]:
            return list(map(list, share.shapes.values()))

        if len({str(aspect(shapes(share))) for share in self.holders}) > 1:
            self._require_equal("the shapes of the batch", self.holders, shapes, f" {advice}")

    def _require_equal(self, what: str, shares: list[_Share], fact: Callable[[_Share], Any], advice: str = "") -> None:
        for first, other in ((shares[0], each) for each in shares):
            if str(fact(other)) != str(fact(first)):
                difference = f"rank {first.rank} has {fact(first)}, and rank {other.rank} has {fact(other)}"
                raise SpmdError(f"The ranks disagree on {what} in {self.where}: {difference}.{advice}")


def _chunk_sizes(total: int, mesh_sizes: list[int]) -> list[int]:
    """As DTensor cuts a dim over mesh dimensions of these sizes."""
    sizes = [total]
    for ranks in mesh_sizes:
        sizes = [stop - start for size in sizes for start, stop in (bounds(size, ranks, at) for at in range(ranks))]
    return sizes
