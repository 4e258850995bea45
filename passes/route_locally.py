"""Lets each rank sort its own tokens by expert.

A mixture of experts sorts all tokens, multiplies them group by group, and puts them back. Taken as written, that sends
every token to every rank. If nothing else can see the sorted order, each block of the batch may be sorted alone.
"""

import functools
import math

import torch
from torch import Tensor, fx

from spmd_compiler.ir.nodes import is_getitem, is_tensor, is_view, operands
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import insert_traced
from spmd_compiler.ir.roles import token_axes_of
from spmd_compiler.passes.dispatch import expert_axes
from spmd_compiler.rules.experts import GROUPED
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import Size, divides, quotient
from spmd_compiler.solver.vertices import Value, Vertex, build_vertices

aten, prims = torch.ops.aten, torch.ops.prims

_SORTS = (aten.sort.default, aten.sort.stable)
# Their rules have a local form, but it does not depend on where a row is, in a dim that keeps its size.
_ROW_BY_ROW = {aten.cat.default, aten.slice_scatter.default, aten.index.Tensor, aten.index_put.default}


def route_locally(program: Program) -> None:
    found = [node for op in _SORTS for node in program.graph.find_nodes(op="call_function", target=op)]
    sorts = {node for node in found if Notes(node).distributed and node.args[0].meta["val"].ndim == 1}
    blocks = math.prod(program.mesh.ranks[axis] for axis in token_axes_of(program)) if sorts else 1
    blocks *= program.options.micro_batches if sorts else 1
    if blocks == 1:
        return
    position = {vertex: index for index, vertex in enumerate(build_vertices(program))}
    routings = [_Routing(program, vertex, blocks) for vertex in position if vertex.node in sorts]
    for routing in [each for each in routings if each.keeps_its_order_to_itself(position) and each.pays()]:
        routing.rewrite()
    program.graph.eliminate_dead_code()


class _Routing:
    """What follows from one sort."""

    def __init__(self, program: Program, sort: Vertex, blocks: int) -> None:
        self.program, self.sort, self.blocks = program, sort.node, blocks
        keys, places = sort.outputs
        assert keys and places
        self.length = keys.tensor.shape[0]
        self.sorted: dict[Value, int] = {keys: 0}  # with the dim that is in sorted order
        self.places: dict[Value, Size] = {places: self.length}  # indices into a dim of this size, in sorted order
        self.inverses: set[Value] = set()  # of the places, as `argsort` gives them
        self.sorts = [self.sort]
        self.moves: list[fx.Node] = []  # into the sorted order, and back
        self.products: list[Vertex] = []

    def keeps_its_order_to_itself(self, position: dict[Vertex, int]) -> bool:
        """Visits, in the graph's order, only the readers of what is sorted."""
        if not _ascends(self.sort):
            return False
        waiting = {reader for value in (*self.sorted, *self.places) for reader, _ in value.readers}
        while waiting:
            waiting.remove(vertex := min(waiting, key=position.__getitem__))
            follow = self._follow_places if any(x in self.places for x in vertex.inputs) else self._follow_rows
            if not (follow if self.inverses.isdisjoint(vertex.inputs) else self._follow_inverse)(vertex):
                return False
            made = [x for x in vertex.outputs if x and (x in self.sorted or x in self.places or x in self.inverses)]
            waiting.update(reader for value in made for reader, _ in value.readers)
        return bool(self.products) and all(divides(self.blocks, size) for size in self.places.values())

    def pays(self) -> bool:
        """With few tokens, it is cheaper to bring them all to the experts, unless they can be dispatched."""

        def size(value: Value) -> int:
            return math.prod(map(self.program.symbols.estimate, value.tensor.shape))

        tokens = min(size(vertex.inputs[0]) for vertex in self.products)
        experts = max(size(value) for vertex in self.products for value in vertex.inputs if value not in self.sorted)
        weights = next(x for vertex in self.products for x in vertex.inputs if x.tensor.ndim == 3)
        if self.program.options.micro_batches > 1 or expert_axes(self.program, weights.producer.node):
            return True
        return tokens * math.prod(self.program.mesh.ranks) // self.blocks >= experts

    def rewrite(self) -> None:
        offsets = {}
        for vertex in self.products:
            node, arguments = vertex.node, operands(vertex.node)
            if (ends := arguments[2]) not in offsets:
                count = functools.partial(_offsets, self.blocks, ends.meta["val"].shape[0])
                (offsets[ends],) = insert_traced(self.program, ends, count, self.sort.args[0])
            arguments[2] = offsets[ends]
            product = functools.partial(_product, node.target.name())
            _replace(node, insert_traced(self.program, node, product, *arguments))
        for node in self.moves:
            move = _take if len(node.args) == 2 else functools.partial(_put, _accumulates(node))
            _replace(node, insert_traced(self.program, node, functools.partial(move, self.blocks), *operands(node)))
        for node in self.sorts:
            _replace(node, insert_traced(self.program, node, functools.partial(_sort, self.blocks), node.args[0]))

    def _follow_places(self, vertex: Vertex) -> bool:
        node, (first, *others), result = vertex.node, vertex.inputs, vertex.outputs[0] if vertex.outputs else None
        if not result:
            return False
        if is_getitem(node):
            self.places[result] = self.places[first]
            return True
        if node.target in _SORTS and self.places[first] == self.length and _ascends(node) and not result.readers:
            self.sorts.append(node)
            self.inverses.update(filter(None, vertex.outputs[1:]))
            return True
        if node.target is aten.div.Tensor_mode and node.kwargs["rounding_mode"] == "floor":  # a token goes to k experts
            is_count = type(node.args[1]) is int and node.args[1] > 0
            self.places[result] = is_count and quotient(self.places[first], node.args[1])
            return bool(self.places[result])
        if node.target not in (aten.index.Tensor, aten.index_put.default) or len(node.args[1]) != 1:
            return False
        if first in self.sorted or first in self.places or self.places.get(others[0]) != first.tensor.shape[0]:
            return False
        self.moves.append(node)
        if node.target is aten.index.Tensor:
            self.sorted[result] = 0
            return True
        rows = others[1]
        fits = self.sorted.get(rows) == 0 and rows.tensor.shape[1:] == first.tensor.shape[1:]
        return fits and (_accumulates(node) or first.tensor.shape[0] == self.length)

    def _follow_inverse(self, vertex: Vertex) -> bool:
        """A lookup by it undoes the sort, and the gradient of that sorts again."""
        node, (first, *others), result = vertex.node, vertex.inputs, vertex.outputs[0] if vertex.outputs else None
        if result and is_getitem(node):
            self.inverses.add(result)
            return True
        if not result or node.target not in (aten.index.Tensor, aten.index_put.default) or len(node.args[1]) != 1:
            return False
        self.moves.append(node)
        if node.target is aten.index.Tensor:
            return self.sorted.get(first) == 0
        self.sorted[result], rows = 0, others[1]
        is_unsorted = rows not in self.sorted and rows not in self.places and rows not in self.inverses
        is_blank = first.producer.node.target is aten.full.default
        return is_unsorted and is_blank and rows.tensor.shape == first.tensor.shape

    def _follow_rows(self, vertex: Vertex) -> bool:
        """The op must treat all rows alike. It may also sum over them."""
        node, factoring = vertex.node, vertex.strategy.factoring
        if node.target is aten.histc.default:
            return True
        if not factoring:
            return False
        slot, first = next((slot, value) for slot, value in enumerate(vertex.inputs) if value in self.sorted)
        row = (self.sorted[first], 1, self.length)
        label = next((label for label in factoring.labels if factoring.spans[slot].get(label) == row), None)
        if not label or label in factoring.rule.exchanged or label in factoring.rule.combined:
            return False
        spans = [each.get(label) for each in factoring.spans]
        if any(span and (span.outer, span.size) != (1, self.length) for span in spans):
            return False
        for value, span in zip(vertex.inputs, spans, strict=False):
            if self.sorted.get(value) != (span and span.dim) and value.producer.node.target is not aten.full.default:
                return False
        made = list(zip(vertex.outputs, spans[len(vertex.inputs) :], strict=True))
        self.sorted |= {value: span.dim for value, span in made if value and span}
        if not is_getitem(node) and node.target.name() in GROUPED:
            self.products.append(vertex)
            return label == "t" and not (node.kwargs or any(node.args[4:])) and self._are_offsets(operands(node)[2])
        if is_view(node):
            return all(span for _, span in made)
        is_lookup_in_rows = node.target in (aten.index.Tensor, aten.index_put.default) and spans[0]
        return not factoring.rule.local or (node.target in _ROW_BY_ROW and not is_lookup_in_rows)

    def _are_offsets(self, node: fx.Node) -> bool:
        """Whether it is the running count of the keys that are 0, 1, and so on."""
        total, groups = _before_casts(node), node.meta["val"].shape[0]
        if total.target is not aten.cumsum.default:
            return False
        counts = _before_casts(total.args[0])
        if counts.target is not aten.histc.default or groups < 2 or tuple(counts.args[1:]) != (groups, 0, groups - 1):
            return False
        keys = _before_casts(counts.args[0])
        are_ours = keys is self.sort.args[0] or (is_getitem(keys) and tuple(keys.args) == (self.sort, 0))
        return are_ours and not keys.meta["val"].is_floating_point()


def _ascends(sort: fx.Node) -> bool:
    return not (sort.kwargs.get("descending") or any(flag is True for flag in sort.args[1:]))


def _before_casts(node: fx.Node) -> fx.Node:
    exact = (torch.int32, torch.int64, torch.float32, torch.float64)
    is_cast = node.target is prims.convert_element_type.default and node.args[1] in exact
    return _before_casts(node.args[0]) if is_cast else node


def _accumulates(index_put: fx.Node) -> bool:
    return any(index_put.args[3:])


def _blocked(x: Tensor, blocks: int) -> Tensor:
    return x.unflatten(0, (blocks, -1))


def _spread(places: Tensor, like: Tensor, blocks: int) -> Tensor:
    return _blocked(places, blocks)[(..., *[None] * (like.ndim - 1))].expand(-1, -1, *like.shape[1:])


def _sort(blocks: int, keys: Tensor) -> list[Tensor]:
    """The places count from the start of their block."""
    return [x.flatten() for x in _blocked(keys, blocks).sort(dim=1, stable=True)]


def _offsets(blocks: int, groups: int, keys: Tensor) -> list[Tensor]:
    return [(_blocked(keys, blocks)[..., None] <= torch.arange(groups, device=keys.device)).sum(1).int()]


def _product(name: str, *arguments: Tensor) -> list[Tensor]:
    return ops.grouped_in_blocks(name, list(arguments))


def _take(blocks: int, x: Tensor, places: Tensor) -> list[Tensor]:
    return [_blocked(x, blocks).gather(1, _spread(places, x, blocks)).flatten(0, 1)]


def _put(accumulate: bool, blocks: int, x: Tensor, places: Tensor, rows: Tensor) -> list[Tensor]:
    scatter = torch.scatter_add if accumulate else torch.scatter
    return [scatter(_blocked(x, blocks), 1, _spread(places, x, blocks), _blocked(rows, blocks)).flatten(0, 1)]


def _replace(node: fx.Node, results: list[fx.Node]) -> None:
    for old in [node] if is_tensor(node) else list(node.users):
        old.replace_all_uses_with(results[0 if old is node else old.args[1]])
