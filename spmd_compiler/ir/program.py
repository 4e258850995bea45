"""What the passes work on: an FX graph at global shapes, and what they record on its nodes."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.base.options import Options
from spmd_compiler.cost.collectives import CostModel
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Layout, whole
from spmd_compiler.sharding.mesh import Mesh, Placed
from spmd_compiler.sharding.sizes import Size, Symbols, TensorType, floor_div, is_static
from spmd_compiler.sharding.strides import Order, order_of

aten = torch.ops.aten

# Keys of `node.meta`.
PLACED = "spmd_placed"  # on an input: its Placed, or a Follows; absent if it is a plain tensor
NAME = "spmd_name"  # on an input: what the user calls it
PARAMETER = "spmd_parameter"  # on an input: it is a weight, not data
INCOMING_GRADIENT = "spmd_incoming_gradient"  # on an input: nothing guards how it arrives
DEMANDS = "spmd_demands"  # on the output: for each result a Placed, an Unpinned, or None for a plain tensor
DISTRIBUTED = "spmd_distributed"  # the compiler partitions this node; other nodes run as written on each rank
STRATEGY = "spmd_strategy"
LAYOUT = "spmd_layout"
STEP = "spmd_step"  # on a reshard
LAYER = "spmd_layer"  # in a graph for `plan`: the name of the repeated layer that the node belongs to
REPEATS = "spmd_repeats"  # in a graph for `plan`: how many layers the node stands for
UPDATED_LIKE = "spmd_updated_like"  # on one of the two moments in a graph for `plan`: its parameter's name
STORED = "spmd_stored"  # on a reshard: its result goes to memory at once, so that its terms can be freed
BUCKET = "spmd_bucket"  # on the start of a bucket: its channel, and the step of each member


class Unpinned(NamedTuple):
    """An output whose layout the solver chooses, except that it may not cut these (dim of `mesh`, dim) pairs."""

    mesh: DeviceMesh
    forbidden: frozenset[tuple[int, int]] = frozenset()


class Follows(NamedTuple):
    """An input that is placed like the output with this index: an incoming gradient, or one that `plan` is to place."""

    output: int


Demand = Placed | Unpinned | None


@dataclasses.dataclass
class Program:
    module: fx.GraphModule
    mesh: Mesh
    options: Options
    symbols: Symbols
    fake_mode: FakeTensorMode
    memos: dict[Any, Any] = dataclasses.field(default_factory=dict)  # shared with copies, so that `plan` solves fast

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @functools.cached_property
    def cost(self) -> CostModel:
        return self.memos.setdefault(CostModel, CostModel(self.mesh, self.options.profile, self.symbols))

    def copy(self) -> Program:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {})).meta = dict(self.graph.output_node().meta)
        return dataclasses.replace(self, module=fx._lazy_graph_module._LazyGraphModule(self.module, graph))

    def type_of(self, node: fx.Node) -> TensorType:
        return self.symbols.type_of(node.meta["val"])

    def symint(self, size: Size) -> Any:
        return size if is_static(size) else self.fake_mode.shape_env.create_symintnode(size, hint=None)

    def order_of(self, node: fx.Node) -> Order:
        return order_of(node.meta["val"], lambda size: self.cost.estimate(self.symbols.size(size)))

    def storage_of(self, node: fx.Node) -> tuple[Size, tuple[Size, ...], Size]:
        """The length of the storage, the strides and the offset of the global tensor."""
        value, size = node.meta["val"], self.symbols.size
        length = floor_div(size(value.untyped_storage().nbytes()), value.dtype.itemsize)
        return length, tuple(map(size, value.stride())), size(value.storage_offset())

    def layout_of(self, node: fx.Node) -> Layout:
        return node.meta.get(LAYOUT) or whole(self.mesh.ranks)


Pass = Callable[[Program], None]

SIZE_QUERIES = {aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default}


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def operands(node: fx.Node) -> list[fx.Node]:
    """The tensor arguments whose data `node` reads, in order, repeats included."""
    found: list[fx.Node] = []
    if node.target not in SIZE_QUERIES:
        fx.node.map_arg((node.args, node.kwargs), found.append)
    return [argument for argument in found if is_tensor(argument)]


def replace_operands(node: fx.Node, replacements: list[fx.Node]) -> None:
    remaining = iter(replacements)
    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: next(remaining) if is_tensor(n) else n)


def results(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    return is_getitem(node) or node.target is ops.seam or getattr(node.target, "is_view", False)


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("autograd_backward")) or node.meta.get("partitioner_tag") == "is_backward"


def repeats(node: fx.Node) -> int:
    return node.meta.get(REPEATS, 1)


def is_input_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def communicates(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is ops.reshard and node.meta[STEP].move.communicates


def is_random(node: fx.Node) -> bool:
    """Attention kernels are tagged as random for their dropout, which capture takes out of them."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(is_random(inner) for body in bodies(node) for inner in body.graph.nodes)
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags and "attention" not in node.target.name()


def bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The branches of a `cond`, say."""
    found = [
        operator.attrgetter(each.target)(node.graph.owning_module)
        for each in node.all_input_nodes
        if each.op == "get_attr"
    ]
    return [each for each in found if isinstance(each, fx.GraphModule)]


def is_heavy(node: fx.Node) -> bool:
    """Matrix products, convolutions and attention: the ops that communication is arranged around."""
    return STRATEGY in node.meta and node.op == "call_function" and node.meta[STRATEGY].is_heavy


def upstream_of_heavy(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that no heavy op comes before, and that can therefore run at any time."""
    early: set[fx.Node] = set()
    for node in graph.nodes:
        if not is_heavy(node) and early.issuperset(node.all_input_nodes):
            early.add(node)
    return early


def is_user_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "").startswith("_c10d_functional")


def start_bucket(values: list[torch.Tensor]) -> None:
    """The target of a node that starts a collective. `reshard(start, i)` then waits for the `i`th value."""


def regroup(x: torch.Tensor, groups: list[int]) -> torch.Tensor:
    """Flattens each group of consecutive dims. In a forward graph, the node with this target does the reverse."""
    for dim, count in enumerate(groups):
        x = x.flatten(dim, dim + count - 1)
    return x


def exchanges(node: fx.Node) -> bool:
    """Whether the op communicates by itself, as a halo exchange does."""
    return node.op == "call_function" and STRATEGY in node.meta and bool(node.meta[STRATEGY].exchanging_axes)
