"""`plan`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.api.distribution import Rules, match_rules
from spmd_compiler.api.simulation import SimulatedMesh
from spmd_compiler.api.standard import parallel_dims
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import GiB, Options
from spmd_compiler.base.profiles import Profile, ProfileArgument
from spmd_compiler.capture.training_step import TrainingStep, trace_step
from spmd_compiler.planning.division import Division
from spmd_compiler.planning.layers import find_layers, unfolded
from spmd_compiler.planning.limits import MOST_BYTES, MOST_MESH_DIMS, MOST_RANKS, check_job, one_line
from spmd_compiler.planning.plans import Placements, Plan
from spmd_compiler.planning.search import Outcome, Search
from spmd_compiler.report import Report
from spmd_compiler.report.text import size_text, time_text
from spmd_compiler.sharding.mesh import LayoutArgument, Mesh, parse_placements

SHORTEST_FOLDED = 5  # fewer layers are traced one by one, which predicts their shared buckets better
SHORTEST_SMALL_FOLDED = 13  # the same for a model whose weights fill only a few buckets
TIE = 1 + 1e-4  # of plans that are this close, the first is taken: it is the most sharded

_UNITS = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}


def plan(
    module: nn.Module,
    inputs: Any,
    mesh: DeviceMesh | Mapping[str, int] | int,
    memory: int | float | str | None = None,
    *,
    hardware: ProfileArgument | None = None,
    autocast: torch.dtype | None = None,
    pinned: Rules | None = None,
    batch: LayoutArgument | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Plan:
    """The fastest layouts for training `module` on `inputs` with AdamW, in at most `memory` bytes on each rank.

    `mesh` is a DeviceMesh, sizes by name, or a number of ranks, whose mesh shapes are then searched too. Only the
    shapes of `module` and `inputs` are read, so both may be on the meta device. No rank communicates.
    """
    budget = parse_bytes(memory)
    check_job(module, inputs)
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise SpmdError(f"autocast is torch.bfloat16, torch.float16 or None, not {autocast!r}")
    device_type = mesh.device_type if isinstance(mesh, DeviceMesh) else "cuda"
    options = Options.parse({"profile": hardware} if hardware else {}, None, device_type, False)
    meshes = _meshes(mesh, options.profile.ranks_per_node)
    if len(meshes) > 1 and (pinned or batch):
        raise SpmdError("pinned layouts name mesh dimensions, so they need a mesh and not a number of ranks")
    pins = _parameter_pins(module, meshes[0], pinned or {})
    progress("tracing")
    step = _trace(module, inputs, pins, autocast, options.profile)
    outcomes, dims = [], parallel_dims(module)
    for each in meshes:
        fixed = Division(pins, _input_pins(step, each, batch))
        outcomes += Search(step, each, options, fixed, dims, budget, progress).run()
    if fitting := [outcome for outcome in outcomes if outcome.peak_bytes <= budget]:
        fastest = min(outcome.seconds for outcome in fitting)
        return _as_plan(module, step, next(outcome for outcome in fitting if outcome.seconds <= fastest * TIE))
    smallest = min(outcomes, key=lambda outcome: outcome.peak_bytes)
    kind, size = max(smallest.report.peak_usage.items(), key=lambda entry: entry[1])
    raise SpmdError(
        f"no plan fits in {size_text(budget)}. The smallest budget that does is {smallest.peak_bytes} bytes "
        f"({size_text(smallest.peak_bytes)}, at {time_text(smallest.seconds)} a step), "
        f"and {size_text(size)} of it is {kind}."
    )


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


def _parameter_pins(module: nn.Module, mesh: Mesh, rules: Rules) -> dict[str, Placements]:
    if placed := next((name for name, x in module.named_parameters() if isinstance(x, DTensor)), None):
        raise SpmdError(f"{placed} is a DTensor already; plan before distribute, and fix layouts with `pinned`")
    pins = match_rules(module, mesh.device_mesh, rules)
    for name, placements in pins.items():
        if not all(type(p) in (Shard, Replicate) for p in placements):
            raise SpmdError(f"a plan holds only Shard and Replicate, but {name} is pinned to {placements}")
    return pins


def _input_pins(step: TrainingStep, mesh: Mesh, batch: LayoutArgument | None) -> dict[str, Placements]:
    if batch is None:
        return {}
    return {
        name: parse_placements(batch if shape else {}, mesh.device_mesh, len(shape))
        for name, shape in step.inputs.items()
    }


def _trace(module: nn.Module, inputs: Any, pins: dict, autocast: torch.dtype | None, profile: Profile) -> TrainingStep:
    args, kwargs = (
        ((), inputs) if isinstance(inputs, Mapping) else ((inputs,) if isinstance(inputs, Tensor) else inputs, {})
    )
    layers, for_gpu = find_layers(module, pins), profile.native_collectives
    is_small = sum(x.nbytes for x in module.parameters()) < 4 * profile.bucket_bytes
    shortest = SHORTEST_SMALL_FOLDED if is_small else SHORTEST_FOLDED
    if any(len(names) >= shortest for names in layers.values()):
        try:
            return trace_step(module, tuple(args), kwargs, unfolded(layers, shortest), autocast, for_gpu)
        except Exception:  # the layers are not a chain. If the fault lies elsewhere, it shows again below.
            pass
    try:
        return trace_step(module, tuple(args), kwargs, unfolded(layers, math.inf), autocast, for_gpu)
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise SpmdError(
            f"{type(module).__name__} branches on the values of its tensors, which a plan cannot know"
        ) from error
    except SpmdError:
        raise
    except Exception as error:
        raise SpmdError(f"{type(module).__name__} cannot run a step on these inputs: {one_line(error)}") from error


def _as_plan(module: nn.Module, step: TrainingStep, outcome: Outcome) -> Plan:
    program, layouts = outcome.trial.program, outcome.trial.layouts
    mesh, parameters = program.mesh, dict(module.named_parameters())
    traced = {name: name for name in step.parameters} | {
        layer + name.removeprefix(first): name
        for first, alike in step.layers.items()
        for name in step.parameters
        if name.startswith(f"{first}.")
        for layer in alike
    }
    described = outcome.report.inputs
    inputs = {name: described[name] for name in step.inputs} | {name: described[traced[name]] for name in parameters}
    title = outcome.report.title
    if outcome.seconds != outcome.report.seconds:
        title += ", shown with every layer recomputed"
    return Plan(
        dict(zip(mesh.names, mesh.ranks, strict=True)),
        {name: tuple(x.shape) for name, x in parameters.items()},
        {name: layouts.parameters[traced[name]] for name in parameters},
        {name: layouts.state[traced[name]] for name in parameters},
        layouts.inputs,
        {
            "profile": program.options.profile,
            "keep_gathered_bytes": outcome.keep_gathered_bytes,
            "memory_price": program.options.memory_price * GiB,
            "recompute": outcome.recomputed,
        },
        outcome.seconds,
        outcome.peak_bytes,
        Report([dataclasses.replace(outcome.report, title=title, inputs=inputs)]),
    )
