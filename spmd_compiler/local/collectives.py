"""Transfers along one mesh axis: what each sends, and what it makes of what arrives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.envelope import Envelope, Parcel
from spmd_compiler.local.tile import along
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.routes import Move

MOST_UNROLLED_TERMS = 8


@dataclasses.dataclass
class Transfer:
    """`x` is split into a piece per rank along `split`, or sent whole; what arrives is joined or reduced."""

    x: Tensor
    split: int | None = None
    join: int | None = None
    reduce: str | None = None
    overwrites: bool = False  # the result goes straight into an input

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    def outgoing(self, ranks: int) -> list[Tensor]:
        return list(self.stacked(ranks).unbind())

    def incoming(self, ranks: int) -> list[list[Any]]:
        return [[size // ranks if dim == self.split else size for dim, size in enumerate(self.x.shape)]] * ranks

    def stacked(self, ranks: int) -> Tensor:
        assert self.split is not None
        return self.x.unflatten(self.split, (ranks, self.x.shape[self.split] // ranks)).movedim(self.split, 0)

    def assemble(self, pieces: list[Tensor]) -> Tensor:
        if self.reduce:
            return reduce_terms(pieces, self.reduce)
        assert self.join is not None
        if not self.overwrites or len(pieces) > 2:
            return torch.cat(pieces, self.join)
        # Inductor would store a cat and then copy it. A selection fuses with the copy.
        first, second = (piece.unsqueeze(self.join) for piece in pieces)
        is_first = along(torch.arange(2, device=first.device) == 0, self.join, first.ndim)
        return torch.where(is_first, first, second).flatten(self.join, self.join + 1)


@dataclasses.dataclass
class RaggedTransfer:
    """Pieces whose sizes differ by rank."""

    pieces: list[Tensor]
    shapes: list[list[Any]]
    assemble: Callable[[list[Tensor]], Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].dtype

    def outgoing(self, ranks: int) -> list[Tensor]:
        return self.pieces

    def incoming(self, ranks: int) -> list[list[Any]]:
        return self.shapes


AnyTransfer = Transfer | RaggedTransfer
Arrival = Callable[[int], Tensor]  # waits for the collective, and gives the result of the transfer with this index


def start(transfers: Sequence[Any], mesh: Mesh, axis: int, native: Move | None = None) -> Arrival:
    """The transfers share a dtype. `native` names the collective to use; by default any mix goes by all-to-all."""
    ranks = mesh.ranks[axis]
    parcels = [pack(transfer, ranks, native) for transfer in transfers]
    wait = functools.cache(Envelope.of(mesh, axis, native).send(parcels, [expected(t, ranks) for t in transfers]))
    return lambda index: unpack(transfers[index], wait()[index], ranks, native)


def run(transfers: Sequence[AnyTransfer], mesh: Mesh, axis: int) -> list[Tensor]:
    return list(map(start(transfers, mesh, axis), range(len(transfers))))


def pack(transfer: Any, ranks: int, native: Move | None) -> Parcel:
    if native is Move.REDUCE_SCATTER:
        return [transfer.stacked(ranks).reshape(ranks, expected(transfer, ranks)[0])]
    is_whole = isinstance(transfer, Transfer) and transfer.split is None
    return [_to_wire(x).flatten() for x in ([transfer.x] if is_whole else transfer.outgoing(ranks))]


def expected(transfer: AnyTransfer, ranks: int) -> list[Any]:
    """How many elements come from each rank."""
    return [math.prod(shape) * (2 if transfer.dtype.is_complex else 1) for shape in transfer.incoming(ranks)]


def unpack(transfer: Any, parcel: Parcel, ranks: int, native: Move | None) -> Tensor:
    shapes = transfer.incoming(ranks)
    if native is Move.ALL_GATHER:
        join = transfer.join
        return parcel[0].reshape(ranks, *shapes[0]).movedim(0, join).flatten(join, join + 1)
    if native:
        return parcel[0].reshape(shapes[0])
    return transfer.assemble([_from_wire(x, shape, transfer.dtype) for x, shape in zip(parcel, shapes, strict=True)])


def _to_wire(x: Tensor) -> Tensor:
    """In a dtype that gloo, NCCL and Inductor all carry unchanged."""
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj())
    if x.dtype in _WIDENED:
        return x.to(_WIDENED[x.dtype])
    return x if x.dtype in NATIVE_DTYPES else x.view(_SAME_WIDTH[x.dtype.itemsize])


def _from_wire(x: Tensor, shape: list[Any], dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.complex(*x.reshape(*shape, 2).unbind(-1))
    if dtype in _WIDENED:
        return x.reshape(shape).to(dtype)
    return x.reshape(shape) if dtype in NATIVE_DTYPES else x.reshape(shape).view(dtype)


NATIVE_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
_WIDENED = {torch.bool: torch.uint8, torch.int16: torch.int32, torch.uint16: torch.int32}
_SAME_WIDTH = {1: torch.uint8, 4: torch.int32, 8: torch.int64}
_REDUCTIONS = {
    "sum": (torch.add, torch.sum),
    "product": (torch.mul, torch.prod),
    "max": (torch.maximum, torch.amax),
    "min": (torch.minimum, torch.amin),
}


def reduce_terms(terms: list[Tensor], op: str) -> Tensor:
    """In rank order, so that all ranks get the same bits. Unlike gloo's `max`, this keeps NaN."""
    dtype = terms[0].dtype
    if op == "first":
        return terms[0].clone()
    if dtype in (torch.float16, torch.bfloat16):
        terms = [term.float() for term in terms]
    pairwise, stacked = _REDUCTIONS["sum" if op == "avg" else op]
    total = functools.reduce(pairwise, terms) if len(terms) <= MOST_UNROLLED_TERMS else stacked(torch.stack(terms), 0)
    return (total / len(terms) if op == "avg" else total).to(dtype)
