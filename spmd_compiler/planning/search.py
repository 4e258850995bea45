"""Searches one mesh for the fastest training step that fits a memory budget."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import fx
from torch.distributed.tensor import Shard

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.memory import STATE, WEIGHTS
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.ir.nodes import is_backward
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.roles import write_to
from spmd_compiler.planning.division import Division, divide
from spmd_compiler.planning.plans import Placements
from spmd_compiler.planning.steps import TracedStep
from spmd_compiler.planning.trial import Layouts, Trial
from spmd_compiler.sharding.layout import batch_axes, with_state
from spmd_compiler.sharding.mesh import Placed, cut_further

CLOSE_ENOUGH = 1.05  # what comes this near to the best so far is followed further
PRICE = 1.0  # with memory short, all that is not weights or state counts as much as this many steps


class Outcome(NamedTuple):
    trial: Trial
    report: GraphReport
    keep_gathered_bytes: int
    seconds: float
    peak_bytes: int
    spared: int = 0  # the two figures are estimates for when so many of the trial's last layers are not recomputed

    @staticmethod
    def of(trial: Trial, keep_gathered_bytes: int = 0) -> Outcome:
        report = trial.report(keep_gathered_bytes) if keep_gathered_bytes else trial.leanest
        return Outcome(trial, report, keep_gathered_bytes, report.seconds, report.peak_bytes)


@dataclasses.dataclass
class Search:
    step: TracedStep  # on the mesh that is searched
    pins: Division
    parallel_dims: dict[str, int]  # as `standard_rules` would cut the weights
    budget: float
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.mesh, self.parameters = self.step.program.mesh, self.step.weights
        self.layers = [name for names in self.step.layers.values() for name in names]
        self.outcomes: list[Outcome] = []

    def run(self) -> list[Outcome]:
        """All that was tried. If none fits, the smallest that this search can reach is among them."""
        tried: dict[str, float] = {}
        for division in self._divisions():
            fastest = math.inf
            for layouts in self._storages(division):
                if fastest < math.inf and self._resident_bytes(layouts) > self.budget:
                    break
                if (key := str(layouts)) not in tried:
                    self.say(f"{self.mesh}: trying layout {len(tried) + 1}")
                    count = len(self.outcomes)
                    self._economise(layouts)
                    tried[key] = min(
                        (each.seconds for each in self.outcomes[count:] if self._fits(each)), default=math.inf
                    )
                if tried[key] >= CLOSE_ENOUGH * fastest:  # storing more then only takes memory
                    break
                fastest = min(fastest, tried[key])
        return self.outcomes

    def _divisions(self) -> list[Division]:
        """Solving one axis at a time finds a local optimum, so each axis goes first once."""
        axes, found = list(range(len(self.mesh.ranks))), []
        for first in [axis for axis in axes if self.mesh.ranks[axis] > 1] or [0]:
            self.say(f"{self.mesh}: dividing the work, from {self.mesh.names[first]} on")
            order = [first, *axes[:first], *axes[first + 1 :]]
            found.append(divide(self.step, self.pins, order))
        found = [each for each in found if each.seconds <= CLOSE_ENOUGH * min(other.seconds for other in found)]
        return [*found, self._megatron()] if self.parallel_dims else found

    def _megatron(self) -> Division:
        """The usual recipe over the fastest links. It can win once memory is short, which `divide` does not see."""
        fastest, everywhere = self._by_speed[0], Placed.replicated(self.mesh.device_mesh).placements
        cut = {name: with_state(everywhere, fastest, Shard(dim)) for name, dim in self.parallel_dims.items()}
        inputs = dict.fromkeys(self.step.inputs, everywhere)
        for name, node in self.step.inputs.items():
            left = list(node.meta["val"].shape[:2])  # rows, and then tokens
            for axis, ranks in enumerate(self.mesh.ranks):
                if axis != fastest and (dims := [dim for dim, size in enumerate(left) if size % ranks == 0]):
                    inputs[name] = with_state(inputs[name], axis, Shard(dims[0]))
                    left[dims[0]] //= ranks
        return Division({name: cut.get(name, everywhere) for name in self.parameters}, inputs | self.pins.inputs)

    def _storages(self, division: Division) -> Iterator[Layouts]:
        """From full sharding, through hybrid sharding over the fastest links, to weights stored as they are used."""
        data_axes = batch_axes(division.inputs.values(), leading=2)  # rows or tokens

        def further(name: str, placements: Placements, axes: Iterable[int]) -> Placements:
            shape = self.parameters[name].meta["val"].shape
            axes = axes if len(shape) > 1 else data_axes.intersection(axes)  # a vector is not worth another collective
            return cut_further(Placed(self.mesh.device_mesh, placements), shape, axes).placements

        for count in range(len(self._by_speed), -1, -1):
            stored = {name: further(name, used, self._by_speed[:count]) for name, used in division.parameters.items()}
            stored |= {name: pin for name, pin in self.pins.parameters.items() if name in stored}
            state = {name: further(name, each, data_axes) for name, each in stored.items()}
            yield Layouts(stored, state if self.step.cuts_state else stored, division.inputs)

    @property
    def _by_speed(self) -> list[int]:
        links = cost_model(self.step.program).links
        return sorted(range(len(links)), key=lambda axis: (self.mesh.ranks[axis] == 1, -links[axis].bandwidth, -axis))

    def _resident_bytes(self, layouts: Layouts) -> int:
        """Weights, gradients and moments: a bound on the peak that needs no solving."""

        def held(node: fx.Node, placements: Placements) -> int:
            shards = math.prod(count for count, p in zip(self.mesh.ranks, placements, strict=True) if p.is_shard())
            return node.meta["val"].nbytes * Notes(node).repeats // shards

        owned = [(name, node) for name, node in self.parameters.items() if write_to(node)]  # for their gradients
        owned += [(name, node) for node in self.step.program.inputs if (name := Notes(node).owner)]
        weights = sum(held(node, layouts.parameters[name]) for name, node in self.parameters.items())
        return weights + sum(held(node, layouts.state[name]) for name, node in owned)

    def _economise(self, layouts: Layouts) -> None:
        """Tries dearer ways to save memory until one fits: a price on what is saved, and then recomputation."""
        free = Trial(self.step, layouts)
        self.outcomes.append(self._gathering_less(free))
        if self._fits(self.outcomes[-1]) or not any(map(is_backward, free.program.graph.nodes)):
            return
        if any(self._fits(outcome) and outcome.seconds <= free.leanest.compute_seconds for outcome in self.outcomes):
            return
        # The price follows from the layouts and not from the budget, so that a budget that is reported to fit does.
        movable = max(free.leanest.peak_bytes - sum(free.leanest.peak_usage[kind] for kind in (WEIGHTS, STATE)), 1)
        thrifty = Trial(self.step, layouts, PRICE * free.leanest.seconds / movable)
        self.outcomes.append(self._gathering_less(thrifty))
        for keeping in (free, thrifty) if self.layers else ():
            if keeping.leanest.peak_bytes > self.budget:
                self.outcomes.append(self._recomputing(keeping))

    def _fits(self, outcome: Outcome) -> bool:
        return outcome.peak_bytes <= self.budget

    def _gathering_less(self, trial: Trial) -> Outcome:
        """Spends the memory that is left on keeping gathered weights for backward."""
        lean = Outcome.of(trial)
        everything = sum(node.meta["val"].nbytes * Notes(node).repeats for node in self.parameters.values())
        if (keep := int(min(self.budget - lean.peak_bytes, everything))) <= 0:
            return lean
        keeping = Outcome.of(trial, keep)
        return keeping if self._fits(keeping) and keeping.seconds < lean.seconds else lean

    def _recomputing(self, keeping: Trial) -> Outcome:
        """Estimates how few layers need be recomputed. The peak is convex in their number, so that errs upward."""
        lean = Outcome.of(Trial(self.step, keeping.layouts, keeping.program.options.memory_price, self.layers))
        full, count = keeping.leanest, len(self.layers)
        if not self._fits(lean):
            return lean
        kept = int(count * (self.budget - lean.peak_bytes) / (full.peak_bytes - lean.peak_bytes))
        return lean._replace(
            spared=kept,
            seconds=lean.seconds + kept / count * (full.seconds - lean.seconds),
            peak_bytes=lean.peak_bytes + kept * (full.peak_bytes - lean.peak_bytes) // count,
        )
