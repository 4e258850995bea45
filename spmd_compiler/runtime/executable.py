"""What the compiler makes for one rank. It is plain data, and names meshes and process groups only by number."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.distributed.tensor import Placement

from spmd_compiler.ir.nodes import is_user_collective
from spmd_compiler.ir.program import Agreement, copied
from spmd_compiler.local.dispatch import exchange_rows
from spmd_compiler.local.envelope import Envelope
from spmd_compiler.runtime import polling
from spmd_compiler.sharding.mesh import Mesh, axis_name
from spmd_compiler.sharding.sizes import Shape
from spmd_compiler.sharding.strides import Order

SLIGHT = "spmd_slight"  # in the meta of a piece that is run as it is, without Inductor

_ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default


class Form(NamedTuple):
    """How a DTensor enters or leaves a local graph."""

    mesh: int  # in `Mesh.parts`
    placements: tuple[Placement, ...]
    regular: tuple[Placement, ...]  # those in which the graph holds it
    dtype: torch.dtype
    order: Order
    shape: tuple[int, ...] | None  # None: symbolic. The caller then pads and trims, and else the graph does.


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the arguments and results of a global graph map to those of its local graph. All keys are positions."""

    inputs: dict[int, Form]
    gradients: dict[int, Order]  # incoming ones, which may arrive in any form
    written: list[int]
    sizes: list[tuple[int, int]]  # (input, dim), appended to the arguments
    results: dict[int, Form]  # the shapes of the symbolic ones are appended to the results
    passed_through: dict[int, int]  # results that are inputs
    result_count: int


class Send(NamedTuple):
    """Starts a collective on parcels of these lengths. Its one result is what a `Receive` takes."""

    envelope: Envelope
    lengths: list[int]
    expected: list[list[int]]


class Receive(NamedTuple):
    """Waits, and gives the parts of all parcels."""


class Nested(NamedTuple):
    """Runs a section, whose pieces are numbered from `first` on."""

    first: int
    driver: Driver | None


class Blank(NamedTuple):
    """Makes a dense tensor. It reads the values of the symbols."""

    symbols: tuple[Any, ...]
    shape: Shape
    order: Order
    dtype: torch.dtype
    device: torch.device
    fill: Any  # None: anything


class Stack(NamedTuple):
    """Stacks what it reads."""


class Post(NamedTuple):
    """Starts to send the first tensors that it reads, and to receive the others. Its result is what `Finish` takes."""

    group: str
    receivers: list[int]
    senders: list[int]


class Finish(NamedTuple):
    """Waits for messages."""


class Meet(NamedTuple):
    """Waits for the hosts of a group."""

    group: str


type Action = int | Send | Receive | Nested | Blank | Stack | Post | Finish | Meet  # a number names a piece


class Call(NamedTuple):
    """A step of the driver. Values are numbered as they are made, after the arguments."""

    action: Action
    reads: list[int]


class Driver(NamedTuple):
    calls: list[Call]
    results: list[int | None]


class Executable(NamedTuple):
    where: str
    pieces: list[fx.GraphModule]  # local graphs. Their collectives name a mesh axis in place of a group.
    driver: Driver | None  # None: the one piece is the whole
    signature: Signature
    agreement: Agreement | None


class Binding(NamedTuple):
    """What stands for a mesh axis at run time."""

    group: str
    all_to_all: Any


def bindings(mesh: Mesh) -> dict[str, Binding]:
    def bound(group: Any) -> Binding:
        polls = polling.polls(group, mesh.device_mesh.device_type)
        return Binding(group.group_name, polling.all_to_all_single if polls else _ALL_TO_ALL)

    return {axis_name(axis): bound(group) for axis, group in enumerate(mesh.groups)}


def with_groups(module: fx.GraphModule, mesh: Mesh) -> fx.GraphModule:
    meta, module, axes = module.meta, copied(module), bindings(mesh)
    module.meta = meta
    for node in module.graph.nodes:
        if (is_user_collective(node) or node.target is exchange_rows) and (binding := axes.get(node.args[-1])):
            node.args = (*node.args[:-1], binding.group)
            if node.target is _ALL_TO_ALL:
                node.target = binding.all_to_all
    return module
