"""The mesh of a graph, and the translation between DTensor placements and layouts."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._redistribute import disable_redistribute_transform_optimization
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _disable_current_modes

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.sharding.layout import SUM, Cut, Layout, Pending, Ranks, State, chunk_cut, is_valid, with_state
from spmd_compiler.sharding.routes import Step, route
from spmd_compiler.sharding.sizes import Shape, divides
from spmd_compiler.sharding.stages import Pipeline, stage_of, whole_mesh

type LayoutArgument = Placement | Sequence[Placement] | Mapping[str, Placement]

SMALLEST_SHARDED = 4096  # elements


@dataclasses.dataclass(frozen=True)
class Placed:
    """How a DTensor is distributed."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @staticmethod
    def of(tensor: DTensor) -> Placed:
        return Placed(tensor.device_mesh, tuple(tensor.placements))

    @staticmethod
    def replicated(mesh: DeviceMesh) -> Placed:
        return Placed(mesh, (Replicate(),) * mesh.ndim)

    def settled(self) -> Placed:
        """With nothing pending, as a gradient is placed."""
        return Placed(self.mesh, tuple(Replicate() if p.is_partial() else p for p in self.placements))

    def __deepcopy__(self, memo: dict) -> Placed:
        return self


def parse_placements(layout: LayoutArgument, mesh: DeviceMesh, ndim: int) -> tuple[Placement, ...]:
    """A user's layout argument as one checked placement per mesh dimension."""
    if isinstance(layout, Mapping):
        names = mesh.mesh_dim_names or ()
        for name in layout:
            if name not in names:
                raise SpmdError(f"the mesh has no dimension named {name!r}; its names are {list(names)}")
        layout = [layout.get(name, Replicate()) for name in names or [""] * mesh.ndim]
    placements = [layout] if isinstance(layout, Placement) else list(layout)
    if len(placements) != mesh.ndim or not all(isinstance(p, Placement) for p in placements):
        raise SpmdError(f"a layout needs a placement for each of the {mesh.ndim} mesh dimensions, but got {layout!r}")
    for index, placement in enumerate(placements):
        if isinstance(placement, Shard | _StridedShard) and not -ndim <= placement.dim < ndim:
            raise SpmdError(f"{placement!r} is out of range for a tensor with {ndim} dims")
        if type(placement) is Shard:
            placements[index] = Shard(placement.dim % ndim)
    return tuple(placements)


def redistributed(x: DTensor, placed: Placed) -> DTensor:
    """In eager. Once a flattening of the mesh exists, stock DTensor gathers over that, and misorders uneven shards."""
    with disable_redistribute_transform_optimization():
        return x.redistribute(placed.mesh, placed.placements)


def gathered(x: DTensor) -> torch.Tensor:
    """All ranks call this, also those of other stages."""
    stage = stage_of(x.device_mesh)
    with disable_redistribute_transform_optimization():
        whole = x.full_tensor() if not stage or stage.is_here else x._local_tensor.new_empty(x.shape)
    if stage and whole.numel():
        axes, axis, whole = Mesh(stage.whole), stage.pipeline.axis, whole.contiguous()
        source = axes.group_ranks(axis)[stage.position]
        dist.broadcast(whole.detach().view(-1).view(torch.uint8), group=axes.groups[axis], group_src=source)
    return whole


def constrain(x: torch.Tensor, layout: LayoutArgument) -> torch.Tensor:
    """Pins the layout of `x` at this point. A plain tensor passes through, so the program still runs on one device."""
    if not isinstance(x, DTensor):
        return x
    return redistributed(x, Placed(x.device_mesh, parse_placements(layout, x.device_mesh, x.ndim)))


def cut_further(placed: Placed, shape: Sequence[int], axes: Iterable[int]) -> Placed:
    """Also cuts a large tensor evenly along those of `axes` that replicate it. Gathering them gives `placed` back."""
    placements = list(placed.placements)
    for axis in sorted(axes) if math.prod(shape) >= SMALLEST_SHARDED else ():
        cutters = [[a for a, p in enumerate(placements) if getattr(p, "dim", None) == dim] for dim in range(len(shape))]
        fitting = [
            dim
            for dim, others in enumerate(cutters)
            if all(other < axis and type(placements[other]) is Shard for other in others)
            and shape[dim] % math.prod(map(placed.mesh.size, [*others, axis])) == 0
        ]
        if placements[axis].is_replicate() and fitting and placed.mesh.size(axis) > 1:
            placements[axis] = Shard(min(fitting, key=lambda dim: len(cutters[dim])))
    return Placed(placed.mesh, tuple(placements))


class Mesh:
    """The axes of all the DTensors in one graph."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        self.device_mesh = device_mesh
        self.ranks: Ranks = tuple(device_mesh.shape)
        self.names: tuple[str, ...] = device_mesh.mesh_dim_names or tuple(f"m{i}" for i in range(device_mesh.ndim))
        coordinate = device_mesh.get_coordinate()
        self.has_this_rank = coordinate is not None
        self.coordinate: tuple[int, ...] = tuple(coordinate or [0] * device_mesh.ndim)
        self.parts = [device_mesh]  # it, and the slices of it that inputs and results are on
        self.pipeline: Pipeline | None = None
        self.time: int | None = None  # a last axis, along which the micro-batches take turns

    def __str__(self) -> str:
        return ", ".join(f"{name}={ranks}" for name, ranks in zip(self.names, self.ranks, strict=True))

    def in_turns(self, count: int) -> Mesh:
        mesh = copy.copy(self)
        mesh.ranks, mesh.names, mesh.coordinate = (*self.ranks, count), (*self.names, "micro"), (*self.coordinate, 0)
        mesh.time = len(self.ranks)
        return mesh

    def at(self, coordinate: tuple[Any, ...]) -> Self:
        mesh = copy.copy(self)
        mesh.coordinate = coordinate
        return mesh

    @property
    def solved_axes(self) -> list[int]:
        """Along the others, passes of their own divide the work."""
        others = (self.time, self.pipeline and self.pipeline.axis)
        return [axis for axis, ranks in enumerate(self.ranks) if ranks > 1 and axis not in others]

    def route(self, shape: Shape, source: Layout, target: Layout) -> tuple[Step, ...]:
        """No turn communicates along a pipeline. A sum over the turns comes late, so that it can be put anywhere."""
        if self.time is None:
            return route(shape, source, target)
        first, last = (with_state(x, self.pipeline.axis, None) if self.pipeline else x for x in (source, target))
        stops, held = [source, first], source[self.time]
        if held not in (None, target[self.time]):
            terms = with_state(last, self.time, held)
            stops.append(terms if isinstance(held, Pending) and is_valid(terms) else first)
            stops.append(with_state(stops[-1], self.time, None))
        stops = [source, target] if first == last else [*stops, last, target]
        return tuple(step for pair in itertools.pairwise(stops) for step in route(shape, *pair))

    @staticmethod
    def covering(meshes: Iterable[DeviceMesh]) -> Mesh:
        """The smallest mesh of which each of `meshes` is a slice, with or without some dimensions flattened."""
        meshes = list(meshes)
        if stages := list(filter(None, map(stage_of, meshes))):
            mesh = Mesh.covering(map(whole_mesh, meshes))
            if {(stage.whole, stage.pipeline) for stage in stages} != {(mesh.device_mesh, stages[0].pipeline)}:
                raise SpmdError("the pipelines of one graph must have the same mesh and the same schedule")
            mesh.pipeline = stages[0].pipeline
            return mesh
        distinct = sorted(dict.fromkeys(meshes), key=lambda mesh: -mesh.ndim)
        for candidate in (*distinct, *(mesh._get_root_mesh() for mesh in distinct)):
            found = [_axes_within(candidate, mesh) for mesh in distinct]
            if None not in found:
                used = sorted({axis for each in found for axes in each or () for axis in axes})
                if len(used) == candidate.ndim or not candidate.mesh_dim_names:
                    return Mesh(candidate)
                return Mesh(candidate[tuple(candidate.mesh_dim_names[axis] for axis in used)])
        raise SpmdError(f"these meshes are not slices of one mesh: {', '.join(map(repr, distinct))}")

    @functools.cached_property
    def groups(self) -> list[dist.ProcessGroup]:
        """By name, because DTensor's caches can hand out an equal mesh from a process group that is gone."""
        return [_resolve_process_group(name) for name in self.device_mesh._dim_group_names]

    def number_of(self, part: DeviceMesh) -> int:
        if not any(part is known for known in self.parts):
            self.parts.append(part)
        return next(index for index, known in enumerate(self.parts) if part is known)

    def group_ranks(self, axis: int) -> list[int]:
        """For each coordinate along `axis`, its rank in the process group: a mesh need not be in rank order."""
        return [dist.get_group_rank(self.groups[axis], rank) for rank in _line(self.device_mesh, axis)]

    def span(self, axis: int) -> int:
        """Over how many consecutive ranks a group of `axis` reaches. The same on every rank."""
        return 1 if axis == self.time else int(np.ptp(_rank_array(self.device_mesh), axis=axis).max()) + 1

    def axes_of(self, mesh: DeviceMesh) -> list[tuple[int, ...]]:
        """For each dimension of `mesh`, the axis that it is, or the axes that it flattens."""
        axes = _axes_within(self.device_mesh, whole_mesh(mesh))
        assert axes is not None
        return axes

    def layout_of(self, placed: Placed, shape: Shape) -> Layout:
        return self._translate(self.regular(placed, shape), shape)[0]

    def layout_of_shards(self, placed: Placed, shape: Shape) -> Layout:
        """The layout that local tensors form. Irregular shards become terms of a sum, each in its own place."""
        layout, regular = self.layout_of(placed, shape), self.regular(placed, shape)
        for axes, given, kept in zip(self.axes_of(placed.mesh), placed.placements, regular.placements, strict=True):
            for axis in axes if given != kept else ():
                layout = with_state(layout, axis, SUM)
        return layout

    def regular(self, placed: Placed, shape: Shape) -> Placed:
        """`placed`, with Replicate for each placement that no layout can express (a chunk of uneven chunks, say)."""
        placements = list(placed.placements)
        while (irregular := self._translate(Placed(placed.mesh, tuple(placements)), shape)[1]) is not None:
            placements[irregular] = Replicate()
        return Placed(placed.mesh, tuple(placements))

    def _translate(self, placed: Placed, shape: Shape) -> tuple[Layout, int | None]:
        """The layout, or else the index of a placement that has none."""
        layout: Layout = (None,) * len(self.ranks)
        for index, (axes, placement) in enumerate(zip(self.axes_of(placed.mesh), placed.placements, strict=True)):
            for axis in axes:
                if placement.is_replicate() or 1 in (self.ranks[axis], placed.mesh.size(index)):
                    continue
                state = None if 0 in shape else _state_of(placement, shape, layout, self.ranks[axis], self.ranks)
                layout = with_state(layout, axis, state)
                # Chunks of chunks are those of the flattened dimension only if they are even.
                is_uneven = len(axes) > 1 and isinstance(state, Cut) and state.size != self.ranks[axis]
                if state is None or is_uneven or not is_valid(layout):
                    return layout, index
        return layout, None

    def placed_as(self, layout: Layout, shape: Shape, on: DeviceMesh | None = None) -> Placed | None:
        """The plain placements, on this mesh or a sub-mesh, that mean `layout`, if there are any."""
        on = on or self.device_mesh
        placements = tuple(
            Shard(state.dim) if isinstance(state, Cut) else Partial(state.op) if state else Replicate()
            for state in (layout[axes[0]] for axes in self.axes_of(on))
        )
        placed = Placed(on, placements)
        return placed if self._translate(placed, shape) == (layout, None) else None


def axis_name(axis: int) -> str:
    """What a local graph calls the axis's process group."""
    return f"axis {axis}"


def _state_of(placement: Placement, shape: Shape, earlier: Layout, ranks: int, all_ranks: Ranks) -> State:
    if type(placement) is Partial:
        return Pending(placement.reduce_op)
    if not isinstance(placement, Shard | _StridedShard):
        return None
    dim = placement.dim % len(shape)
    before = [(state, all_ranks[a]) for a, state in enumerate(earlier) if isinstance(state, Cut) and state.dim == dim]
    if any(cut.size != count for cut, count in before):
        return None
    if isinstance(placement, _StridedShard):
        if before or not divides(placement.split_factor * ranks, shape[dim]):
            return None
        return Cut(dim, placement.split_factor, ranks)
    if before and all(divides(ranks, cut.outer) for cut, _ in before):  # the cut that a strided shard left room for
        return Cut(dim, 1, ranks)
    return chunk_cut(shape, dim, earlier, ranks)


def _line(mesh: DeviceMesh, *axes: int) -> list[int]:
    """The global ranks along `axes` through this rank, the last varying fastest."""
    here = mesh.get_coordinate() or [0] * mesh.ndim
    others = [axis for axis in range(mesh.ndim) if axis not in axes]
    return _rank_array(mesh).transpose(*others, *axes)[tuple(here[axis] for axis in others)].flatten().tolist()


@functools.lru_cache(maxsize=64)
def _rank_array(mesh: DeviceMesh) -> np.ndarray:
    with _disable_current_modes(), torch.device("cpu"):
        return mesh.mesh.numpy()


def _axes_within(outer: DeviceMesh, mesh: DeviceMesh) -> list[tuple[int, ...]] | None:
    if mesh == outer:
        return [(axis,) for axis in range(mesh.ndim)]
    choices = [axes for count in range(outer.ndim) for axes in itertools.permutations(range(outer.ndim), count + 1)]
    by_line = {tuple(_line(outer, *axes)): axes for axes in reversed(choices)}
    lines = [tuple(_line(mesh, dim)) for dim in range(mesh.ndim)]
    return [by_line[line] for line in lines] if by_line.keys() >= set(lines) else None


class SimulatedMesh(Mesh):
    """It has no process groups."""

    def __init__(self, ranks: Sequence[int], names: tuple[str, ...] | None = None, rank: int = 0) -> None:
        numbers = torch.arange(math.prod(ranks), device="cpu").view(*ranks)
        mesh = DeviceMesh("cpu", numbers, mesh_dim_names=names, _init_backend=False, _rank=rank)
        mesh._thread_id = 0  # so that it equals no real mesh, for which DTensor's caches would then hand it out
        super().__init__(mesh)

    def group_ranks(self, axis: int) -> list[int]:
        return list(range(self.ranks[axis]))

    @property
    def coordinates(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.ranks)))
