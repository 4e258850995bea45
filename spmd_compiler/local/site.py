"""What the local form of an op knows about the place where it runs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from spmd_compiler.local import collectives
from spmd_compiler.local.neighbours import RunsByRank, fetch
from spmd_compiler.local.tile import Tile
from spmd_compiler.sharding.layout import Cut
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.runs import missing, runs_of


class Request(NamedTuple):
    """Runs of the shard `x`, of the operand with this index, along `dim`."""

    operand: int
    x: Tensor
    dim: int
    wanted: RunsByRank
    fill: Any = 0


@dataclasses.dataclass(frozen=True)
class Site:
    op: Any
    mesh: Mesh
    operands: list[Tile]
    results: list[Any]  # a Tile for each result that is a tensor
    labels: list[str | None]  # the factor that each mesh axis cuts

    def axes(self, label: str) -> list[int]:
        return [axis for axis, cut in enumerate(self.labels) if cut == label]

    def gather(self, x: Tensor, dim: int, axis: int) -> Tensor:
        return collectives.run([collectives.Transfer(x, join=dim)], self.mesh, axis)[0]

    def fetch(self, requests: Sequence[Request], axis: int) -> list[Tensor]:
        """Serves the requests with one collective, or none if every rank has what it wants."""
        ranks, me = self.mesh.ranks[axis], self.mesh.coordinate[axis]
        served, remote = {}, {}
        for index, (operand, x, dim, wanted, fill) in enumerate(requests):
            extent, cut = self.operands[operand].tensor.shape[dim], self.operands[operand].layout[axis]
            held = functools.partial(runs_of, extent, cut if isinstance(cut, Cut) else None, ranks)
            if any(missing(extent, held(rank), wanted(rank)) for rank in range(ranks)):
                remote[index] = fetch(x, dim, held, wanted, ranks, me, fill)
            else:
                alone = fetch(x, dim, _always(held(me)), _always(wanted(me)), 1, 0, fill)
                served[index] = alone.assemble(alone.pieces)
        if remote:
            served.update(zip(remote, collectives.run(list(remote.values()), self.mesh, axis), strict=True))
        return [served[index] for index in range(len(requests))]


def _always(value: Any) -> Callable[[int], Any]:
    return lambda _: value
