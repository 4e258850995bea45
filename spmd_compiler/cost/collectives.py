"""Predicted time and traffic."""

import functools
import math

from spmd_compiler.base.profiles import Profile
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding.layout import Cut, Layout, local_shape
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.routes import Move, Step
from spmd_compiler.sharding.runs import missing, runs_of, sample_ranks
from spmd_compiler.sharding.sizes import Symbols, TensorType

BUCKETED_LATENCY = 0.03  # the share of a collective's latency that a value pays when it travels in a bucket
PACE = 12  # latencies
LOCAL_STEP = 1e-8  # seconds; breaks ties in favour of leaving a value as it is


class CostModel:
    def __init__(self, mesh: Mesh, profile: Profile, symbols: Symbols) -> None:
        self.mesh = mesh
        self.ranks, self.profile, self.estimate = mesh.ranks, profile, symbols.estimate
        self.links = [profile.link(ranks, mesh.span(axis), ring=True) for axis, ranks in enumerate(mesh.ranks)]
        self.direct = [profile.link(ranks, mesh.span(axis), ring=False) for axis, ranks in enumerate(mesh.ranks)]
        self.local_bytes = functools.cache(self._local_bytes)
        self.reshard_time = functools.cache(self._reshard_time)

    def _local_bytes(self, tensor: TensorType, layout: Layout) -> int:
        return math.prod(map(self.estimate, local_shape(tensor.shape, layout, self.ranks))) * tensor.dtype.itemsize

    def sent_bytes(self, tensor: TensorType, step: Step) -> int:
        """What one rank sends."""
        ranks, held = self.ranks[step.axis], self.local_bytes(tensor, step.source)
        match step.move:
            case Move.ALL_GATHER:
                return held * (ranks - 1)
            case Move.ALL_REDUCE:
                return 2 * held * (ranks - 1) // ranks
            case Move.REDUCE_SCATTER | Move.ALL_TO_ALL | Move.DISPATCH:
                return held * (ranks - 1) // ranks
            case Move.RECUT:
                source, target = step.source[step.axis], step.target[step.axis]
                assert isinstance(source, Cut) and isinstance(target, Cut)
                extent = tensor.shape[source.dim]
                rows = max(
                    missing(extent, runs_of(extent, source, ranks, rank), runs_of(extent, target, ranks, rank))
                    for rank in sample_ranks(ranks)
                )
                return rows * self.row_bytes(tensor, step.source, source.dim)
        return 0

    def row_bytes(self, tensor: TensorType, layout: Layout, dim: int) -> int:
        """The local bytes at one position of `dim`."""
        rows = self.estimate(local_shape(tensor.shape, layout, self.ranks)[dim])
        return self.local_bytes(tensor, layout) // max(rows, 1)

    def message_time(self, axis: int, sent_bytes: float) -> float:
        return self.direct[axis].latency + sent_bytes / self.direct[axis].bandwidth

    def wire_time(self, tensor: TensorType, step: Step) -> float:
        link = (self.direct if step.move in (Move.ALL_TO_ALL, Move.RECUT, Move.DISPATCH) else self.links)[step.axis]
        return self.sent_bytes(tensor, step) / link.bandwidth

    def copy_time(self, tensor: TensorType, step: Step) -> float:
        """Into a bucket and out of it."""
        return self.memory_time(self.local_bytes(tensor, step.source) + self.local_bytes(tensor, step.target))

    def worth_a_latency(self, axis: int) -> float:
        """The bytes that take as long as the latency does."""
        return self.links[axis].latency * self.links[axis].bandwidth

    def pace(self, axis: int) -> float:
        """The seconds of compute beside which one more collective is negligible.

        Overlap is arranged by this and not by the bandwidth, so it also works on a link slower than its profile.
        """
        return PACE * self.links[axis].latency

    def step_time(self, tensor: TensorType, step: Step, bucketed: bool = False) -> float:
        if not step.move.communicates or step.axis == self.mesh.time:
            return LOCAL_STEP
        latency = self.links[step.axis].latency * (BUCKETED_LATENCY if bucketed else 1)
        return latency + self.wire_time(tensor, step) + self.copy_time(tensor, step)

    def _reshard_time(self, tensor: TensorType, source: Layout, target: Layout, bucketed: frozenset[int]) -> float:
        steps = self.mesh.route(tensor.shape, source, target)
        return sum(self.step_time(tensor, step, step.axis in bucketed) for step in steps)

    def memory_time(self, touched_bytes: float) -> float:
        return touched_bytes / self.profile.memory_bandwidth

    def arithmetic_time(self, flops: float, itemsize: int) -> float:
        return flops / (self.profile.half_flops if itemsize <= 2 else self.profile.flops)


def cost_model(program: Program) -> CostModel:
    return program.memo(CostModel, program.mesh, program.options.profile, program.symbols)
