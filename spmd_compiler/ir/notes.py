"""What is recorded on a node."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler.rules.factoring import Option, Strategy
from spmd_compiler.sharding.layout import Layout
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.routes import Move, Step


class Unpinned(NamedTuple):
    """A result whose layout the solver chooses, except that it may not cut these (dim of `mesh`, dim) pairs."""

    mesh: DeviceMesh
    forbidden: frozenset[tuple[int, int]] = frozenset()


class Follows(NamedTuple):
    """An input that is placed like the result with this index: an incoming gradient, or one that `plan` is to place."""

    output: int


type Demand = Placed | Unpinned | None  # None: a plain tensor


class Channel(NamedTuple):
    """Collectives that can share a bucket."""

    axis: int
    native: Move | None
    dtype: torch.dtype


class Bucket(NamedTuple):
    channel: Channel
    steps: tuple[Step, ...]  # one for each value that it sends


PACKING, WRITING = -1, 1 << 20  # the first and the last stage of a block


class Piece(NamedTuple):
    """Nodes that are compiled together. Within a block, a collective that runs between pieces ends a stage."""

    block: int
    stage: int


class Notes:
    """A typed view of `node.meta`, where the notes are copied along with the node, also by torch's passes."""

    # From capture, on inputs.
    name: str | None = None  # what the user calls it; None if no call passes it
    placed: Placed | Follows | None = None
    is_weight: bool = False  # a parameter, or another leaf that needs a gradient
    is_parameter: bool = False
    is_incoming_gradient: bool = False  # nothing guards how it arrives
    # From the passes, in their order.
    distributed: bool = False  # the compiler partitions it; other nodes run as written on each rank
    in_time: Option | None = None  # what it does along the axis of the micro-batches
    strategy: Strategy | None = None
    layout: Layout | None = None
    step: Step | None = None  # on a reshard, and on the wait that it becomes
    stage: int | None = None  # of the pipeline. None: it runs wherever it is needed
    flows_back: bool = False  # in a pipeline: it waits for a gradient
    is_never_saved: bool = False  # backward makes it anew
    is_carried: bool = False  # it passes between sections, as a dense shard with its padding
    is_turn: bool = False  # on the input that holds the number of the micro-batch
    replaces_its_operand: bool = False  # a running sum
    is_covered: bool = False  # on a collective: the work that follows it was put there to hide it
    piece: Piece | None = None  # None: the graph is compiled whole. On a collective, the piece that unpacks it.
    bucket: Bucket | None = None
    stored: bool = False  # on a wait: its result goes to memory at once, so that its terms can be freed
    # From the planner.
    layer: str | None = None
    repeats: int = 1  # how many layers the node stands for
    copies: int = 1  # for how many of them a carried value is held
    owner: str | None = None  # on optimizer state: the name of its weight
    # torch's own.
    recompute: CheckpointPolicy | None = None
    ac_graph_id: int | None = None  # the checkpointed region
    autograd_backward: bool = False  # in a whole step
    partitioner_tag: str | None = None  # in a joint graph

    def __init__(self, node: Any) -> None:
        self.__dict__ = node.meta


def strategy_of(node: fx.Node) -> Strategy:
    return _required(Notes(node).strategy, node)


def step_of(node: fx.Node) -> Step:
    return _required(Notes(node).step, node)


def bucket_of(node: fx.Node) -> Bucket:
    return _required(Notes(node).bucket, node)


def _required[T](note: T | None, node: fx.Node) -> T:
    assert note is not None, f"%{node.name} has not been through the pass that makes this note"
    return note
