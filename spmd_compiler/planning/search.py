"""Searches one mesh for the fastest training step that fits a memory budget."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch.distributed.tensor import Shard

from spmd_compiler.base.options import Options
from spmd_compiler.capture.training_step import TrainingStep
from spmd_compiler.cost.memory import STATE, WEIGHTS
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.ir.program import NAME, PARAMETER, Program, repeats
from spmd_compiler.planning.division import Division, divide
from spmd_compiler.planning.plans import Placements
from spmd_compiler.planning.trial import Layouts, Trial
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.mesh import Mesh, Placed, cut_further
from spmd_compiler.sharding.sizes import Symbols

CLOSE_ENOUGH = 1.05  # what comes this near to the best so far is followed further
PRICE = 1.0  # with memory short, all that is not weights or state counts as much as this many steps


class Outcome(NamedTuple):
    trial: Trial
    report: GraphReport
    keep_gathered_bytes: int
    recomputed: list[str]
    seconds: float
    peak_bytes: int


@dataclasses.dataclass
class Search:
    step: TrainingStep
    mesh: Mesh
    options: Options
    pins: Division
    parallel_dims: dict[str, int]  # as `standard_rules` would cut the weights
    budget: float
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        step = self.step
        self.program = Program(step.module, self.mesh, self.options, Symbols(), step.fake_mode)
        self.layers = [name for names in step.layers.values() for name in names]
        placeholders = step.module.graph.find_nodes(op="placeholder")
        self.parameters = {node.meta[NAME]: node for node in placeholders if node.meta.get(PARAMETER)}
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
            found.append(divide(self.program.copy(), self.step.trained, self.pins, order))
        found = [each for each in found if each.seconds <= CLOSE_ENOUGH * min(other.seconds for other in found)]
        return found + [self._megatron()] * bool(self.parallel_dims)

    def _megatron(self) -> Division:
        """The usual recipe over the fastest links. It can win once memory is short, which `divide` does not see."""
        fastest, everywhere = self._by_speed[0], Placed.replicated(self.mesh.device_mesh).placements
        cut = {name: with_state(everywhere, fastest, Shard(dim)) for name, dim in self.parallel_dims.items()}
        inputs = dict.fromkeys(self.step.inputs, everywhere)
        for name, shape in self.step.inputs.items():
            left = list(shape[:2])  # rows, and then tokens
            for axis, ranks in enumerate(self.mesh.ranks):
                if axis != fastest and (dims := [dim for dim, size in enumerate(left) if size % ranks == 0]):
                    inputs[name] = with_state(inputs[name], axis, Shard(dims[0]))
                    left[dims[0]] //= ranks
        return Division({name: cut.get(name, everywhere) for name in self.parameters}, inputs | self.pins.inputs)

    def _storages(self, division: Division) -> Iterator[Layouts]:
        """From full sharding, through hybrid sharding over the fastest links, to weights stored as they are used."""
        data_axes = {axis for each in division.inputs.values() for axis, p in enumerate(each) if p.is_shard()}

        def further(name: str, placements: Placements, axes: Iterable[int]) -> Placements:
            shape = self.parameters[name].meta["val"].shape
            axes = axes if len(shape) > 1 else data_axes.intersection(axes)  # a vector is not worth another collective
            return cut_further(Placed(self.mesh.device_mesh, placements), shape, axes).placements

        for count in range(len(self._by_speed), -1, -1):
            stored = {name: further(name, used, self._by_speed[:count]) for name, used in division.parameters.items()}
            stored |= {name: pin for name, pin in self.pins.parameters.items() if name in stored}
            yield Layouts(
                stored, {name: further(name, each, data_axes) for name, each in stored.items()}, division.inputs
            )

    @property
    def _by_speed(self) -> list[int]:
        links = self.program.cost.links
        return sorted(range(len(links)), key=lambda axis: (self.mesh.ranks[axis] == 1, -links[axis].bandwidth, -axis))

    def _resident_bytes(self, layouts: Layouts) -> int:
        """Weights, gradients and moments: a bound on the peak that needs no solving."""

        def held(name: str, placements: tuple) -> int:
            node, ranks = self.parameters[name], self.mesh.ranks
            shards = math.prod(count for count, p in zip(ranks, placements, strict=True) if p.is_shard())
            return node.meta["val"].nbytes * repeats(node) // shards

        weights = sum(held(*each) for each in layouts.parameters.items())
        return weights + 3 * sum(held(name, layouts.state[name]) for name in self.step.trained)

    def _economise(self, layouts: Layouts) -> None:
        """Tries dearer ways to save memory until one fits: a price on what is saved, and then recomputation."""
        free = Trial(self.step, self.program, layouts)
        self.outcomes.append(self._gathering_less(free))
        if self._fits(self.outcomes[-1]) or not self.step.trained:
            return
        if any(self._fits(outcome) and outcome.seconds <= free.leanest.compute_seconds for outcome in self.outcomes):
            return
        # The price follows from the layouts and not from the budget, so that a budget that is reported to fit does.
        movable = max(free.leanest.peak_bytes - sum(free.leanest.peak_usage[kind] for kind in (WEIGHTS, STATE)), 1)
        options = dataclasses.replace(self.options, memory_price=PRICE * free.leanest.seconds / movable)
        priced = dataclasses.replace(self.program, options=options)
        thrifty = Trial(self.step, priced, layouts)
        self.outcomes.append(self._gathering_less(thrifty))
        for program, keeping in [(self.program, free), (priced, thrifty)] if self.layers else []:
            if keeping.leanest.peak_bytes > self.budget:
                self.outcomes.append(self._recomputing(program, keeping))

    def _fits(self, outcome: Outcome) -> bool:
        return outcome.peak_bytes <= self.budget

    def _gathering_less(self, trial: Trial) -> Outcome:
        """Spends the memory that is left on keeping gathered weights for backward."""
        lean = _outcome(trial, trial.leanest, 0, [])
        everything = sum(node.meta["val"].nbytes * repeats(node) for node in self.parameters.values())
        if (keep := int(min(self.budget - lean.peak_bytes, everything))) <= 0:
            return lean
        keeping = _outcome(trial, trial.report(keep), keep, [])
        return keeping if self._fits(keeping) and keeping.seconds < lean.seconds else lean

    def _recomputing(self, program: Program, keeping: Trial) -> Outcome:
        """Recomputes as few layers as fit. The peak is convex in their number, so interpolating errs upward."""

        def recomputing(layers: list[str]) -> Outcome:
            trial = Trial(self.step, program, keeping.layouts, layers)
            return _outcome(trial, trial.leanest, 0, layers)

        lean, full, count = recomputing(self.layers), keeping.leanest, len(self.layers)
        kept = self._fits(lean) and int(count * (self.budget - lean.peak_bytes) / (full.peak_bytes - lean.peak_bytes))
        if kept and len(self.step.layers) == count:  # every layer was traced
            return fewer if self._fits(fewer := recomputing(self.layers[:-kept])) else lean
        if not kept or len(self.step.layers) > 1:
            return lean
        return lean._replace(
            recomputed=self.layers[:-kept],
            seconds=lean.seconds + kept / count * (full.seconds - lean.seconds),
            peak_bytes=lean.peak_bytes + kept * (full.peak_bytes - lean.peak_bytes) // count,
        )


def _outcome(trial: Trial, report: GraphReport, keep_gathered_bytes: int, recomputed: list[str]) -> Outcome:
    return Outcome(trial, report, keep_gathered_bytes, recomputed, report.seconds, report.peak_bytes)
