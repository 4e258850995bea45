"""Sends a bucket of transfers along one mesh axis, as one functional collective."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.tile import along
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Mesh, axis_name
from spmd_compiler.sharding.routes import Move

c10d = torch.ops._c10d_functional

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
        return [self.x] * ranks if self.split is None else list(self.stacked(ranks).unbind())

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
    return _NATIVE[native](transfers, mesh, axis) if native else _exchange(transfers, mesh, axis)


def run(transfers: Sequence[AnyTransfer], mesh: Mesh, axis: int) -> list[Tensor]:
    return list(map(start(transfers, mesh, axis), range(len(transfers))))


def _exchange(transfers: Sequence[AnyTransfer], mesh: Mesh, axis: int) -> Arrival:
    ranks, me, dtype = mesh.ranks[axis], mesh.coordinate[axis], transfers[0].dtype
    peers = sorted(range(ranks), key=mesh.group_ranks(axis).__getitem__)
    others = [peer for peer in peers if peer != me]
    outgoing = [transfer.outgoing(ranks) for transfer in transfers]
    incoming = [transfer.incoming(ranks) for transfer in transfers]
    sent = _Packing([pieces[peer].shape for peer in others for pieces in outgoing], dtype)
    received = _Packing([shapes[peer] for peer in others for shapes in incoming], dtype)
    buffer = sent.pack([pieces[peer] for peer in others for pieces in outgoing])

    def splits(packing: _Packing) -> list[Any]:
        sizes = [sum(packing.sizes[i * len(transfers) : (i + 1) * len(transfers)]) for i in range(ranks - 1)]
        return [0 if peer == me else sizes[others.index(peer)] for peer in peers]

    wait = _waiter(c10d.all_to_all_single(buffer, splits(received), splits(sent), axis_name(axis)))

    def arrival(index: int) -> Tensor:
        transfer, own = transfers[index], outgoing[index][me]
        if isinstance(transfer, Transfer) and transfer.split is None:
            own = sent.unpack(buffer, index)  # the very bits that the others got, not a fused recomputation
        slots = {peer: slot * len(transfers) + index for slot, peer in enumerate(others)}
        return transfer.assemble([own if p == me else received.unpack(wait(), slots[p]) for p in range(ranks)])

    return arrival


def _all_gather(transfers: Sequence[Transfer], mesh: Mesh, axis: int) -> Arrival:
    ranks, packing = mesh.ranks[axis], _Packing([t.x.shape for t in transfers], transfers[0].dtype)
    buffer = packing.pack([transfer.x for transfer in transfers])
    wait = _waiter(c10d.all_gather_into_tensor(buffer, ranks, axis_name(axis)))

    def arrival(index: int) -> Tensor:
        join = transfers[index].join
        assert join is not None
        return packing.unpack(wait().view(ranks, buffer.shape[0]), index).movedim(0, join).flatten(join, join + 1)

    return arrival


def _all_reduce(transfers: Sequence[Transfer], mesh: Mesh, axis: int) -> Arrival:
    packing = _Packing([t.x.shape for t in transfers], transfers[0].dtype)
    wait = _waiter(c10d.all_reduce(packing.pack([t.x for t in transfers]), "sum", axis_name(axis)))
    return lambda index: packing.unpack(wait(), index)


def _reduce_scatter(transfers: Sequence[Transfer], mesh: Mesh, axis: int) -> Arrival:
    ranks = mesh.ranks[axis]
    packing = _Packing([t.incoming(ranks)[0] for t in transfers], transfers[0].dtype)
    buffer = packing.pack([t.stacked(ranks) for t in transfers], leading=(ranks,)).flatten()
    wait = _waiter(c10d.reduce_scatter_tensor(buffer, "sum", ranks, axis_name(axis)))
    return lambda index: packing.unpack(wait(), index)


_NATIVE = {Move.ALL_GATHER: _all_gather, Move.ALL_REDUCE: _all_reduce, Move.REDUCE_SCATTER: _reduce_scatter}
NATIVE_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}


def _waiter(pending: Tensor) -> Callable[[], Tensor]:
    return functools.cache(lambda: c10d.wait_tensor(pending))


class _Packing:
    """Tensors laid end to end, in a dtype that gloo, NCCL and Inductor all carry unchanged."""

    def __init__(self, shapes: list[Any], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.shapes = [[*shape, 2] if dtype.is_complex else list(shape) for shape in shapes]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.pieces: list[Tensor] = []

    def pack(self, tensors: list[Tensor], leading: tuple[int, ...] = ()) -> Tensor:
        flat = [self._to_wire(x).reshape(*leading, size) for x, size in zip(tensors, self.sizes, strict=True)]
        return (torch.cat(flat, -1) if len(flat) > 1 else flat[0]).contiguous()

    def unpack(self, buffer: Tensor, index: int) -> Tensor:
        if not self.pieces:
            self.pieces = ops.pieces(buffer, self.sizes) if len(self.sizes) > 1 else [buffer]
        return self._from_wire(self.pieces[index].reshape([*buffer.shape[:-1], *self.shapes[index]]))

    def _to_wire(self, x: Tensor) -> Tensor:
        if self.dtype.is_complex:
            return torch.view_as_real(x.resolve_conj())
        if self.dtype in _WIDENED:
            return x.to(_WIDENED[self.dtype])
        return x if self.dtype in NATIVE_DTYPES else x.view(_SAME_WIDTH[self.dtype.itemsize])

    def _from_wire(self, x: Tensor) -> Tensor:
        if self.dtype.is_complex:
            return torch.complex(x[..., 0], x[..., 1])
        if self.dtype in _WIDENED:
            return x.to(self.dtype)
        return x if self.dtype in NATIVE_DTYPES else x.view(self.dtype)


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
