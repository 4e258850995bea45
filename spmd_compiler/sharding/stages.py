"""Pipeline stages. Each is a slice of the mesh, and its tensors have no data on the other ranks."""

import copy
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from spmd_compiler.sharding.schedules import Schedule

_STAGE, _MESHES = "_spmd_stage", "_spmd_stage_meshes"  # on a stage's mesh, and on the whole one


class Pipeline(NamedTuple):
    axis: int
    schedule: Schedule


class Stage(NamedTuple):
    whole: DeviceMesh
    pipeline: Pipeline
    number: int

    @property
    def position(self) -> int:
        """Along the pipeline's axis."""
        return self.pipeline.schedule.rank_of(self.number)

    @property
    def is_here(self) -> bool:
        here = self.whole.get_coordinate()
        return here is not None and here[self.pipeline.axis] == self.position

    @property
    def mesh(self) -> DeviceMesh:
        """If it is the first of its pipeline's, every rank must ask for it."""
        meshes = vars(self.whole).setdefault(_MESHES, {})
        if self.pipeline not in meshes:
            meshes[self.pipeline] = _meshes(self.whole, self.pipeline)
        return meshes[self.pipeline][self.number]


def stage_of(mesh: DeviceMesh) -> Stage | None:
    return vars(mesh).get(_STAGE)


def whole_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return stage.whole if (stage := stage_of(mesh)) else mesh


def is_elsewhere(mesh: DeviceMesh) -> bool:
    return bool((stage := stage_of(mesh)) and not stage.is_here)


def _meshes(whole: DeviceMesh, pipeline: Pipeline) -> list[DeviceMesh]:
    is_member = whole.get_coordinate() is not None
    groups = whole.get_all_groups() if is_member else []
    if is_member:
        groups[pipeline.axis] = dist.new_group([dist.get_rank()], use_local_synchronization=True)

    def make(stage: Stage) -> DeviceMesh:
        with _disable_current_modes():
            ranks, names = whole.mesh.narrow(pipeline.axis, stage.position, 1), whole.mesh_dim_names
            if stage.is_here:
                mesh = DeviceMesh.from_group(copy.copy(groups), whole.device_type, ranks, mesh_dim_names=names)
            else:
                mesh = DeviceMesh(whole.device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=-1)
                mesh._dim_group_names = []
        mesh._thread_id = pipeline, stage.number  # or DTensor's caches would confuse two stages of one rank
        vars(mesh)[_STAGE] = stage
        return mesh

    return [make(Stage(whole, pipeline, number)) for number in range(pipeline.schedule.stages)]
