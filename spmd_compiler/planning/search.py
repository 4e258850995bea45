"""Searches one mesh for the fastest training step that fits a memory budget."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import sympy
from torch import fx
from torch.distributed.tensor import Shard

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.memory import ACTIVATIONS, STATE, WEIGHTS
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.ir.nodes import is_backward
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.roles import write_to
from spmd_compiler.planning.division import Division, divide
from spmd_compiler.planning.keeping import worth_keeping
from spmd_compiler.planning.plans import Placements
from spmd_compiler.planning.staging import Staging
from spmd_compiler.planning.steps import TracedStep
from spmd_compiler.planning.trial import Layouts, Thrift, Trial
from spmd_compiler.sharding.layout import batch_axes, with_state
from spmd_compiler.sharding.mesh import Placed, cut_further

CLOSE_ENOUGH = 1.05  # what comes this near to the best so far is followed further
PRICE = 1.0  # with memory short, all that is not weights or state counts as much as this many steps
RECOMPUTING = 1.15  # times the compute, at least, once most layers are recomputed
LIGHT_SHARE = 0.6  # of the activations, at most, is saved by repeating only light ops
FULL_PIPELINE = 4  # micro-batches for each rank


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
    staging: Staging | None = None  # the step is then one rank's share
    micro_batches: int | None = None  # None: they are chosen

    def __post_init__(self) -> None:
        self.mesh, self.parameters = self.step.program.mesh, self.step.weights
        self.layers = tuple(name for names in self.step.layers.values() for name in names)
        self.outcomes: list[Outcome] = []
        self.fastest: dict[str, float] = {}  # by layouts
        self.unfinished: dict[str, Trial | None] = {}

    def run(self) -> list[Outcome]:
        """All that was tried. If none fits, the smallest that this search can reach is among them."""
        divisions = self._divisions()
        for may_save_less in (False, True):  # what fits as it is rules out most of the dearer trials
            for division in divisions:
                fastest = math.inf
                for layouts in self._storages(division):
                    if fastest < math.inf and self._resident_bytes(layouts) > self.budget:
                        break
                    if (seconds := self._try(layouts, may_save_less)) >= CLOSE_ENOUGH * fastest:
                        break  # storing more then only takes memory
                    fastest = min(fastest, seconds)
        return self.outcomes

    def _try(self, layouts: Layouts, may_save_less: bool) -> float:
        """The time of the fastest step that fits with these layouts."""
        count, key = len(self.outcomes), self._gist(layouts)
        if key not in self.fastest:
            self.say(f"{self.mesh}: trying layout {len(self.fastest) + 1}")
            self.unfinished[key] = self._in_micro_batches(layouts)
        if may_save_less and (trial := self.unfinished.pop(key, None)):
            self._save_less(trial)
        fitting = [each.seconds for each in self.outcomes[count:] if self._fits(each)]
        self.fastest[key] = min([self.fastest.get(key, math.inf), *fitting])
        return self.fastest[key]

    def _gist(self, layouts: Layouts) -> str:
        """Where one layer stands for many, layouts that differ only outside its matrices are not worth two trials."""
        many = [name for name, x in self.parameters.items() if Notes(x).repeats > 1 and x.meta["val"].ndim > 1]
        return str(
            ([layouts.parameters[x] for x in many], [layouts.state[x] for x in many], layouts.inputs)
            if many
            else layouts
        )

    def _is_beaten(self, seconds: float) -> bool:
        return any(self._fits(outcome) and outcome.seconds <= seconds for outcome in self.outcomes)

    def _divisions(self) -> list[Division]:
        """Solving one axis at a time finds a local optimum, so each axis goes first once."""
        axes, found = list(range(len(self.mesh.ranks))), []
        for first in [axis for axis in axes if self.mesh.ranks[axis] > 1] or [0]:
            self.say(f"{self.mesh}: dividing the work, from {self.mesh.names[first]} on")
            order = [first, *axes[:first], *axes[first + 1 :]]
            found.append(divide(self.step, self.pins, order))
        found = [each for each in found if each.seconds <= CLOSE_ENOUGH * min(other.seconds for other in found)]
        return [*self._recipes(), *found]

    def _recipes(self) -> Iterator[Division]:
        """`divide` sees neither that memory is short, nor that tokens can be sent to experts."""
        fastest, others = self._by_speed[0], self._by_speed[1:]
        if self.parallel_dims:
            yield self._recipe(fastest, self.parallel_dims, others)
        shapes = {name: x.meta["val"].shape for name, x in self.parameters.items() if "experts" in name}
        counts = {name: shape[0] for name, shape in shapes.items() if len(shape) == 3}
        ranks = self.mesh.ranks
        axes = [
            axis for axis in self._by_speed if ranks[axis] > 1 and not any(x % ranks[axis] for x in counts.values())
        ]
        for axis in (axes or [fastest]) if counts else ():
            yield self._recipe(axis, dict.fromkeys(counts, 0) if axes else {}, self._by_speed)

    def _recipe(self, parallel: int, dims: dict[str, int], data_axes: list[int]) -> Division:
        """These dims of the weights are cut along one axis, and the batch along the `data_axes`."""
        everywhere = Placed.replicated(self.mesh.device_mesh).placements
        cut = {name: with_state(everywhere, parallel, Shard(dim)) for name, dim in dims.items()}
        inputs = dict.fromkeys(self.step.inputs, everywhere)
        for name, node in self.step.inputs.items():
            left = list(node.meta["val"].shape[:2])  # rows, and then tokens
            for axis, ranks in enumerate(self.mesh.ranks):
                fitting = [dim for dim, size in enumerate(left) if size % ranks == 0]
                if axis in data_axes and ranks > 1 and fitting:
                    inputs[name] = with_state(inputs[name], axis, Shard(fitting[0]))
                    left[fitting[0]] //= ranks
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

    def _in_micro_batches(self, layouts: Layouts) -> Trial | None:
        """Tries as few as fit. Returns the trial from which dearer ways to save memory should start, if any."""
        counts = self._counts(layouts)
        trial = first = Trial(self.step, layouts, Thrift(counts[0]), self.staging)
        if self._suffices(first) or not any(map(is_backward, first.program.graph.nodes)):
            return None
        while (count := trial.thrift.micro_batches) < counts[-1] and not self._is_beaten(first.leanest.compute_seconds):
            trial = trial.but(micro_batches=max(self._fewest_that_fit(trial), next(x for x in counts if x > count)))
            if self._suffices(trial):
                return first
        return trial

    def _fewest_that_fit(self, trial: Trial) -> int:
        """An estimate of the micro-batches, or the most that there can be."""
        counts, resident = self._counts(trial.layouts), self._resident_bytes(trial.layouts)
        needed = trial.thrift.micro_batches * (trial.leanest.peak_bytes - resident) / max(self.budget - resident, 1)
        return next((count for count in counts if count >= needed), counts[-1])

    def _counts(self, layouts: Layouts) -> list[int]:
        """The numbers of micro-batches that divide a rank's rows. A pipeline needs enough to fill it."""
        name, node = max(self.step.inputs.items(), key=lambda entry: entry[1].meta["val"].numel())
        ranks = math.prod(self.mesh.ranks[axis] for axis in batch_axes([layouts.inputs[name]]))
        rows = max(math.prod(node.meta["val"].shape[:1]) // ranks, 1)
        fewest = min(rows, FULL_PIPELINE * self.staging.schedule.ranks if self.staging else 1)
        return [self.micro_batches] if self.micro_batches else [x for x in sympy.divisors(rows) if x >= fewest]

    def _suffices(self, trial: Trial) -> bool:
        self.outcomes.append(self._gathering_less(trial))
        return self._fits(self.outcomes[-1])

    def _save_less(self, free: Trial) -> None:
        """Tries recomputation, and a price on what is saved for backward."""
        seconds, excess = free.leanest.compute_seconds, free.leanest.peak_bytes - self.budget
        is_near = excess < LIGHT_SHARE * free.leanest.peak_usage[ACTIVATIONS]
        if self._is_beaten(max(seconds * (1 if is_near else RECOMPUTING), free.leanest.seconds / CLOSE_ENOUGH)):
            return
        self._recompute(free, is_near)
        if is_near or not self._is_beaten(math.inf):
            # The price follows from the layouts and not from the budget, so that a budget that is reported to fit does.
            movable = max(free.leanest.peak_bytes - sum(free.leanest.peak_usage[kind] for kind in (WEIGHTS, STATE)), 1)
            if not self._suffices(thrifty := free.but(memory_price=PRICE * free.leanest.seconds / movable)):
                self._recompute(thrifty, is_near)

    def _recompute(self, keeping: Trial, is_near: bool) -> None:
        """All of each layer. The memory that this frees goes to fewer micro-batches, and then to kept products."""
        if not self.layers or self._is_beaten(keeping.leanest.compute_seconds * (1 if is_near else RECOMPUTING)):
            return
        self.outcomes.append(lean := self._recomputing(keeping, keeping.but(recompute=self.layers)))
        if not self._fits(lean):
            return
        fewer = self._fewest_that_fit(lean.trial)
        if fewer < keeping.thrift.micro_batches and self._suffices(lean.trial.but(micro_batches=fewer)):
            lean = min(lean, self.outcomes[-1], key=lambda outcome: outcome.seconds)
        if not self._is_beaten(lean.seconds / RECOMPUTING):
            self._keep_products(keeping, lean)

    def _keep_products(self, keeping: Trial, lean: Outcome) -> None:
        """The memory that `lean` spends on gathered weights stays spent."""
        least = lean.trial.leanest.peak_bytes
        spare = allowed = self.budget - (least if lean.spared else lean.peak_bytes)
        for _ in range(2):  # a pipeline holds several micro-batches' products, so the first guess may be far off
            if not (kept := worth_keeping(lean.trial.program, allowed)):
                return
            trial = lean.trial.but(recompute_except=tuple(kept))
            if (taken := trial.leanest.peak_bytes - least) <= spare:
                self.outcomes.append(self._recomputing(keeping, trial))
                return
            allowed = sum(kept.values()) * spare / taken

    def _fits(self, outcome: Outcome) -> bool:
        return outcome.peak_bytes <= self.budget

    def _gathering_less(self, trial: Trial) -> Outcome:
        """Spends the memory that is left on keeping gathered weights for backward."""
        lean = Outcome.of(trial)
        everything = sum(node.meta["val"].nbytes * Notes(node).repeats for node in self.parameters.values())
        if (keep := int(min(self.budget - lean.peak_bytes, everything))) <= 0:
            return lean
        keeping = Outcome.of(trial, keep)
        if 0 < (excess := int(max(keeping.peak_bytes - self.budget, 0))) < keep:  # the peak has moved
            keeping = Outcome.of(trial, keep - excess)
        return keeping if self._fits(keeping) and keeping.seconds < lean.seconds else lean

    def _recomputing(self, keeping: Trial, trial: Trial) -> Outcome:
        """Estimates how few layers need be recomputed. The peak is convex in their number, so that errs upward."""
        lean = Outcome.of(trial)
        full, count = keeping.leanest, len(self.layers)
        if not self._fits(lean):
            return lean
        if self.staging or keeping.thrift.micro_batches > 1:  # each turn would gather and reduce, which costs more
            return self._gathering_less(lean.trial)
        kept = int(count * (self.budget - lean.peak_bytes) / (full.peak_bytes - lean.peak_bytes))
        return lean._replace(
            spared=kept,
            seconds=lean.seconds + kept / count * (full.seconds - lean.seconds),
            peak_bytes=lean.peak_bytes + kept * (full.peak_bytes - lean.peak_bytes) // count,
        )
