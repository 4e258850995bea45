"""What the passes work on: an FX graph at global shapes, and all that a plan may depend on."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch import fx
from torch._subclasses import FakeTensorMode

from spmd_compiler.base.options import Options
from spmd_compiler.ir.course import Course
from spmd_compiler.ir.notes import Demand, Notes
from spmd_compiler.sharding.layout import Layout, whole
from spmd_compiler.sharding.mesh import Mesh, Placed
from spmd_compiler.sharding.sizes import Size, Symbols, TensorType, floor_div, is_static
from spmd_compiler.sharding.stages import Stage
from spmd_compiler.sharding.strides import Order, order_of

type Decompositions = Mapping[Any, Callable[..., Any]]


class Agreement(NamedTuple):
    """What the ranks compare on each call. The last three name arguments by their positions."""

    fixed: dict[str, str]  # facts that the guards hold constant
    dtensors: Mapping[int, str] = {}
    plain: Mapping[int, str] = {}
    numbers: Mapping[int, str] = {}


@dataclasses.dataclass
class Program:
    module: fx.GraphModule
    demands: tuple[Demand, ...]  # for the results. Any further ones are saved for backward.
    mesh: Mesh
    options: Options
    symbols: Symbols
    fake_mode: FakeTensorMode
    where: str = ""  # the user's function
    decompositions: Decompositions = dataclasses.field(default_factory=dict)  # for the code that a pass inserts
    local_decompositions: Decompositions = dataclasses.field(default_factory=dict)  # for one rank's graph
    agreement: Agreement | None = None
    course: Course | None = None  # if it runs in sections, which are programs too
    is_section: bool = False
    passes_run: int = 0
    _memos: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def inputs(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="placeholder")

    @property
    def outputs(self) -> list[Any]:
        return list(self.graph.output_node().args[0])

    def copy(self, **changes: Any) -> Program:
        return dataclasses.replace(self, module=copied(self.module), **changes)

    def memo[T](self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(*arguments)`, once for this program and all its copies, so that `plan` solves fast."""
        if (make, arguments) not in self._memos:
            self._memos[make, arguments] = make(*arguments)
        return self._memos[make, arguments]

    def type_of(self, node: fx.Node) -> TensorType:
        return self.symbols.type_of(node.meta["val"])

    def symint(self, size: Size) -> Any:
        return size if is_static(size) else self.fake_mode.shape_env.create_symintnode(size, hint=None)

    @property
    def has_micro_batches(self) -> bool:
        """The whole step takes turns. With a time axis and without these, only the head does."""
        return self.mesh.time is not None and self.options.micro_batches > 1

    def order_of(self, node: fx.Node) -> Order:
        return order_of(node.meta["val"], lambda size: self.symbols.estimate(self.symbols.size(size)))

    def storage_of(self, node: fx.Node) -> tuple[Size, tuple[Size, ...], Size]:
        """The length of the storage, the strides and the offset of the global tensor."""
        value, size = node.meta["val"], self.symbols.size
        length = floor_div(size(value.untyped_storage().nbytes()), value.dtype.itemsize)
        return length, tuple(map(size, value.stride())), size(value.storage_offset())

    def layout_of(self, node: fx.Node) -> Layout:
        return Notes(node).layout or whole(self.mesh.ranks)

    def placed_as_laid_out(self, node: fx.Node) -> Placed | None:
        number, pipeline, on = Notes(node).stage, self.mesh.pipeline, None
        if pipeline and number is not None:
            on = Stage(self.mesh.device_mesh, pipeline, number).mesh
        return self.mesh.placed_as(self.layout_of(node), self.type_of(node).shape, on)


def copied(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta = dict(module.graph.output_node().meta)
    return fx._lazy_graph_module._LazyGraphModule(module, graph)
