"""Traces the local graph of each distinct piece of a scheduled program, and lists the calls that run them."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.likeness import Likeness
from spmd_compiler.ir.nodes import (
    by_piece,
    depart,
    is_random,
    is_tensor,
    is_view,
    operands,
    start_bucket,
    travels,
    waits_of,
)
from spmd_compiler.ir.notes import Notes, bucket_of
from spmd_compiler.ir.program import Program
from spmd_compiler.local.envelope import Envelope
from spmd_compiler.passes.lower import READ_STORAGE, TracedLowering
from spmd_compiler.passes.pieces import is_remade
from spmd_compiler.passes.signature import examples_of, is_strided, result_of, signature_of, unshared
from spmd_compiler.runtime.executable import SLIGHT, Call, Driver, Executable, Receive, Send, Signature
from spmd_compiler.sharding.layout import local_shape
from spmd_compiler.sharding.routes import Move
from spmd_compiler.sharding.strides import Order, dense, dense_strides, order_of

aten = torch.ops.aten

MOST_SLIGHT_OPS = 12
LARGEST_SLIGHT = 1 << 14  # bytes


def emit(program: Program) -> Executable:
    signature = signature_of(program)
    if not any(Notes(node).piece for node in program.graph.nodes):
        return Executable(program.where, [_whole(program, signature)], None, signature, program.agreement)
    emitter = _Emitter(program, signature)
    calls = emitter.driver()
    return Executable(program.where, emitter.modules, calls, signature, program.agreement)


def _whole(program: Program, signature: Signature) -> fx.GraphModule:
    def run(*arguments: Any) -> list[Any]:
        lowering = TracedLowering(
            program,
            dict(zip(program.inputs, arguments, strict=False)),
            arguments,
            *(arguments[at] for at in _turn(program)),
        )
        lowering.run_nodes(node for node in program.graph.nodes if node.op != "output")
        results, sizes = program.outputs, []
        for index, node in enumerate(results):
            if index in signature.passed_through:
                results[index] = None
            elif isinstance(node, fx.Node):
                results[index], shape = result_of(lowering, node, signature.results.get(index))
                sizes += shape
        return (unshared(results, arguments) if signature.gradients else results) + sizes

    return _traced(program, run, examples_of(program, signature))


def _turn(program: Program) -> list[int]:
    return [at for at, node in enumerate(program.inputs) if Notes(node).is_turn]


def _traced(program: Program, run: Callable[..., list[Any]], examples: Sequence[Any]) -> fx.GraphModule:
    with program.fake_mode, torch.no_grad(), enable_python_dispatcher(), fx.traceback.preserve_node_meta():
        module = make_fx(run, decomposition_table=program.local_decompositions)(*examples)
    module.graph.eliminate_dead_code()
    return module


class _Boundary(NamedTuple):
    """What a piece reads and makes."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]  # of other pieces and of the graph; then its own waits, which read a parcel
    handed_on: list[fx.Node]
    waits: list[fx.Node]  # in other pieces, for what departs from this one
    results: list[int]


class _Lowered(NamedTuple):
    number: int
    values: list[list[Any]]  # fakes: for each value that is handed on, each parcel, and each result with its shape
    expected: list[list[int]]  # for each parcel


class _Emitter:
    """Follows the driver with fakes. A slot is the number of one of its values."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature, self.likeness = program, signature, Likeness(program)
        self.outputs = program.outputs
        self.fakes = examples_of(program, signature)  # by slot
        # Every piece gets the sizes, and the turn.
        self.sizes = [slot for slot, x in enumerate(self.fakes) if isinstance(x, torch.SymInt)] + _turn(program)
        self.slots: dict[fx.Node, Sequence[int]] = {node: [slot] for slot, node in enumerate(program.inputs)}
        self.parcels: dict[fx.Node, tuple[Sequence[int], list[int]]] = {}  # by wait: the slots, and what is expected
        self.results: dict[int, Sequence[int]] = {}
        self.positions: dict[fx.Node, list[int]] = collections.defaultdict(list)  # among the results
        self.calls: list[Call] = []
        self.modules: list[fx.GraphModule] = []
        self.known: dict[Hashable, _Lowered] = {}

    def driver(self) -> Driver:
        members = by_piece(self.program.graph.nodes)
        for index, node in enumerate(self.outputs):
            if isinstance(node, fx.Node) and index not in self.signature.passed_through:
                self.positions[node].append(index)
        for node in self.program.graph.nodes:
            piece = Notes(node).piece
            if node.target is start_bucket and not piece:
                self._send(node)
            if travels(node) and node not in self.slots:
                self._receive(node.args[0])
            if piece and node is members[piece][-1]:
                self._call(self._boundary(members[piece]))
        if returned := [index for node in self.program.inputs for index in self.positions.get(node, ())]:
            self._call(_Boundary([], list(dict.fromkeys(self.outputs[index] for index in returned)), [], [], returned))
        values = [self.results.get(index, [None]) for index in range(len(self.outputs))]
        return Driver(self.calls, [each[0] for each in values] + [slot for each in values for slot in each[1:]])

    def _add(self, action: int | Send | Receive, reads: list[int], values: list[list[Any]]) -> list[range]:
        self.calls.append(Call(action, reads))
        starts = list(itertools.accumulate(map(len, values), initial=len(self.fakes)))
        self.fakes += itertools.chain.from_iterable(values)
        return list(itertools.starmap(range, itertools.pairwise(starts)))

    def _send(self, start: fx.Node) -> None:
        channel, (slots, expected) = bucket_of(start).channel, zip(*map(self.parcels.pop, waits_of(start)), strict=True)
        envelope = Envelope.of(self.program.mesh, channel.axis, channel.native)
        action = Send(envelope, list(map(len, slots)), list(expected))
        example = self.fakes[slots[0][0]]
        (self.slots[start],) = self._add(action, list(itertools.chain(*slots)), [[(action, example)]])

    def _receive(self, start: fx.Node) -> None:
        (slot,) = self.slots[start]
        (envelope, _, expected), example = self.fakes[slot]
        total = sum(each[0] for each in expected)

        def parcel(lengths: list[int]) -> list[_Part]:
            if envelope.native is Move.ALL_GATHER:
                return [_Part((len(lengths), lengths[0]), (total, 1), example.dtype, example.device)]
            return [_Part((n,), (1,), example.dtype, example.device) for n in lengths[: 1 if envelope.native else None]]

        slots = self._add(Receive(), [slot], list(map(parcel, expected)))
        self.slots.update(zip(waits_of(start), slots, strict=True))

    def _boundary(self, nodes: list[fx.Node]) -> _Boundary:
        inside = set(nodes)
        arrivals = dict.fromkeys(filter(travels, nodes))
        sources = dict.fromkeys(x for node in nodes if node not in arrivals for x in node.all_input_nodes)
        readers = {node: [user for user in node.users if user not in inside and user.op != "output"] for node in nodes}
        departing = [(node, start) for node in nodes if node.target is depart for start in readers[node]]
        return _Boundary(
            nodes,
            [*(source for source in sources if source not in inside), *arrivals],
            [node for node in nodes if readers[node] and node.target is not depart],
            [waits_of(start)[start.args[0].index(node)] for node, start in departing],
            [index for node in nodes for index in self.positions.get(node, ())],
        )

    def _call(self, piece: _Boundary) -> None:
        if (key := self._key(piece)) not in self.known:
            self.known[key] = self._lower(piece)
        number, values, expected = self.known[key]
        made = iter(self._add(number, [*self.sizes, *self._slots_of(piece.inputs)], values))
        self.slots.update(zip(piece.handed_on, made, strict=False))
        self.parcels.update((wait, (next(made), each)) for wait, each in zip(piece.waits, expected, strict=True))
        self.results.update(zip(piece.results, made, strict=True))

    def _slots_of(self, nodes: list[fx.Node]) -> list[int]:
        return [slot for node in nodes if not _is_size(node) for slot in self.slots[node]]

    def _key(self, piece: _Boundary) -> Hashable:
        """All that lowering reads."""
        likeness, number = self.likeness, {node: at for at, node in enumerate([*piece.inputs, *piece.nodes])}

        def line(node: fx.Node) -> Hashable:
            if travels(node):
                return transfer(node)
            arguments: list[fx.Node] = []
            fx.node.map_arg((node.args, node.kwargs), arguments.append)
            storages = tuple(map(self.program.storage_of, operands(node))) if node.target in READ_STORAGE else ()
            return likeness.of(node), tuple(map(number.__getitem__, arguments)), storages

        def transfer(wait: fx.Node) -> Hashable:
            return likeness.of_value(wait), Notes(wait).step, Notes(wait).stored, bucket_of(wait.args[0]).channel

        return (
            tuple((node.op, likeness.of_value(node)) for node in piece.inputs),
            tuple(_metadata(self.fakes[slot]) for slot in self._slots_of(piece.inputs)),
            self._routings([*piece.inputs, *piece.nodes]),
            tuple(map(line, piece.nodes)),
            tuple(map(number.__getitem__, piece.handed_on)),
            tuple(map(transfer, piece.waits)),
            tuple((number[self.outputs[index]], self.signature.results.get(index)) for index in piece.results),
        )

    def _routings(self, nodes: list[fx.Node]) -> tuple[int, ...]:
        """Which of the values have the same number of dispatched tokens."""
        routed, first = self.program.symbols.routed, dict[Any, int]()
        shapes = (self.program.type_of(node).shape for node in nodes if routed and is_tensor(node))
        return tuple(first.setdefault(size, len(first)) for shape in shapes for size in shape if size in routed)

    def _example(self, node: fx.Node, slot: int) -> Any:
        """A piece that another layer has had first gives fakes with that layer's number of dispatched tokens."""
        program, x = self.program, self.fakes[slot]
        if not is_tensor(node) or program.symbols.routed.keys().isdisjoint(shape := program.type_of(node).shape):
            return _fresh(x)
        sizes = list(map(program.symint, local_shape(shape, program.layout_of(node), program.mesh.ranks)))
        return x.new_empty_strided(sizes, dense_strides(sizes, _order(program, x)))

    def _lower(self, piece: _Boundary) -> _Lowered:
        program, own = self.program, set(piece.nodes)
        if is_slight := _is_slight(program, piece.nodes):
            options = dataclasses.replace(program.options, inductor=None)
            program = dataclasses.replace(program, options=options, local_decompositions={})
        lowered = _Lowered(len(self.modules), [], [])

        def run(*arguments: Any) -> list[Any]:
            given, values = iter(arguments[len(self.sizes) :]), dict[fx.Node, Any]()
            for node in piece.inputs:
                if _is_size(node):
                    values[node] = arguments[self.sizes.index(self.slots[node][0])]
                else:
                    values[node] = list(itertools.islice(given, len(self.slots[node]))) if node in own else next(given)
            lowering = TracedLowering(
                program, values, arguments, *(arguments[len(self.sizes) - 1] for _ in _turn(program))
            )
            lowering.env |= {node: x for node, x in values.items() if node not in own}
            for node in [each for each in values if each not in own and program.symbols.routed]:
                lowering.learn_sizes(node, node.meta.get("val"), values[node])
            lowering.run_nodes([*(node for node in piece.inputs if node.op == "placeholder"), *piece.nodes])

            buffers = unshared([_compact(program, lowering.env[node]) for node in piece.handed_on], arguments)
            packed = list(map(lowering.pack, piece.waits))
            results = [result_of(lowering, self.outputs[i], self.signature.results.get(i)) for i in piece.results]
            shared = [x for x, _ in results]
            shapes = zip(unshared(shared, arguments) if self.signature.gradients else shared, results, strict=True)
            lowered.values.extend([[x] for x in buffers] + [parcel for parcel, _ in packed])
            lowered.values.extend([x, *shape] for x, (_, shape) in shapes)
            lowered.expected.extend(each for _, each in packed)
            return list(itertools.chain.from_iterable(lowered.values))

        with program.fake_mode:
            examples = [_fresh(self.fakes[slot]) for slot in self.sizes]
            examples += [self._example(node, slot) for node in piece.inputs for slot in self._slots_of([node])]
        self.modules.append(_traced(program, run, examples))
        self.modules[-1].meta[SLIGHT] = is_slight
        if is_slight:
            _join_views(self.modules[-1])
        return lowered


def _is_slight(program: Program, nodes: list[fx.Node]) -> bool:
    """So little work that a kernel for it would never pay for its compilation."""
    work = [node for node in nodes if not (is_remade(node) or is_view(node))]
    small = (local_bytes(program, x) <= LARGEST_SLIGHT for node in work for x in (node, *node.all_input_nodes))
    return len(work) <= MOST_SLIGHT_OPS and not any(map(is_random, work)) and all(small)


def _join_views(module: fx.GraphModule) -> None:
    """Each op of a slight piece is a call on every step. A chain that leaves the elements in order is one view."""
    bases: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if (
            node.target in (aten.view.default, aten.permute.default)
            and not node.meta["val"]._has_symbolic_sizes_strides
        ):
            base = bases[node] = bases.get(node.args[0], node.args[0])
            if base.meta["val"].is_contiguous() and node.meta["val"].is_contiguous():
                node.target, node.args = aten.view.default, (base, list(node.meta["val"].shape))
    module.graph.eliminate_dead_code()
    module.recompile()


class _Part(NamedTuple):
    """Stands for a fake, which takes longer to make."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype
    device: torch.device


def _part(x: Any) -> Any:
    return _Part(x.shape, x.stride(), x.dtype, x.device) if is_strided(x) else x


def _metadata(x: Any) -> Hashable:
    return re.sub(r"\bu\d+\b", "u", str(_part(x)))


def _fresh(x: Any) -> Any:
    if not isinstance(x := _part(x), _Part):
        return x
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)


def _is_size(node: fx.Node) -> bool:
    return node.op == "placeholder" and isinstance(node.meta.get("val"), torch.SymInt)


def _compact(program: Program, x: Tensor) -> Tensor:
    return dense(x.resolve_conj(), _order(program, x))


def _order(program: Program, x: Tensor) -> Order:
    return order_of(x, lambda size: program.symbols.estimate(program.symbols.size(size)))
