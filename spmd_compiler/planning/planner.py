"""`plan`."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.garbage import collecting_rarely
from spmd_compiler.base.options import GiB, Options
from spmd_compiler.base.profiles import Profile, ProfileArgument
from spmd_compiler.modules.matching import Rules, match_rules
from spmd_compiler.modules.pipeline import InPipeline, find_pipeline, on_stage, pipeline_placements
from spmd_compiler.modules.standard import parallel_dims
from spmd_compiler.planning.division import Division
from spmd_compiler.planning.holdings import Holdings
from spmd_compiler.planning.layers import find_layers, parted, unfolded, with_constant_input
from spmd_compiler.planning.limits import MOST_BYTES, MOST_MESH_DIMS, MOST_RANKS, check_job, one_line
from spmd_compiler.planning.plans import Placements, Plan
from spmd_compiler.planning.rivals import remedy, rivals, sketch
from spmd_compiler.planning.search import CLOSE_ENOUGH, Outcome, Search
from spmd_compiler.planning.staging import Staging
from spmd_compiler.planning.steps import Job, TracedStep, ordinary_step
from spmd_compiler.planning.trial import Layouts, Trial
from spmd_compiler.report import Report
from spmd_compiler.report.text import size_text, time_text
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.mesh import LayoutArgument, Mesh, SimulatedMesh, parse_placements

SHORTEST_FOLDED = 5  # fewer layers are traced one by one, which predicts their shared buckets better
SHORTEST_SMALL_FOLDED = 13  # the same for a model whose weights fill only a few buckets
TIE = 1 + 1e-4  # of plans that are this close and cut their inputs as often, the first is the most sharded
MOST_PIPELINE_RANKS = 16

_UNITS = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}


@collecting_rarely()
def plan(
    module: nn.Module | Callable[..., Any],
    inputs: Any,
    mesh: DeviceMesh | Mapping[str, int] | int,
    memory: int | float | str | None = None,
    *,
    hardware: ProfileArgument | None = None,
    autocast: torch.dtype | None = None,
    pinned: Rules | None = None,
    batch: LayoutArgument | None = None,
    micro_batches: int | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Plan:
    """The fastest layouts for a step on `inputs`, in at most `memory` bytes on each rank.

    `module` is the user's step, or a module, which then gets an ordinary one. `mesh` is a DeviceMesh, sizes by name, or
    a number of ranks, whose mesh shapes are then searched too. Only shapes are read, so all may be on the meta device.
    Nothing runs, and no rank communicates.
    """
    budget = parse_bytes(memory)
    device_type = mesh.device_type if isinstance(mesh, DeviceMesh) else None
    given = {"check_ranks": False, "profile": hardware, "micro_batches": micro_batches}
    options = Options.parse({name: x for name, x in given.items() if x is not None}, device_type or "cuda")
    meshes = _meshes(mesh, options.profile.ranks_per_node)
    if len(meshes) > 1 and (pinned or batch):
        raise SpmdError("pinned layouts name mesh dimensions, so they need a mesh and not a number of ranks")
    job = _job(module, inputs, autocast, meshes[0], device_type or options.profile.device_type)
    pins, staged = _parameter_pins(job.module, meshes[0], pinned or {})
    progress("tracing")
    step = _trace(job, getattr(module, "__name__", type(module).__name__), pins, options.profile, bool(staged))
    outcomes: list[Outcome] = []

    def search(step: TracedStep, staging: Staging | None = None) -> list[Outcome]:
        fixed = Division(pins, _input_pins(step, step.program.mesh, batch))
        step = staging.one_rank(step) if staging else step
        return Search(step, fixed, parallel_dims(job.module), budget, progress, staging, micro_batches).run()

    steps = [step.on(each, options) for each in meshes]
    for each in steps:
        outcomes += search(each, staged and Staging.of(each, job.module, *staged))
    for each in steps if not (pinned or batch) else ():
        if _may_gain_from_stages(each, [x for x in outcomes if x.peak_bytes <= budget]):
            outcomes += search(each, Staging.of(each, job.module, 0, pipeline_placements(job.module, None)))
    if fitting := [outcome for outcome in outcomes if outcome.peak_bytes <= budget]:
        fastest = min(outcome.seconds for outcome in fitting)
        best = max((outcome for outcome in fitting if outcome.seconds <= fastest * TIE), key=_input_cuts)
        settled = _settled(job, best, budget)
        return dataclasses.replace(_as_plan(job.module, settled), rivals=rivals(best, outcomes, budget))
    smallest = min(outcomes, key=lambda outcome: outcome.peak_bytes)
    kind, size = max(smallest.report.peak_usage.items(), key=lambda entry: entry[1])
    raise SpmdError(
        f"no plan fits in {size_text(budget)}. The smallest budget that does is {smallest.peak_bytes} bytes "
        f"({size_text(smallest.peak_bytes)}, at {time_text(smallest.seconds)} a step), "
        f"and {size_text(size)} of it is {kind}. That is with {sketch(smallest)}. {remedy(kind)}"
    )


def _input_cuts(outcome: Outcome) -> int:
    """The solver can cut a replicated batch for free, but then every rank must load all of it."""
    return sum(each.is_shard() for placements in outcome.trial.layouts.inputs.values() for each in placements)


def _may_gain_from_stages(step: TracedStep, fitting: list[Outcome]) -> bool:
    """Along the first axis, whose links are the slowest. Stages hide only communication, and save only memory."""
    ranks, layers = step.program.mesh.ranks[0], sum(len(names) for names in step.layers.values() if len(names) > 1)
    rows = max(math.prod(x.meta["val"].shape[:1]) for x in step.inputs.values())
    best = min(fitting, key=lambda outcome: outcome.seconds, default=None)
    is_tight = not best or best.trial.thrift.recompute or best.seconds > CLOSE_ENOUGH * best.report.compute_seconds
    return bool(is_tight) and 1 < ranks <= min(layers // 2, MOST_PIPELINE_RANKS) and rows >= ranks


def parse_bytes(memory: int | float | str | None) -> float:
    if memory is None:
        return math.inf
    match = re.fullmatch(r"\s*(\d+(?:_\d+)*\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?|)b?\s*", str(memory).lower())
    budget = float(match[1]) * _UNITS[match[2]] if match else 0
    if not 1 <= budget <= MOST_BYTES:
        raise SpmdError(
            f"a memory budget is from 1 to 2**60 bytes, as a number or a size such as '70GiB', not {memory!r}"
        )
    return budget


def mesh_sizes(mesh: Mapping[str, int] | int) -> list[int]:
    sizes = list(mesh.values()) if isinstance(mesh, Mapping) else [mesh]
    if not 0 < len(sizes) <= MOST_MESH_DIMS or not all(type(size) is int and size > 0 for size in sizes):
        raise SpmdError(f"a mesh has 1 to {MOST_MESH_DIMS} dimensions, each of a positive whole size, not {mesh!r}")
    if isinstance(mesh, Mapping) and not all(isinstance(name, str) and name for name in mesh):
        raise SpmdError(f"the dimensions of a mesh are named by strings, not as in {mesh!r}")
    if math.prod(sizes) > MOST_RANKS:
        raise SpmdError(f"a plan is for at most {MOST_RANKS} ranks, not for {math.prod(sizes)}")
    return sizes


def _meshes(mesh: DeviceMesh | Mapping[str, int] | int, ranks_per_node: int) -> list[Mesh]:
    if isinstance(mesh, DeviceMesh):
        mesh = dict(zip(Mesh(mesh).names, mesh.shape, strict=True))
    sizes = mesh_sizes(mesh)
    if isinstance(mesh, Mapping):
        return [SimulatedMesh(sizes, tuple(mesh))]
    inner = [size for size in range(2, min(ranks_per_node + 1, mesh)) if mesh % size == 0]
    shapes = [{"outer": mesh}] + [{"outer": mesh // size, "inner": size} for size in inner]
    if inner and (rest := mesh // inner[-1]):
        middle = [size for size in (2, 4, 8, 16, 32) if rest % size == 0 and size < rest]
        shapes += [{"outer": rest // size, "middle": size, "inner": inner[-1]} for size in middle]
    return [SimulatedMesh(list(shape.values()), tuple(shape)) for shape in shapes]


def _job(given: Any, inputs: Any, autocast: torch.dtype | None, mesh: Mesh, device_type: str) -> Job:
    if not callable(given):
        raise SpmdError(f"plan takes a step or an nn.Module, not a {type(given).__name__}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise SpmdError(f"autocast is torch.bfloat16, torch.float16 or None, not {autocast!r}")
    if autocast and not isinstance(given, nn.Module):
        raise SpmdError("`autocast` is for planning a module; a step is planned under its own torch.autocast")
    step = ordinary_step(given, autocast) if isinstance(given, nn.Module) else given
    holdings = Holdings(step, inputs)
    module = given if isinstance(given, nn.Module) else holdings.root()
    check_job(module, inputs)
    return Job(step, inputs, holdings, module, mesh, device_type)


def _parameter_pins(
    module: nn.Module, mesh: Mesh, rules: Rules
) -> tuple[dict[str, Placements], tuple[int, dict[str, InPipeline]] | None]:
    """Also the axis and the placements of a pipeline, which the first result leaves out."""
    if placed := next((name for name, x in module.named_parameters() if isinstance(x, DTensor)), None):
        raise SpmdError(f"{placed} is a DTensor already; plan before distribute, and fix layouts with `pinned`")
    pins = match_rules(module, mesh.device_mesh, rules)
    for name, placements in pins.items():
        if not all(type(p) in (Shard, Replicate, InPipeline) for p in placements):
            raise SpmdError(f"a plan holds only Shard and Replicate, but {name} is pinned to {placements}")
    if not (pipeline := find_pipeline(pins)):
        return pins, None
    axis, stages = pipeline
    if missing := [name for name, _ in module.named_parameters() if name not in stages]:
        raise SpmdError(f"a pipeline is pinned, but {missing[0]} is on none of its stages")
    return {name: with_state(each, axis, Replicate()) for name, each in pins.items()}, pipeline


def _input_pins(step: TracedStep, mesh: Mesh, batch: LayoutArgument | None) -> dict[str, Placements]:
    if batch is None:
        return {}
    ndims = {name: node.meta["val"].ndim for name, node in step.inputs.items()}
    return {name: parse_placements(batch if ndim else {}, mesh.device_mesh, ndim) for name, ndim in ndims.items()}


def _trace(job: Job, name: str, pins: dict, profile: Profile, is_staged: bool) -> TracedStep:
    layers = find_layers(job.module, pins)
    is_small = sum(x.nbytes for x in job.module.parameters()) < 4 * profile.bucket_bytes
    short = unfolded(layers, 2 if is_staged else SHORTEST_SMALL_FOLDED if is_small else SHORTEST_FOLDED)
    if any(len(names) > 1 for names in short.values()):
        with contextlib.suppress(Exception):  # they are not a chain. If the fault lies elsewhere, it shows again below.
            step = job.trace(short)
            unlike = with_constant_input(step.program)
            return job.trace(parted(short, unlike)) if unlike else step
    try:
        step = job.trace(unfolded(layers, math.inf))
    except Exception as error:
        raise SpmdError(f"{name} cannot run a step on these inputs as one graph: {one_line(error)}") from error
    if is_staged:
        raise SpmdError(f"a pipeline is planned only for a chain of alike layers, which {name} does not have")
    return step


def _settled(job: Job, estimate: Outcome, budget: float) -> Outcome:
    """Tries the very layers that are to be recomputed, so that the plan's figures are those of its report."""
    trial, spared = estimate.trial, estimate.spared
    layouts, options = _for_all_layers(trial), trial.program.options
    while spared:
        recomputed = trial.thrift.recompute[:-spared]
        step, layers = trial.step, parted(trial.step.layers, recomputed)
        if layers != step.layers:
            step = job.trace(layers).on(step.program.mesh, options)
        if (
            outcome := Outcome.of(Trial(step, layouts, trial.thrift._replace(recompute=recomputed)))
        ).peak_bytes <= budget:
            return outcome
        spared = spared * 3 // 4
    return Outcome.of(trial, estimate.keep_gathered_bytes)


def _traced_names(step: TracedStep) -> dict[str, str]:
    """For each parameter, the one that stands for it."""
    return {name: name for name in step.weights} | {
        layer + name.removeprefix(first): name
        for first, alike in step.layers.items()
        for name in step.weights
        if name.startswith(f"{first}.")
        for layer in alike
    }


def _for_all_layers(trial: Trial) -> Layouts:
    traced, (parameters, state, inputs) = _traced_names(trial.step), trial.layouts
    return Layouts({k: parameters[v] for k, v in traced.items()}, {k: state[v] for k, v in traced.items()}, inputs)


def _as_plan(module: nn.Module, outcome: Outcome) -> Plan:
    trial, parameters = outcome.trial, dict(module.named_parameters())
    staging, options, layouts = trial.staging, trial.program.options, _for_all_layers(trial)
    mesh, placements = staging.mesh if staging else trial.step.program.mesh, dict(layouts.parameters)
    for name in parameters if staging else ():
        assert staging
        placements[name] = with_state(placements[name], staging.axis, on_stage(staging.stages[name], staging.schedule))
    traced, described = _traced_names(trial.step), outcome.report.inputs
    inputs = {name: described[name] for name in layouts.inputs} | {name: described[traced[name]] for name in parameters}
    return Plan(
        dict(zip(mesh.names, mesh.ranks, strict=True)),
        {name: tuple(x.shape) for name, x in parameters.items()},
        {name: placements[name] for name in parameters},
        {name: layouts.state[name] for name in parameters},
        layouts.inputs,
        {
            "profile": options.profile,
            "keep_gathered_bytes": outcome.keep_gathered_bytes,
            "memory_price": options.memory_price * GiB,
            "recompute": list(trial.thrift.recompute),
            "recompute_except": list(trial.thrift.recompute_except),
            "micro_batches": trial.thrift.micro_batches,
        },
        outcome.seconds,
        outcome.peak_bytes,
        Report([dataclasses.replace(outcome.report, inputs=inputs)]),
    )
