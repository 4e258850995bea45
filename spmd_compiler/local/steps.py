"""One step of a route, on one rank's shard."""

import functools

import torch
from torch import Tensor

from spmd_compiler.local.collectives import AnyTransfer, Transfer
from spmd_compiler.local.neighbours import fetch
from spmd_compiler.local.tile import Tile, leading, neutral, pad_dim
from spmd_compiler.sharding.layout import Cut, Layout, Pending, factors, local_size
from spmd_compiler.sharding.routes import Move, Step
from spmd_compiler.sharding.runs import runs_of
from spmd_compiler.sharding.sizes import Size, chunk
from spmd_compiler.sharding.strides import Order, inverse, permuted


class LocalStep:
    """Works on the tensor with its dims in memory order, so that packing and unpacking are plain copies."""

    def __init__(self, step: Step, source: Tile, order: Order) -> None:
        self.move, self.axis, self.order, self.mesh = step.move, step.axis, order, source.mesh
        self.ranks, self.me = self.mesh.ranks[step.axis], self.mesh.coordinate[step.axis]
        tensor = source.tensor._replace(shape=tuple(source.tensor.shape[dim] for dim in order))
        self.source, self.target = (
            Tile(tensor, self._reordered(layout), self.mesh, source.evaluate) for layout in (step.source, step.target)
        )
        self.held, self.wanted = self.source.layout[step.axis], self.target.layout[step.axis]

    def apply(self, x: Tensor) -> Tensor:
        """The result of a step that sends nothing."""
        if isinstance(self.wanted, Pending):
            repeats = self.wanted.op not in ("sum", "product")
            if isinstance(self.me, Tensor):  # a turn
                return x if repeats else x.masked_fill(self.me != 0, neutral(self.wanted.op, x.dtype))
            return x if repeats or self.me == 0 else torch.full_like(x, neutral(self.wanted.op, x.dtype))
        x, dim, _ = self._expose(permuted(x, self.order))
        assert dim is not None
        parts = Transfer(x, split=dim).stacked(self.ranks)
        return self.finish(parts.index_select(0, self.me[None])[0] if isinstance(self.me, Tensor) else parts[self.me])

    def joined(self, parts: Tensor) -> Tensor:
        """The result of a gather, from all the shards."""
        exposed = [self._expose(permuted(x, self.order)) for x in parts.unbind()]
        return self.finish(torch.cat([x for x, _, _ in exposed], exposed[0][2]))

    def transfer(self, x: Tensor, overwrites: bool) -> AnyTransfer:
        x = permuted(x, self.order)
        if self.move is Move.RECUT:
            assert isinstance(self.held, Cut) and isinstance(self.wanted, Cut)
            extent = self.source.tensor.shape[self.held.dim]
            held, wanted = (functools.partial(runs_of, extent, cut, self.ranks) for cut in (self.held, self.wanted))
            return fetch(x, self.held.dim, held, wanted, self.ranks, self.me, 0)
        x, split, join = self._expose(x)
        return Transfer(x, split, join, self.held.op if isinstance(self.held, Pending) else None, overwrites)

    def finish(self, x: Tensor) -> Tensor:
        """What arrived, as a shard of the target layout."""
        if isinstance(self.held, Cut) and self.move is not Move.RECUT and self.held.size != self.ranks:
            join = self._exposed[2]
            assert join is not None
            x = leading(x, join, self.source.evaluate(self.held.size))
        return permuted(x.reshape(self.target.shape), inverse(self.order))

    def _reordered(self, layout: Layout) -> Layout:
        return tuple(s._replace(dim=self.order.index(s.dim)) if isinstance(s, Cut) else s for s in layout)

    def _expose(self, x: Tensor) -> tuple[Tensor, int | None, int | None]:
        shape, split, join = self._exposed
        x = x.reshape([self.source.evaluate(size) for size in shape])
        if isinstance(self.wanted, Cut) and self.wanted.size != self.ranks:
            assert split is not None
            padding = chunk(self.wanted.size, self.ranks) * self.ranks - self.wanted.size
            x = pad_dim(x, split, 0, self.source.evaluate(padding))
        return x, split, join

    @functools.cached_property
    def _exposed(self) -> tuple[list[Size], int | None, int | None]:
        """The source shard's shape with a dim for each factor, and the dims to split and to join."""
        incoming = len(self.mesh.ranks)  # the wanted cut poses as one more axis, of a single rank
        both = (*self.source.layout, self.wanted)
        shape: list[Size] = []
        dims = {}
        for dim, extent in enumerate(self.source.tensor.shape):
            for factor in factors(extent, dim, both):
                dims[factor.axis] = len(shape)
                shape.append(local_size(factor, (*self.mesh.ranks, 1)))
        return shape, dims.get(incoming), dims.get(self.axis)
