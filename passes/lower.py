"""What each node of a scheduled graph does on one rank: ops on local shapes, and functional collectives."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from spmd_compiler.ir.nodes import (
    SIZE_QUERIES,
    absent,
    chunk_of,
    collected,
    depart,
    is_getitem,
    is_input_write,
    is_tensor,
    join_chunks,
    operands,
    regroup,
    results,
    sent_value,
    start_bucket,
    summed,
    symbolic_size,
    travels,
    wait_for,
    waits_of,
)
from spmd_compiler.ir.notes import Notes, bucket_of, step_of, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.local import collectives, dispatch, shards
from spmd_compiler.local.attention import ALIGN_BIAS
from spmd_compiler.local.envelope import Parcel
from spmd_compiler.local.site import Site
from spmd_compiler.local.steps import LocalStep
from spmd_compiler.local.tile import Tile, neutral
from spmd_compiler.rules.factoring import Strategy
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Cut, Layout, Pending, cuts, cutting
from spmd_compiler.sharding.routes import Step
from spmd_compiler.sharding.sizes import Size, is_data_dependent, is_static, simplest
from spmd_compiler.sharding.strides import dense

aten = torch.ops.aten

# Their values depend on the operand's strides. The last three factor its transpose if it is contiguous.
READ_STORAGE = {
    getattr(aten, name).default
    for name in (
        "as_strided",
        "as_strided_copy",
        "as_strided_scatter",
        "_linalg_det",
        "_linalg_slogdet",
        "_linalg_solve_ex",
    )
}
# They have no kernel, only their rule's local form.
_ONLY_LOCAL = {ops.random, ops.suffix_sum, ops.grouped_in_blocks, ops.stack, ops.unstack, ops.at_experts, ops.rows_like}


class Lowering(fx.Interpreter):
    """Runs a planned graph on one rank's shards."""

    def __init__(
        self, program: Program, arguments: Mapping[fx.Node, Any], sizes: Sequence[Any] = (), turn: Any = None
    ) -> None:
        """`arguments` has the values of inputs, and the parcels for the waits whose collectives run between pieces."""
        super().__init__(program.module, garbage_collect_values=False)
        self.extra_traceback = False
        self.program = program
        self.mesh = program.mesh if turn is None else program.mesh.at((*program.mesh.coordinate[:-1], turn))
        self.arguments = arguments
        self.sizes: dict[Size, Any] = {a.node.expr: a for a in sizes if isinstance(a, torch.SymInt)}

    def evaluate(self, size: Size) -> Any:
        """A size as a value of the graph that is being traced."""
        if is_static(size):
            return size
        if size not in self.sizes:
            known = size.free_symbols <= self.sizes.keys()
            current = size if known else simplest(self.program.fake_mode.shape_env.replace(size))
            self.sizes[size] = (
                current if is_static(current) else sympy_interp(PythonReferenceAnalysis, self.sizes, current)
            )
        return self.sizes[size]

    def tile(self, node: fx.Node, layout: Layout | None = None) -> Tile:
        return Tile(self.program.type_of(node), layout or self.program.layout_of(node), self.mesh, self.evaluate)

    def run_nodes(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.env[node] = self.run_node(node)

    def run_node(self, node: fx.Node) -> Any:
        self.node = node
        result = self._unpack(node, self.arguments[node]) if travels(node) else super().run_node(node)
        for value, local in zip(results(node), result if isinstance(result, tuple | list) else [result], strict=False):
            self.learn_sizes(node, value, local)
        return result

    def learn_sizes(self, node: fx.Node, value: Any, local: Any) -> None:
        """Data-dependent sizes become known as the ops that find them run. Their dims are never cut."""
        if isinstance(value, torch.SymInt) and isinstance(value.node.expr, sympy.Symbol):
            self.sizes.setdefault(value.node.expr, local)
        elif isinstance(value, Tensor) and isinstance(local, Tensor) and is_tensor(node) and node.target is not absent:
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt) and not cutting(self.program.layout_of(node), dim):
                    self.sizes.setdefault(size.node.expr, local.shape[dim])

    def placeholder(self, target: Any, args: tuple, kwargs: dict) -> Any:
        x = self.arguments[self.node]
        return shards.pad(x, self.tile(self.node).shape) if self._is_trimmed(self.node) else x

    def _is_trimmed(self, node: fx.Node) -> bool:
        """Whether an input arrives as its DTensor holds it. With symbolic sizes, the caller has padded it."""
        return (
            is_tensor(node)
            and not Notes(node).is_carried
            and bool(cuts(self.program.layout_of(node)))
            and is_static(*self.program.type_of(node).shape)
        )

    def call_function(self, target: Any, args: tuple, kwargs: dict) -> Any:
        node = self.node
        if target is start_bucket and len(args) > 1:
            waits = [dispatch.start(bucket_of(node).channel.axis, x, *route) for x, route in zip(*args, strict=True)]
            return lambda index: waits[index]()
        if target is ops.routes:
            return self._routes(*args)
        if target is start_bucket:
            return self._start(node, args[0])
        if target is wait_for:
            x = args[0](args[1])
            return ops.stored(x, x.stride()) if Notes(node).stored and self.program.options.inductor is not None else x
        if target is depart or target is summed:
            return args[0]
        if target is collected:
            return self._step(node, step_of(node)).joined(args[0])
        if target is absent:
            return torch.empty(0, dtype=node.meta["val"].dtype, device=node.meta["val"].device)
        if target is symbolic_size:
            return self.evaluate(self.program.symbols.size(node.meta["val"]))
        if target is ops.reshard:
            return self._step(node, step_of(node)).apply(args[0])
        if target in (chunk_of, join_chunks):
            return target(*args)
        if target is regroup:
            return args[0].reshape(self.tile(node).shape)
        if target is ops.constrain:
            return args[0].clone()
        if target is ops.to_local:
            shard = shards.to_local(args[0], self.tile(node.args[0]), ops.placed_at(args[1]))
            return dense(shard, self.program.order_of(node)).clone()
        if target is ops.from_local:
            return shards.from_local(args[0], self.tile(node), ops.placed_at(args[2])).clone()
        if is_input_write(node):
            destination = self.arguments[node.args[0]]
            destination.copy_(shards.trim(args[1], destination.shape) if self._is_trimmed(node.args[0]) else args[1])
            return args[0]
        if target in SIZE_QUERIES and Notes(node.args[0]).distributed:
            size = self.program.symbols.size(node.meta["val"])
            discovers = is_data_dependent(size) and not size.free_symbols <= self.sizes.keys()
            return target(*args) if discovers else self.evaluate(size)
        if is_getitem(node) or not Notes(node).distributed:
            return _call(target, args, kwargs)
        strategy = strategy_of(node)
        if target in _ONLY_LOCAL or target in ALIGN_BIAS or any(option.cut for option in strategy.options):
            return self._call_on_shards(node, strategy, args, kwargs)
        if strategy.factoring is None or strategy.factoring.rule.exact_strides:
            args, kwargs = _map_tensors(lambda x, i: self._as_traced(x, operands(node)[i], target), args, kwargs)
        return _call(target, args, kwargs)

    def _as_traced(self, x: Tensor, operand: fx.Node, target: Any) -> Tensor:
        """An op without a rule may depend on its operands' strides, which a gather does not keep."""
        if target in READ_STORAGE and Notes(operand).distributed:
            return shards.in_storage(x, self.program.storage_of(operand), self.evaluate)
        expanded = any(isinstance(stride, int) and stride == 0 for stride in x.stride())
        return x if expanded or x.layout is not torch.strided else dense(x, self.program.order_of(operand))

    def _routes(self, ends: Tensor, axes: list[int], axis: int) -> tuple[Tensor, ...]:
        def index(others: list[int]) -> int:
            return functools.reduce(lambda at, a: at * self.mesh.ranks[a] + self.mesh.coordinate[a], others, 0)

        place = [index([a for a in axes if a < axis]), index([axis]), index([a for a in axes if a > axis])]
        return tuple(x[None] for x in dispatch.local_routes(ends.squeeze(3), place))

    def _step(self, node: fx.Node, step: Step) -> LocalStep:
        return LocalStep(step, self.tile(node, step.source), self.program.order_of(node))

    def _start(self, node: fx.Node, values: list[Tensor]) -> collectives.Arrival:
        channel, waits = bucket_of(node).channel, waits_of(node)
        local = [self._sending(wait) for wait in waits]
        transfers = [step.transfer(x, _overwrites(wait)) for step, x, wait in zip(local, values, waits, strict=True)]
        arrival = collectives.start(transfers, self.mesh, channel.axis, channel.native)
        return lambda index: local[index].finish(arrival(index))

    def _sending(self, wait: fx.Node) -> LocalStep:
        return self._step(sent_value(wait), step_of(wait))

    def pack(self, wait: fx.Node) -> tuple[Parcel, list[int]]:
        """For a collective that runs between pieces: what it sends, and how much will come from each rank."""
        step, native = self._sending(wait), bucket_of(wait.args[0]).channel.native
        transfer = step.transfer(self.env[sent_value(wait)], overwrites=False)
        parcel = [x.contiguous() for x in collectives.pack(transfer, step.ranks, native)]
        return parcel, collectives.expected(transfer, step.ranks)

    def _unpack(self, wait: fx.Node, parcel: Parcel) -> Tensor:
        step, native = self._sending(wait), bucket_of(wait.args[0]).channel.native
        like = parcel[0].new_empty(self.tile(sent_value(wait)).shape, dtype=wait.meta["val"].dtype)
        return step.finish(collectives.unpack(step.transfer(like, _overwrites(wait)), parcel, step.ranks, native))

    def _call_on_shards(self, node: fx.Node, strategy: Strategy, args: tuple, kwargs: dict) -> Any:
        assert strategy.factoring
        rule, sources = strategy.factoring.rule, operands(node)
        tiles = [self.tile(source) for source in sources]
        reducing = [o for o in strategy.options if o.cut and any(isinstance(state, Pending) for state in o.results)]

        def prepared(x: Tensor, index: int) -> Tensor:
            if rule.exact_strides:
                x = self._as_traced(x, sources[index], node.target)
            if index in rule.fill:
                return tiles[index].mask(x, rule.fill[index])
            dims = [state.dim for option in reducing if isinstance(state := option.operands[index], Cut)]
            return tiles[index].mask(x, neutral(rule.reduce, x.dtype), dims) if dims else x

        args, kwargs = _map_tensors(prepared, args, kwargs)
        if rule.local is None:
            return _call(node.target, args, kwargs)
        made = [
            Tile(self.program.symbols.type_of(x), layout, self.mesh, self.evaluate) if isinstance(x, Tensor) else None
            for x, layout in zip(results(node), strategy.results, strict=True)
        ]
        labels = [option.cut and option.cut.label for option in strategy.options]
        return rule.local(Site(node.target, self.mesh, tiles, made, labels), *args, **kwargs)


class TracedLowering(Lowering, PropagateUnbackedSymInts):
    """Data-dependent sizes keep the symbols that they have in the global graph."""


def _overwrites(wait: fx.Node) -> bool:
    return all(map(is_input_write, wait.users))


def _call(target: Any, args: tuple, kwargs: dict) -> Any:
    """A shard need not have the strides that made a view possible."""
    return (aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target)(
        *args, **kwargs
    )


def _map_tensors(function: Callable[[Tensor, int], Tensor], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    index = -1

    def visit(argument: Any) -> Any:
        nonlocal index
        if not isinstance(argument, Tensor):
            return argument
        index += 1
        return function(argument, index)

    args, kwargs = fx.node.map_aggregate((args, kwargs), visit)
    return args, dict(kwargs)
