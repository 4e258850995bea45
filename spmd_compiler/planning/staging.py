"""Prices a pipeline. One rank's layers go through the passes, and the schedule is played with their times."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from spmd_compiler.base.profiles import Link
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.course import Job, play
from spmd_compiler.cost.memory import ACTIVATIONS, local_bytes
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.ir.nodes import is_backward, is_heavy
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import awaited_by
from spmd_compiler.modules.pipeline import InPipeline
from spmd_compiler.planning.steps import TracedStep
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.mesh import Mesh, SimulatedMesh
from spmd_compiler.sharding.schedules import Action, Schedule

STEADY = 4  # micro-batches for each rank. Each further one adds only the busiest rank's time.


@dataclasses.dataclass(frozen=True, eq=False)
class Staging:
    mesh: Mesh  # the whole one
    axis: int
    schedule: Schedule
    stages: Mapping[str, int]  # of the parameters
    layers: list[dict[str, float]]  # on each stage: how many there are like each traced one
    link: Link

    @staticmethod
    def of(step: TracedStep, module: nn.Module, axis: int, placements: Mapping[str, InPipeline]) -> Staging:
        mesh = step.program.mesh
        units = next(iter(placements.values())).units
        schedule, by_unit = units.on(mesh.ranks[axis])
        stages = {name: by_unit[each.unit] for name, each in placements.items()}
        layers: list[dict[str, float]] = [collections.defaultdict(float) for _ in range(schedule.stages)]
        for traced, alike in step.layers.items():
            for name in alike:
                own = {placements[x].unit for x, _ in module.get_submodule(name).named_parameters(name)}
                for unit in sorted(own):
                    layers[by_unit[unit]][traced] += units.work[unit] / sum(units.work[x] for x in own)
        link = step.program.options.profile.link(2, mesh.span(axis), ring=False)
        return Staging(mesh, axis, schedule, stages, layers, link)

    @functools.cached_property
    def share(self) -> collections.Counter[str]:
        """The layers of the rank that has the most, rounded up."""
        by_rank: list[dict[str, float]] = [collections.defaultdict(float) for _ in range(self.schedule.ranks)]
        for stage, layers in enumerate(self.layers):
            for layer, count in layers.items():
                by_rank[self.schedule.rank_of(stage)][layer] += count
        most = max(by_rank, key=lambda counts: sum(counts.values()))
        return collections.Counter({layer: math.ceil(round(count, 6)) for layer, count in most.items()})

    def one_rank(self, step: TracedStep) -> TracedStep:
        """It also has the embedding and the head, so its memory is on the safe side."""
        mesh = SimulatedMesh(with_state(self.mesh.ranks, self.axis, 1), self.mesh.names)
        step, share = step.copy().on(mesh, step.program.options), self.share
        for node in step.program.graph.nodes:
            if layer := Notes(node).layer:
                Notes(node).repeats = max(share[layer], 1)
        return step

    def report(self, program: Program, alone: GraphReport) -> GraphReport:
        """From the report on that rank if it never had to wait for another."""
        by_turn = [at for at, event in enumerate(alone.events) if event.turn is not None] or range(len(alone.events))
        turns = program.mesh.ranks[-1] if program.has_micro_batches else 1
        busy = sum(x.end - x.start for x in alone.schedule[0] if x.kind == "M") if turns > 1 else alone.seconds
        seconds = _seconds_by_part(program)
        stretch = busy / turns / sum(each * max(self.share[layer], 1) for (layer, _), each in seconds.items())
        seam = max(local_bytes(program, node) for node in program.graph.find_nodes(op="call_function", target=ops.seam))
        played = min(turns, STEADY * self.schedule.ranks)
        hop, actions = self.link.latency + seam / self.link.bandwidth, self.schedule.actions(played)

        def work(kinds: str, stage: int) -> float:
            counts = self.layers[stage] | {"": float(stage == self.schedule.stages - 1)}
            return stretch * sum(count * seconds[layer, kind] for layer, count in counts.items() for kind in kinds)

        lanes = play([[job for action in each for job in self._job(action, work, hop)] for each in actions])
        surplus = max(map(self._most_in_flight, actions)) / self.share.total() - 1
        events = list(alone.events)
        seams = [at for at in by_turn if events[at].name == "seam"]
        forward = seams[: max(len(seams) // 2, 2)]
        saved = events[forward[-1]].usage[ACTIVATIONS] - events[forward[0] - 1].usage[ACTIVATIONS]
        for at in by_turn:
            usage = events[at].usage
            events[at] = events[at]._replace(usage=usage | {ACTIVATIONS: usage[ACTIVATIONS] + int(surplus * saved)})
        period = max(sum(slot.end - slot.start for slot in slots) for slots in lanes) / played
        total = alone.seconds - busy + max(slots[-1].end for slots in lanes) + (turns - played) * period
        scale = total / alone.seconds
        events = [event._replace(start=event.start * scale) for event in events]
        title = f"{alone.title.partition(' on ')[0]} on {self.mesh}, in {turns} micro-batches"
        return dataclasses.replace(alone, title=title, events=events, seconds=total, schedule=lanes)

    def _job(self, action: Action, work: Callable[[str, int], float], hop: float) -> Iterator[Job]:
        kind, stage, turn = action
        if kind in ("F", "I", "B", "W"):
            way, source = ("F", stage - 1) if kind == "F" else ("B", stage + 1)
            needs = [(way, source, turn)] if kind != "W" and source in range(self.schedule.stages) else []
            yield Job(
                work("IW" if kind == "B" else kind, stage),
                kind,
                needs,
                {} if kind == "W" else {(way, stage, turn): hop},
            )

    def _most_in_flight(self, actions: list[Action]) -> float:
        """Layers whose activations a rank holds at once."""
        changes = {"F": 1, "B": -1, "W": -1}
        return max(itertools.accumulate(changes.get(x.kind, 0) * sum(self.layers[x.stage].values()) for x in actions))


def _seconds_by_part(program: Program) -> dict[tuple[str, str], float]:
    """The compute for one micro-batch, by traced layer ("" for the rest) and by forward, backward and weights."""
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    sections = program.course.sections if program.course else []
    graphs = [each.program for each in sections if each.kind == "M" or not program.has_micro_batches] or [program]
    for graph in graphs:
        urgent = awaited_by(graph.graph)
        for node in graph.graph.nodes:
            kind = "F" if not is_backward(node) else "W" if is_heavy(node) and node not in urgent else "I"
            seconds[Notes(node).layer or "", kind] += node_time(graph, node)
    return seconds
