"""Runs a planned graph for all ranks in this process, a thread each. It needs no process group."""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from spmd_compiler.ir.nodes import is_tensor
from spmd_compiler.ir.program import Program
from spmd_compiler.local.collectives import reduce_terms
from spmd_compiler.local.envelope import c10d
from spmd_compiler.local.tile import Tile, neutral
from spmd_compiler.passes.lower import Lowering
from spmd_compiler.sharding.layout import Layout, Pending, cuts
from spmd_compiler.sharding.mesh import Mesh, SimulatedMesh, axis_name
from spmd_compiler.sharding.sizes import TensorType

Coordinate = tuple[int, ...]


def simulate(program: Program, inputs: Sequence[Any]) -> dict[Coordinate, list[Any]]:
    """Each rank's results for these global inputs. Padding is poisoned, so that a rule that reads it shows."""
    mesh = program.mesh
    assert isinstance(mesh, SimulatedMesh)
    network, placeholders = _Network(mesh), program.inputs

    def run(coordinate: Coordinate) -> list[Any]:
        here = mesh.at(coordinate)
        shards = [
            shard_of(x, program.layout_of(node), here) if is_tensor(node) else x
            for node, x in zip(placeholders, inputs, strict=True)
        ]
        lowering = Lowering(dataclasses.replace(program, mesh=here), dict(zip(placeholders, shards, strict=True)))
        try:
            with torch.no_grad(), _Collectives(network, coordinate):
                lowering.run_nodes(node for node in program.graph.nodes if node.op != "output")
        except BaseException:
            network.barrier.abort()
            raise
        return list(fx.node.map_arg(program.outputs, lowering.env.__getitem__))

    with concurrent.futures.ThreadPoolExecutor(len(mesh.coordinates)) as pool:
        futures = {coordinate: pool.submit(run, coordinate) for coordinate in mesh.coordinates}
    for future in futures.values():
        if (error := future.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return {coordinate: future.result() for coordinate, future in futures.items()}


def shard_of(x: Tensor, layout: Layout, mesh: Mesh) -> Tensor:
    tile = _tile(x, layout, mesh)
    for dim in {cut.dim for _, cut in cuts(layout)}:
        x = x.index_select(dim, tile.positions(dim, x.device).clamp(max=x.shape[dim] - 1))
    for axis, state in enumerate(layout):
        if isinstance(state, Pending):
            x = _term(x, state.op, mesh.coordinate[axis], mesh.ranks[axis])
    poison = torch.nan if x.is_floating_point() or x.is_complex() else neutral("min", x.dtype)
    return tile.mask(x, poison).clone() if cuts(layout) else x.clone()


def assemble(shards: dict[Coordinate, Tensor], layout: Layout, like: Tensor, mesh: SimulatedMesh) -> list[Tensor]:
    """The global tensor that the shards form, once for each replica."""
    for axis, state in enumerate(layout):
        if isinstance(state, Pending):
            shards = {c: reduce_terms([shards[peer] for peer in _line(c, axis, mesh)], state.op) for c in shards}
    replicas: dict[Coordinate, Tensor] = {}
    for coordinate, shard in shards.items():
        tile = _tile(like, layout, mesh.at(coordinate))
        if not cuts(layout):
            replicas[coordinate] = shard
            continue
        if list(shard.shape) != tile.shape:
            raise AssertionError(f"a shard has the shape {list(shard.shape)} instead of {tile.shape}")
        replica = tuple(0 if axis in dict(cuts(layout)) else rank for axis, rank in enumerate(coordinate))
        spare = replicas.setdefault(replica, shard.new_zeros([size + 1 for size in like.shape]))  # padding lands last
        spare[torch.meshgrid([tile.positions(dim, shard.device) for dim in range(like.ndim)], indexing="ij")] = shard
    return [x[tuple(map(slice, like.shape))] if cuts(layout) else x for x in replicas.values()]


def _tile(x: Tensor, layout: Layout, mesh: Mesh) -> Tile:
    return Tile(TensorType(tuple(x.shape), x.dtype), layout, mesh, lambda size: size)


def _term(x: Tensor, op: str, rank: int, ranks: int) -> Tensor:
    """The ranks take turns to hold an element, so that the reduction is exact and no single term equals it."""
    mine = (torch.arange(x.numel(), device=x.device).view(x.shape) + 1) % ranks == rank
    return x.masked_fill(~mine, neutral(op, x.dtype))


def _line(coordinate: Coordinate, axis: int, mesh: Mesh) -> list[Coordinate]:
    return [(*coordinate[:axis], rank, *coordinate[axis + 1 :]) for rank in range(mesh.ranks[axis])]


class _Network:
    def __init__(self, mesh: SimulatedMesh) -> None:
        self.mesh, self.barrier = mesh, threading.Barrier(len(mesh.coordinates), timeout=60)
        self.posted: dict[Coordinate, Any] = {}

    def share(self, coordinate: Coordinate, axis: int, message: Any) -> list[Any]:
        self.posted[coordinate] = message
        self.barrier.wait()
        messages = [self.posted[peer] for peer in _line(coordinate, axis, self.mesh)]
        self.barrier.wait()
        return messages


class _Collectives(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, network: _Network, coordinate: Coordinate) -> None:
        super().__init__()
        self.network, self.coordinate = network, coordinate

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "namespace", None) != "_c10d_functional":
            return func(*args, **(kwargs or {}))
        if func is c10d.wait_tensor.default:
            return args[0]
        axis = [*map(axis_name, range(len(self.coordinate)))].index(args[-1])
        me, share = self.coordinate[axis], functools.partial(self.network.share, self.coordinate, axis)
        if func is c10d.all_to_all_single.default:
            pieces = [sent[me] for sent in share(args[0].split(args[2]))]
            assert [len(piece) for piece in pieces] == list(args[1]), "the ranks disagree on the sizes"
            return torch.cat(pieces)
        if func is c10d.all_gather_into_tensor.default:
            return torch.cat(share(args[0]))
        total = reduce_terms(share(args[0]), args[1])
        return total if func is c10d.all_reduce.default else total.chunk(args[2])[me]
