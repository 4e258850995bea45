"""Sends the tokens of a mixture to their experts, where that is cheaper than gathering the experts.

The grouped products then run at the experts' ranks, with the ops on rows that lie between them. So the hidden
activations never travel.
"""

import collections
import math
import operator

import torch
from torch import Tensor, fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import (
    is_backward,
    is_getitem,
    is_input_write,
    is_pointwise,
    is_random,
    is_tensor,
    operands,
    unknown_sizes,
)
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors, descendants, insert, insert_traced, restore_order
from spmd_compiler.ir.roles import token_axes_of
from spmd_compiler.passes.micro_batch import follow_in_time
from spmd_compiler.rules.experts import GROUPED, token_dims
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import TensorType

aten, prims = torch.ops.aten, torch.ops.prims

# By op, the position of the argument that names dims.
_ALONG = {
    aten.slice.Tensor: 1,
    aten.slice_scatter.default: 2,
    aten.cat.default: 1,
    aten.sum.dim_IntList: 1,
    aten.amax.default: 1,
    aten.unsqueeze.default: 1,
}
_TAKE_A_SHAPE = (aten.view.default, aten.expand.default)


def dispatch(program: Program) -> None:
    products = program.graph.find_nodes(op="call_function", target=ops.grouped_in_blocks)
    by_routing = collections.defaultdict(list)
    for node in products:
        by_routing[operands(node)[2]].append(node)
    known, mixtures = set(program.graph.nodes), [_Mixture(program, *each) for each in by_routing.items()]
    chosen = [(mixture, axis) for mixture in mixtures if (axis := mixture.best_axis()) is not None]
    for mixture, axis in chosen:
        mixture.rewrite(axis)
    if chosen:
        restore_order(program.graph, is_input_write)
        program.graph.eliminate_dead_code()
        follow_in_time(program, [node for node in program.graph.nodes if node not in known])


def expert_axes(program: Program, experts: fx.Node) -> list[int]:
    """The axes that cut both the batch and these weights' experts."""
    count, mesh = experts.meta["val"].shape[0], program.mesh
    while experts.op != "placeholder" and len(experts.all_input_nodes) == 1:
        experts = experts.all_input_nodes[0]
    if program.options.cudagraphs or not isinstance(placed := Notes(experts).placed, Placed):
        return []
    layout = mesh.layout_of(placed, program.type_of(experts).shape)
    return [
        axis
        for axis in sorted(token_axes_of(program))
        if getattr(layout[axis], "dim", None) == 0 and count % mesh.ranks[axis] == 0
        if mesh.group_ranks(axis) == list(range(mesh.ranks[axis]))
    ]


class _Mixture:
    """The products that share one routing."""

    def __init__(self, program: Program, ends: fx.Node, products: list[fx.Node]) -> None:
        self.program, self.ends, self.products = program, ends, products
        self.axes = sorted(token_axes_of(program))
        self.tokens = {node: self._token_dims(node) for node in products}
        self.rows = program.type_of(operands(products[0])[0]).shape[self.tokens[products[0]][0][0]]
        self.experts = [
            x for node in products for at, x in enumerate(operands(node)) if at != 2 and at not in self.tokens[node][0]
        ]
        after = descendants(products, self._can_move)
        moving = ancestors(products, after.__contains__) | {user for node in products for user in node.users}
        self.nodes = dict.fromkeys(sorted(node for node in moving if not self._is_transposed(node)))
        self.there: dict[fx.Node, fx.Node] = {}

    def _token_dims(self, product: fx.Node) -> tuple[dict[int, int], dict[int, int]]:
        types = list(map(self.program.type_of, operands(product)))
        rule = GROUPED[product.args[0]](*types[:2], types[2]._replace(shape=types[2].shape[1:]), *types[3:])
        return token_dims(rule.operands), token_dims(rule.results)

    def _has_rows(self, node: fx.Node) -> bool:
        if is_getitem(node) and node.args[0] in self.tokens:
            return node.args[1] in self.tokens[node.args[0]][1]
        return is_tensor(node) and self.program.type_of(node).shape[:1] == (self.rows,)

    def _is_transposed(self, node: fx.Node) -> bool:
        is_permute = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
        return is_permute and self._has_rows(node.args[0]) and all(user in self.tokens for user in node.users)

    def _can_move(self, node: fx.Node) -> bool:
        """Whether it treats each row by itself."""
        if node in self.tokens or self._is_transposed(node):
            return True
        if not self._has_rows(node) or is_random(node) or not Notes(node).distributed:
            return False
        if node.target in _ALONG:
            dims = node.args[_ALONG[node.target]] if len(node.args) > _ALONG[node.target] else 0
            ndim = max(x.meta["val"].ndim for x in (node, *operands(node)))
            return bool(dims) and all(dim % ndim for dim in (dims if isinstance(dims, list | tuple) else [dims]))
        if node.target in _TAKE_A_SHAPE:
            keeps_dims = node.target is aten.view.default or node.args[0].meta["val"].ndim == node.meta["val"].ndim
            return self._has_rows(node.args[0]) and keeps_dims
        is_own = is_getitem(node) and node.args[0] in self.tokens
        return is_own or is_pointwise(node) or node.target is prims.convert_element_type.default

    def _row_operands(self, node: fx.Node) -> list[fx.Node]:
        if node in self.tokens:
            return [
                x.args[0] if self._is_transposed(x) else x
                for at, x in enumerate(operands(node))
                if at in self.tokens[node][0]
            ]
        ndim = node.meta["val"].ndim if is_pointwise(node) else 0  # a vector is broadcast along the rows
        return [x for x in operands(node) if self._has_rows(x) and x.meta["val"].ndim >= ndim]

    def _is_read_at_home(self, node: fx.Node) -> bool:
        return any(map(self._stays_at_home, node.users))

    def _stays_at_home(self, node: fx.Node) -> bool:
        return node not in self.nodes and not self._is_transposed(node)

    def best_axis(self) -> int | None:
        program, cost = self.program, cost_model(self.program)
        turns = program.mesh.ranks[-1] if all(Notes(node).in_time for node in self.products) else 1
        is_one_block = self.ends.meta["val"].shape[0] == turns * math.prod(program.mesh.ranks[a] for a in self.axes)
        is_straight = all(self._is_transposed(operands(x)[0]) for x in self.products if self.tokens[x][0][0])
        if not (self.experts and is_one_block and is_straight):
            return None
        crossing = {x for node in self.nodes for x in self._row_operands(node) if x.target is not aten.full.default}
        crossing = crossing - {*self.nodes} | {x for x in self.nodes if self._has_rows(x) and self._is_read_at_home(x)}

        def size(tensor: TensorType) -> int:
            return math.prod(map(cost.estimate, tensor.shape)) * tensor.dtype.itemsize

        tokens = sum(size(program.type_of(x)) for x in crossing) / self.ends.meta["val"].shape[0]
        forward = [x for x in self.experts if not is_backward(x)] or self.experts
        experts = sum(size(program.type_of(x)) for x in dict.fromkeys(forward))
        is_kept = experts * Notes(self.ends).repeats <= program.options.profile.keep_gathered_bytes
        trips = (2 if is_kept else 3 * turns) if any(map(is_backward, self.products)) else 1 if is_kept else turns

        def saving(axis: int) -> float:
            away = 1 - 1 / cost.ranks[axis]
            gathering = trips * experts * away * (1 / cost.links[axis].bandwidth + cost.memory_time(2))
            sending = cost.message_time(axis, tokens * away) + cost.memory_time(2 * tokens)
            return gathering - turns * (sending + len(crossing) * cost.direct[axis].latency)

        best = max(expert_axes(program, self.experts[0]), key=saving, default=None)
        return best if best is not None and saving(best) > 0 else None

    def rewrite(self, axis: int) -> None:
        program, ranks, first = self.program, self.program.mesh.ranks, self.products[0]
        before, after = (math.prod(ranks[a] for a in self.axes if side(a, axis)) for side in (operator.lt, operator.gt))
        self.count = self.ends.meta["val"].shape[0]
        self.blocks = [before, ranks[axis], after, self.count // (before * ranks[axis] * after)]
        self.where = self.axes, axis
        self.counts, self.order, self.back, own_ends = insert_traced(
            program, first, lambda ends: ops.routes(ends.view(*self.blocks, -1), *self.where), self.ends
        )
        (rows,) = unknown_sizes(self.order)
        program.symbols.routed[rows] = program.symbols.estimate(self.rows) // self.count
        self.there[self.ends] = own_ends
        for node in self.nodes:
            self.there[node] = self._at_experts(node) if node in self.tokens else self._on_rows(node)
        for node in filter(is_tensor, self.nodes):
            if self._is_read_at_home(node):
                home = self._returned(node) if self._has_rows(node) else self.there[node]
                node.replace_all_uses_with(home, self._stays_at_home)

    def _sent(self, x: fx.Node, reader: fx.Node) -> fx.Node:
        def send(x: Tensor, counts: Tensor, order: Tensor) -> list[Tensor]:
            return [ops.send_rows(x.unflatten(0, (self.count, -1)), counts, order, 0, False, *self.where)]

        if x not in self.there and x.target is aten.full.default:
            row = insert(self.program, reader, x.target, x.args[0][1:], *x.args[1:], **x.kwargs)
            return insert(self.program, reader, ops.rows_like, row, self.order)
        if x not in self.there:
            (self.there[x],) = insert_traced(self.program, reader, send, x, self.counts, self.order)
        return self.there[x]

    def _returned(self, node: fx.Node) -> fx.Node:
        def send(x: Tensor, counts: Tensor, back: Tensor, ends: Tensor) -> list[Tensor]:
            return [ops.send_rows(x, counts, back, ends.shape[0] // self.count, True, *self.where).flatten(0, 1)]

        like = self._row_operands(self.products[0])[0]
        return insert_traced(self.program, node, send, self.there[node], self.counts, self.back, like)[0]

    def _at_experts(self, product: fx.Node) -> fx.Node:
        tokens, arguments = self.tokens[product][0], operands(product)
        sent = iter([self._sent(x, product) for x in self._row_operands(product)])
        arguments = [
            next(sent) if at in tokens else self.there.get(x, x) if at == 2 else x for at, x in enumerate(arguments)
        ]
        return insert(self.program, product, ops.at_experts, product.args[0], arguments, self.blocks, bool(tokens[0]))

    def _on_rows(self, node: fx.Node) -> fx.Node:
        if is_getitem(node):
            return insert(self.program, node, operator.getitem, self.there[node.args[0]], node.args[1])
        sent = {x: self._sent(x, node) for x in self._row_operands(node)}
        args, kwargs = fx.node.map_arg((list(node.args), node.kwargs), lambda x: sent.get(x, x))
        args = list(args)
        if (at := _ALONG.get(node.target)) is not None:
            args[at] = fx.node.map_aggregate(args[at], lambda dim: dim + (dim > 0))
        elif node.target in _TAKE_A_SHAPE:
            args[1] = [self.count, -1, *node.meta["val"].shape[1:]]
        return insert(self.program, node, node.target, *args, **kwargs)
