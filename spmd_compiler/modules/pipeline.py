"""Puts runs of layers on the stages of a pipeline, balanced by their work."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import suggestion
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.schedules import SCHEDULES, Schedule
from spmd_compiler.sharding.stages import Pipeline, Stage

LOOKUP = 0.05  # the work for an element of an embedding, which is only updated, against that for one of a matrix
HEAD = 1.15  # likewise for the last matrix, which the loss follows
WORTH_HALVES = 1.04  # the busiest rank's work with whole layers, over that with halves, which are more to compile

# Within a transformer's layer, the parameters of its second half.
_FEED_FORWARD = re.compile(
    r"mlp|ffn|feed_?forward|moe|post_attention|\b(ln_?2|norm_?2|fc[12]|linear[12]|w[123]|(gate|up|down)(_proj)?)\b"
)


@dataclasses.dataclass(frozen=True)
class Units:
    """What a pipeline does not divide: each layer or its halves, and what comes before, between and after those."""

    work: tuple[float, ...]
    schedule: str | None = None
    stages: tuple[int, ...] | None = None  # for each unit, if a plan has fixed them
    second_halves: frozenset[int] = frozenset()

    def on(self, ranks: int) -> tuple[Schedule, tuple[int, ...]]:
        if (parts := len(self.work) - len(self.second_halves)) < ranks:
            raise SpmdError(f"a pipeline of {ranks} ranks needs as many layers, and the model has {parts} parts")
        schedule = Schedule(self.schedule or ("zero-bubble-v" if parts >= 2 * ranks else "zero-bubble"), ranks)
        return schedule, self.stages or _stages_of(self, schedule)


class InPipeline(Placement):
    """In a rule: the parameter belongs to this unit. Which stage that is depends on the size of the mesh."""

    def __init__(self, units: Units, unit: int) -> None:
        super().__init__()
        self.units, self.unit = units, unit

    def __repr__(self) -> str:
        return f"InPipeline(part {self.unit + 1} of {len(self.units.work)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InPipeline) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.units, self.unit))

    def __reduce__(self) -> tuple:
        return InPipeline, (self.units, self.unit)


def on_stage(number: int, schedule: Schedule) -> InPipeline:
    """As a plan fixes it."""
    return InPipeline(Units((1.0,) * schedule.stages, schedule.name, tuple(range(schedule.stages))), number)


def placed_by(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Placed:
    """On its stage's mesh, if one of the placements names a pipeline."""
    for axis, placement in enumerate(placements):
        if isinstance(placement, InPipeline):
            schedule, stages = placement.units.on(mesh.size(axis))
            stage = Stage(mesh, Pipeline(axis, schedule), stages[placement.unit])
            return Placed(stage.mesh if mesh.size(axis) > 1 else mesh, with_state(placements, axis, Replicate()))
    return Placed(mesh, placements)


def find_pipeline(placements: Mapping[str, tuple[Placement, ...]]) -> tuple[int, dict[str, InPipeline]] | None:
    """Its axis, and the placement along it of each parameter that is on a stage."""
    for axis, along in enumerate(zip(*placements.values(), strict=True)):
        if stages := {name: p for name, p in zip(placements, along, strict=True) if isinstance(p, InPipeline)}:
            return axis, stages
    return None


def pipeline_placements(module: nn.Module, schedule: str | None) -> dict[str, InPipeline]:
    """By each parameter's first name. A tied one belongs to its first unit, and is work for all that use it."""
    if schedule not in (None, *SCHEDULES):
        raise SpmdError(f"there is no schedule {schedule!r}{suggestion(str(schedule), list(SCHEDULES), cutoff=0)}")
    halved = [_halves(names) for names in units_of(module)]
    members = list(itertools.chain.from_iterable(halved))
    ends = itertools.accumulate(map(len, halved))
    second_halves = frozenset(end - 1 for end, parts in zip(ends, halved, strict=True) if len(parts) == 2)
    chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", 0)

    def work(name: str) -> float:
        x, owner = module.get_parameter(name), module.get_submodule(name.rpartition(".")[0])
        is_experts = chosen and x.ndim == 3 and "experts" in name
        return x.numel() * (LOOKUP if isinstance(owner, nn.Embedding) else chosen / len(x) if is_experts else 1)

    totals = [sum(map(work, names)) for names in members]
    units = Units((*totals[:-1], HEAD * totals[-1]), schedule, second_halves=second_halves)
    unit_of = {name: unit for unit, names in enumerate(members) for name in names}
    return {name: InPipeline(units, unit_of[name]) for name, _ in module.named_parameters()}


def units_of(module: nn.Module) -> list[list[str]]:
    """The names of their parameters. The layers are the members of the outermost lists, in the order of the module."""
    lists = (nn.ModuleList, nn.Sequential)

    def unit(name: str) -> str | None:
        path = name.split(".")
        for depth in range(len(path) - 1):
            if isinstance(module.get_submodule(".".join(path[:depth])), lists):
                return ".".join(path[: depth + 1])
        return None

    def is_early(name: str) -> bool:
        return not unit(name) and isinstance(module.get_submodule(name.rpartition(".")[0]), nn.Embedding)

    names = sorted((name for name, _ in module.named_parameters(remove_duplicate=False)), key=lambda x: not is_early(x))
    is_flat = not any(map(unit, names))  # then its children stand in for layers
    return [list(each) for _, each in itertools.groupby(names, (lambda x: x.partition(".")[0]) if is_flat else unit)]


def _halves(names: list[str]) -> list[list[str]]:
    """A wrong guess makes a pipeline slower, and changes no value."""
    second = list(filter(_FEED_FORWARD.search, names))
    return [[name for name in names if name not in second], second] if 0 < len(second) < len(names) else [names]


@functools.lru_cache(maxsize=64)
def _stages_of(units: Units, schedule: Schedule) -> tuple[int, ...]:
    layer_of = list(itertools.accumulate((x not in units.second_halves for x in range(1, len(units.work))), initial=0))
    by_layer = balanced(_totals(layer_of, units.work), schedule)
    whole, halved = tuple(by_layer[layer] for layer in layer_of), balanced(units.work, schedule)

    def busiest(stages: Iterable[int]) -> float:
        return max(_totals(map(schedule.rank_of, stages), units.work))

    return halved if busiest(whole) > WORTH_HALVES * busiest(halved) else whole


def _totals(owners: Iterable[int], work: Iterable[float]) -> list[float]:
    totals: dict[int, float] = collections.defaultdict(float)
    for owner, each in zip(owners, work, strict=True):
        totals[owner] += each
    return list(totals.values())


def balanced(work: Sequence[float], schedule: Schedule) -> tuple[int, ...]:
    """The stage of each unit. From equal shares, a boundary moves while that relieves the busiest ranks."""
    done, count = [0.0, *itertools.accumulate(work)], schedule.stages
    starts = [min(range(len(done)), key=lambda at: abs(done[at] - done[-1] * stage / count)) for stage in range(count)]
    ranks = list(map(schedule.rank_of, range(count)))

    def burden(starts: list[int]) -> tuple[list[float], float]:
        by_stage = [done[stop] - done[start] for start, stop in itertools.pairwise([*starts, len(work)])]
        return sorted(_totals(ranks, by_stage), reverse=True), sum(x * x for x in by_stage)

    def neighbours() -> list[list[int]]:
        spans = itertools.combinations_with_replacement(range(1, count), 2)
        moved = [[at + by * (low <= s <= high) for s, at in enumerate(starts)] for low, high in spans for by in (-1, 1)]
        return [each for each in moved if all(a < b for a, b in itertools.pairwise([*each, len(work)]))]

    for stage in range(1, count):  # no stage is empty, if there are units enough
        starts[stage] = min(max(starts[stage], starts[stage - 1] + 1), max(len(work) - count + stage, stage))
    while (best := min([starts, *neighbours()], key=burden)) is not starts:
        starts = best
    return tuple(sum(start <= unit for start in starts) - 1 for unit in range(len(work)))
