"""Sends many parcels along one mesh axis, as one functional collective. This code is traced, or run by the driver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Mesh, axis_name
from spmd_compiler.sharding.routes import Move

c10d = torch.ops._c10d_functional

# A flat part for each rank, or one part for all. In a native gather or scatter, the one part has a row for each rank.
type Parcel = list[Tensor]
type Wait = Callable[[], list[Parcel]]


class Envelope(NamedTuple):
    group: str
    native: Move | None  # None: an all-to-all, which carries any mix
    peers: tuple[int, ...]  # the coordinates, in the order of the group's ranks
    me: int
    all_to_all: Callable[..., Tensor] | None = None  # in place of the functional collective

    @staticmethod
    def of(mesh: Mesh, axis: int, native: Move | None) -> Envelope:
        peers = sorted(range(mesh.ranks[axis]), key=mesh.group_ranks(axis).__getitem__)
        return Envelope(axis_name(axis), native, tuple(peers), mesh.coordinate[axis])

    def send(self, parcels: list[Parcel], expected: list[list[Any]], in_place: bool = False) -> Wait:
        """`expected` has, for each parcel, the length of the part that comes from each rank."""
        if self.native is None:
            return self._exchange(parcels, expected)
        ranks, buffer = len(self.peers), _joined([parcel[0] for parcel in parcels])
        if self.native is Move.ALL_GATHER:
            pending = c10d.all_gather_into_tensor(buffer, ranks, self.group)
        elif self.native is Move.REDUCE_SCATTER:
            pending = c10d.reduce_scatter_tensor(buffer.flatten(), "sum", ranks, self.group)
        else:
            pending = (c10d.all_reduce_ if in_place and len(parcels) > 1 else c10d.all_reduce)(
                buffer, "sum", self.group
            )
        lengths = [each[0] for each in expected]

        def wait() -> list[Parcel]:
            arrived = c10d.wait_tensor(pending)
            rows = arrived.view(ranks, sum(lengths)) if self.native is Move.ALL_GATHER else arrived
            return [[part] for part in _parted(rows, lengths)]

        return wait

    def _exchange(self, parcels: list[Parcel], expected: list[list[Any]]) -> Wait:
        me, count = self.me, len(parcels)
        others = [peer for peer in self.peers if peer != me]
        parts = [parcel[peer % len(parcel)] for peer in others for parcel in parcels]
        sent, received = [part.shape[0] for part in parts], [each[peer] for peer in others for each in expected]
        first = {peer: slot * count for slot, peer in enumerate(others)}

        def splits(lengths: list[Any]) -> list[Any]:
            return [0 if peer == me else sum(lengths[first[peer] : first[peer] + count]) for peer in self.peers]

        buffer = _joined(parts)
        pending = (self.all_to_all or c10d.all_to_all_single)(buffer, splits(received), splits(sent), self.group)
        kept = [parcel[me] if len(parcel) > 1 else None for parcel in parcels]

        def wait() -> list[Parcel]:
            own = kept
            if any(part is None for part in kept):  # the very bits that the others got, not a fused recomputation
                own = [copy if part is None else part for part, copy in zip(kept, _parted(buffer, sent), strict=False)]
            arrived = _parted(c10d.wait_tensor(pending), received)
            by_rank = [own if peer == me else arrived[first[peer] : first[peer] + count] for peer in sorted(self.peers)]
            return list(map(list, zip(*by_rank, strict=True)))

        return wait


def _joined(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).contiguous()


def _parted(buffer: Tensor, lengths: list[Any]) -> list[Tensor]:
    return ops.pieces(buffer, lengths) if len(lengths) > 1 else [buffer]
