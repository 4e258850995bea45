"""How a trainer's models and batches are cut."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from spmd_compiler.api.distribution import distribute
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import attach_plan, planned_state
from spmd_compiler.modules.matching import Rules, match_rules
from spmd_compiler.modules.pipeline import InPipeline, placed_by
from spmd_compiler.modules.standard import parallel_dims, standard_rules
from spmd_compiler.planning.plans import Plan
from spmd_compiler.sharding.layout import batch_axes
from spmd_compiler.sharding.mesh import Mesh, Placed, cut_further
from spmd_compiler.sharding.stages import stage_of, whole_mesh

type GivenRules = Rules | Plan | Callable[[nn.Module], Rules | Plan] | None
type Placements = Mapping[str, tuple[Placement, ...]]

TENSOR_PARALLEL = "tp"


@dataclasses.dataclass(frozen=True)
class Layout:
    batch: Placed
    rules: GivenRules
    names: frozenset[str]  # of the parameters that `rules` were written for

    @staticmethod
    def of(model: nn.Module, mesh: DeviceMesh | None, rules: GivenRules, device_type: str) -> Layout:
        given = rules(model) if callable(rules) else rules
        mesh = _mesh_for(model, mesh, given, device_type)
        if isinstance(given, Plan):
            given.check_fits(model, mesh)
            batch = next(iter(given.inputs.values()))
        else:
            placements = match_rules(model, mesh, given or {}) | _present_placements(model)
            shared = _tensor_parallel_axes(model, mesh, placements) | _pipeline_axes(model, placements)
            batch = tuple(Replicate() if axis in shared else Shard(0) for axis in range(mesh.ndim))
        return Layout(Placed(mesh, batch), rules, frozenset(dict(model.named_parameters())))

    @property
    def batch_axes(self) -> Collection[int]:
        return batch_axes([self.batch.placements])

    @property
    def shards_of_a_batch(self) -> int:
        return math.prod(map(self.batch.mesh.size, self.batch_axes))

    def place(self, model: nn.Module) -> None:
        """A model that is distributed already stays as it is, and only gets the rules for what has been added."""
        if getattr(model, "is_quantized", False):
            raise SpmdError(
                "a partitioned trainer cannot shard quantised weights. Load the model without quantisation."
            )
        mesh, present, rules = self.batch.mesh, _present_placements(model), self._rules_for(model)
        if rules is None:
            is_distributed = all(isinstance(x, DTensor) for x in model.parameters())
            rules = present if is_distributed else self._standard_rules(model) | present
        wanted = rules.parameters if isinstance(rules, Plan) else match_rules(model, mesh, rules)
        replicated = Placed.replicated(mesh).placements
        places = {name: placed_by(mesh, wanted.get(name, replicated)) for name, _ in model.named_parameters()}
        if any(present.get(name) != placed.placements for name, placed in places.items()):
            distribute(model, mesh, rules)
        for x in model.parameters():
            if planned_state(x) is None:  # the update is a graph of its own, which sees no batch
                attach_plan(x, {}, cut_further(Placed.of(x), x.shape, self.batch_axes).placements)

    def _rules_for(self, model: nn.Module) -> Rules | Plan | None:
        """A teacher may be of another architecture than the model that the rules name."""
        if callable(self.rules):
            return self.rules(model)
        return self.rules if self.names == dict(model.named_parameters()).keys() else None

    def _standard_rules(self, model: nn.Module) -> dict[str, tuple[Placement, ...]]:
        """Weights are stored cut over the last, and so fastest, of the axes that cut the batch."""
        names = Mesh(self.batch.mesh).names
        sharding = [names[axis] for axis in sorted(self.batch_axes)]
        sharing = [name for name in names if name not in sharding]
        jobs = {"fully_sharded": sharding, "tensor_parallel": sharing}
        rules = standard_rules(model, **{job: axes[-1] for job, axes in jobs.items() if axes})
        return {key: tuple(layout.get(name, Replicate()) for name in names) for key, layout in rules.items()}


def _mesh_for(model: nn.Module, mesh: DeviceMesh | None, rules: Rules | Plan | None, device_type: str) -> DeviceMesh:
    meshes = {whole_mesh(x.device_mesh) for x in model.parameters() if isinstance(x, DTensor)}
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise SpmdError(f"mesh takes a DeviceMesh, as init_device_mesh makes it, not {mesh!r}")
    if len(meshes := meshes | {mesh} - {None}) > 1:
        raise SpmdError(f"a trainer takes a model on one mesh, but there are {' and '.join(map(repr, meshes))}")
    if not meshes:
        sizes = rules.mesh if isinstance(rules, Plan) else {"dp": dist.get_world_size()}
        if math.prod(sizes.values()) != dist.get_world_size():
            raise SpmdError(f"the plan is for the mesh {sizes}, and there are {dist.get_world_size()} ranks")
        return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    (mesh,) = meshes
    if (mesh.size(), mesh.device_type) != (dist.get_world_size(), device_type):
        raise SpmdError(f"the trainer's mesh must have all {dist.get_world_size()} ranks on {device_type}, not {mesh}")
    return mesh


def _present_placements(model: nn.Module) -> dict[str, tuple[Placement, ...]]:
    return {name: tuple(x.placements) for name, x in model.named_parameters() if isinstance(x, DTensor)}


def _pipeline_axes(model: nn.Module, placements: Placements) -> set[int]:
    stages = (stage_of(x.device_mesh) for x in model.parameters() if isinstance(x, DTensor))
    named = {axis for each in placements.values() for axis, p in enumerate(each) if isinstance(p, InPipeline)}
    return named | {stage.pipeline.axis for stage in stages if stage}


def _tensor_parallel_axes(model: nn.Module, mesh: DeviceMesh, placements: Placements) -> set[int]:
    """Those of that name, and those that cut layers by columns and by rows in turn, as no way to store weights does."""
    usual = parallel_dims(model)
    axes = set()
    for axis, name in enumerate(Mesh(mesh).names):
        cuts = {(p[axis].dim, usual[key]) for key, p in placements.items() if key in usual and p[axis].is_shard()}
        if name == TENSOR_PARALLEL or (len(cuts) > 1 and all(dim == expected for dim, expected in cuts)):
            axes.add(axis)
    return axes
