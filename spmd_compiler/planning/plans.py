"""A plan, its file, and how it reaches the compiler."""

import dataclasses
import math
import os
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from spmd_compiler.base import stored
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import attach_plan
from spmd_compiler.base.profiles import Profile
from spmd_compiler.modules.pipeline import find_pipeline, on_stage
from spmd_compiler.report import Report
from spmd_compiler.report.text import size_text, time_text
from spmd_compiler.sharding.layout import with_state
from spmd_compiler.sharding.schedules import SCHEDULES, Schedule
lazy from spmd_compiler.capture import inductor

Placements = tuple[Placement, ...]


@dataclasses.dataclass
class Plan:
    mesh: dict[str, int]
    shapes: dict[str, tuple[int, ...]]  # of the parameters
    parameters: dict[str, Placements]
    state: dict[str, Placements]  # of each parameter's optimizer state
    inputs: dict[str, Placements]
    options: dict[str, Any]  # for the backend
    seconds: float  # predicted, for a step
    peak_bytes: int  # predicted, on one rank
    report: Report | None = dataclasses.field(default=None, compare=False, repr=False)  # not saved
    rivals: list[str] = dataclasses.field(default_factory=list, compare=False, repr=False)  # why they lost; not saved

    def save(self, path: str | os.PathLike) -> None:
        def dims(placements: Placements) -> dict[str, int]:
            return {axis: p.dim for axis, p in zip(self.mesh, placements, strict=True) if isinstance(p, Shard)}

        parameters: dict[str, dict[str, Any]] = {
            name: {"shape": shape, "layout": dims(self.parameters[name]), "state": dims(self.state[name])}
            for name, shape in self.shapes.items()
        }
        content = {
            "mesh": list(self.mesh.items()),
            "predicted": {"seconds": self.seconds, "peak_bytes": self.peak_bytes},
            "options": self.options | {"profile": dataclasses.asdict(self.options["profile"])},
            "inputs": {name: dims(placements) for name, placements in self.inputs.items()},
            "parameters": parameters,
        }
        if pipeline := find_pipeline(self.parameters):
            axis, stages = pipeline
            content["pipeline"] = {
                "axis": list(self.mesh)[axis],
                "schedule": next(iter(stages.values())).units.schedule,
            }
            for name, stage in stages.items():
                parameters[name]["stage"] = stage.unit
        stored.write(path, "plan", content)

    @staticmethod
    def load(path: str | os.PathLike) -> Plan:
        with stored.reading(path, "plan") as content:
            mesh, entries = dict(content["mesh"]), content["parameters"].items()

            def placements(dims: dict[str, int], ndim: float = math.inf) -> Placements:
                if not all(axis in mesh and type(dim) is int and 0 <= dim < ndim for axis, dim in dims.items()):
                    raise ValueError(f"the layout {dims} names a mesh dimension or a dim that does not exist")
                return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh)

            def layout(entry: dict[str, Any]) -> Placements:
                found, pipeline = placements(entry["layout"], len(entry["shape"])), content.get("pipeline")
                if not pipeline:
                    return found
                if pipeline["axis"] not in mesh or pipeline["schedule"] not in SCHEDULES:
                    raise ValueError(
                        f"the pipeline {pipeline} names a mesh dimension or a schedule that does not exist"
                    )
                schedule = Schedule(pipeline["schedule"], mesh[pipeline["axis"]])
                if type(entry["stage"]) is not int or entry["stage"] not in range(schedule.stages):
                    raise ValueError(f"there is no stage {entry['stage']!r}")
                return with_state(found, list(mesh).index(pipeline["axis"]), on_stage(entry["stage"], schedule))

            options = content["options"] | {"profile": Profile.from_dict(content["options"]["profile"])}
            try:
                inductor.parse_options(options, None, "cpu", False)
            except SpmdError as error:
                raise ValueError(error) from None
            return Plan(
                mesh,
                {name: tuple(entry["shape"]) for name, entry in entries},
                {name: layout(entry) for name, entry in entries},
                {name: placements(entry["state"], len(entry["shape"])) for name, entry in entries},
                {name: placements(dims) for name, dims in content["inputs"].items()},
                options,
                float(content["predicted"]["seconds"]),
                int(content["predicted"]["peak_bytes"]),
            )

    def check_fits(self, module: nn.Module, mesh: DeviceMesh) -> None:
        names = tuple(self.mesh) if mesh.mesh_dim_names is None else mesh.mesh_dim_names
        if (tuple(mesh.shape), tuple(names)) != (tuple(self.mesh.values()), tuple(self.mesh)):
            given = dict(zip(names, mesh.shape, strict=True)) if mesh.mesh_dim_names else list(mesh.shape)
            raise SpmdError(f"the plan is for the mesh {self.mesh}, not for {given}")
        shapes = {name: tuple(x.shape) for name, x in module.named_parameters()}
        for name in shapes | self.shapes:
            if shapes.get(name) != self.shapes.get(name):
                planned, found = (list(each[name]) if name in each else "absent" for each in (self.shapes, shapes))
                raise SpmdError(f"the plan is for another model: {name} is {planned} in it, and {found} here")

    def attach(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters():
            attach_plan(parameter, self.options, self.state[name])

    def __str__(self) -> str:
        lines = [f"Predicted: {time_text(self.seconds)} a step, {size_text(self.peak_bytes)} on each rank"]
        pipeline = find_pipeline(self.parameters)
        total = max(sum(map(math.prod, self.shapes.values())), 1)
        for axis, (name, ranks) in enumerate(self.mesh.items()):
            if pipeline and pipeline[0] == axis:
                units = next(iter(pipeline[1].values())).units
                lines.append(
                    f"  {name}={ranks} is a pipeline of {len(units.work)} stages, on the {units.schedule} schedule"
                )
                continue
            cut = [f"dim {p[axis].dim} of {key}" for key, p in self.inputs.items() if isinstance(p[axis], Shard)]
            weights, state = (
                sum(math.prod(self.shapes[key]) for key, p in each.items() if p[axis].is_shard()) / total
                for each in (self.parameters, self.state)
            )
            inputs = cut[0] if cut else "no input"
            lines.append(f"  {name}={ranks} cuts {inputs}, {weights:.0%} of the weights and {state:.0%} of their state")
        if layers := self.options["recompute"]:
            kept = ", ".join(name or "the layer itself" for name in self.options.get("recompute_except", ()))
            exceptions = kept and f", but for the products of {kept}"
            lines.append(f"  {len(layers)} layers are recomputed in backward{exceptions}")
        if (count := self.options.get("micro_batches", 1)) > 1:
            lines.append(f"  the batch runs in {count} micro-batches")
        lines += ["Next best:"] * bool(self.rivals) + [f"  {each}" for each in self.rivals]
        return "\n".join(lines)
