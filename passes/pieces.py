"""Makes pieces of the blocks that `outline` has found.

Only whole buffers pass between pieces. Collectives on weights and gradients run between them, where those of many
layers can share a bucket. Inputs are written by pieces of their own, which can run last.
"""

import collections
import itertools
from collections.abc import Iterator

import torch
from torch import fx
from torch.types import py_sym_types

from spmd_compiler.ir.nodes import (
    changes_layout,
    communicates,
    depart,
    is_getitem,
    is_heavy,
    is_input_write,
    is_ordered,
    is_pointwise,
    is_random,
    is_tensor,
    is_user_collective,
    is_view,
    regroup,
    symbolic_size,
    unknown_sizes,
    updates_in_place,
)
from spmd_compiler.ir.notes import PACKING, WRITING, Notes, Piece
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import Roles, awaited_by
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import is_static

aten = torch.ops.aten

_OF_A_VALUE = ("val", "layout", "distributed", "stack_trace", "autograd_backward", "layer", "repeats")


def can_be_cut(program: Program) -> bool:
    """CUDA graphs record a whole step. Effects are ordered by tokens, which are no buffers."""
    has_effects = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    return not (has_effects or program.options.cudagraphs)


def is_remade(node: fx.Node) -> bool:
    """Views, sizes and constants cost nothing, so each piece makes its own."""
    value = node.meta.get("val")
    if node.op != "call_function":
        return node.op == "get_attr"
    if isinstance(value, py_sym_types):
        reads_data = not isinstance(value, torch.SymInt) and any(map(is_tensor, node.all_input_nodes))
        return not (reads_data or is_getitem(node) or unknown_sizes(node))
    is_alias = is_view(node) or node.target is regroup or (changes_layout(node) and not communicates(node))
    is_empty = getattr(node.target, "overloadpacket", None) in (aten.empty, aten.empty_strided)
    is_marker = is_getitem(node) or node.target in (ops.seam, depart)
    return (is_alias or is_empty) and is_tensor(node) and not is_marker and not unknown_sizes(node)


def readers_of(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if not is_remade(user):
            yield user
        elif is_tensor(user):
            yield from readers_of(user)


def sources_of(node: fx.Node) -> Iterator[fx.Node]:
    for source in node.all_input_nodes:
        if not is_remade(source):
            yield source
        elif is_tensor(source):
            yield from sources_of(source)


def _base_of(node: fx.Node) -> fx.Node:
    return _base_of(node.args[0]) if is_remade(node) and node.args and is_tensor(node.args[0]) else node


def form_pieces(program: Program, blocks: list[list[fx.Node]], roles: Roles) -> None:
    """Leaves the graph in the order of its pieces, or as it is if they would hand on what is not a buffer."""
    former = _Former(program, blocks, roles)
    if all(map(former.stays_inside, former.piece)):
        former.place_writes()
        former.rebuild()


class _Former:
    def __init__(self, program: Program, blocks: list[list[fx.Node]], roles: Roles) -> None:
        self.graph, self.last = program.graph, Piece(len(blocks), WRITING)
        self.routed = program.symbols.routed.keys()  # these sizes can be read off the buffers that have them
        urgent, ahead = roles.urgent, roles.prefetchable
        block_of = {node: block for block, nodes in enumerate(blocks) for node in nodes}

        def is_finished_in_its_block(node: fx.Node) -> bool:
            block = blocks[block_of[node]]
            is_hidden = Notes(node).is_covered and any(map(is_heavy, block[block.index(node) :]))
            return is_hidden or block_of[node] in map(block_of.get, readers_of(node))

        self.travelling = {
            node
            for node in filter(communicates, block_of)
            if node in ahead or node not in urgent or not is_finished_in_its_block(node)
            if is_static(*program.type_of(node).shape) and node.target is not ops.send_rows
        }
        packed = awaited_by(self.graph, (ahead & self.travelling).__contains__)
        self.piece: dict[fx.Node, Piece] = {}  # in an order in which they can run
        self.departure: dict[fx.Node, Piece] = {}
        ordered = [node for node in block_of if is_ordered(node)]
        previous = {after: [before] for before, after in itertools.pairwise(ordered)}
        for block, nodes in enumerate(blocks):
            for node in nodes:
                sources = [*sources_of(node), *previous.get(node, ())]
                inside = [piece for x in sources if (piece := self.piece.get(x)) and piece.block == block]
                piece = max(inside, default=Piece(block, PACKING))
                if node in self.travelling:
                    self.departure[node] = self.piece.get(_base_of(node.args[0]), piece)
                    piece = Piece(block, piece.stage + 1)
                self.piece[node] = piece if node in packed else Piece(block, max(piece.stage, 0))

    def stays_inside(self, node: fx.Node) -> bool:
        """Whether it is a buffer of a known size, or else is read only in its own piece."""
        value = node.meta.get("val")
        is_buffer = is_tensor(node) and value.layout is torch.strided and self.routed >= unknown_sizes(node)
        if is_buffer and not (is_user_collective(node) and "wait" not in node.target.name()):
            return True
        return all(self.piece.get(reader) == self.piece[node] for reader in readers_of(node))

    def place_writes(self) -> None:
        position = {node: index for index, node in enumerate(self.piece)}  # not the inputs' order, which is arbitrary
        writes = sorted(filter(is_input_write, self.graph.nodes), key=lambda write: position.get(write.args[1], -1))
        chains: dict[Piece, dict[fx.Node, fx.Node]] = collections.defaultdict(dict)
        for write in writes:
            destination, value = write.args[:2]
            piece = self.piece.get(_base_of(value), self.last)
            readers = {self.piece.get(reader, self.last) for reader in readers_of(destination) if reader is not write}
            if updates_in_place(write) and readers == {piece}:
                self.piece[write] = piece
            else:
                piece = piece._replace(stage=WRITING)
                write.update_arg(1, self._again(value, piece, chains[piece]))
                self.piece[write] = piece
        self.graph.eliminate_dead_code()
        self.piece = {node: piece for node, piece in self.piece.items() if not node._erased}
        for write in writes:
            piece = self.piece[write]
            others = [self.piece.get(reader, self.last) for reader in readers_of(write.args[0])]
            if any(other != piece and other.stage == WRITING for other in others):
                self.piece[write] = self.last  # they must still find the old value
        for write in writes:  # so that they follow what they write
            self.piece[write] = self.piece.pop(write)

    def _again(self, node: fx.Node, piece: Piece, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        """The pointwise ops that end in a write are repeated beside it, where they fuse with it."""
        if node in self.travelling and all(map(is_input_write, node.users)) and len(node.users) == 1:
            self.piece[node] = piece
            return node
        fuses = is_pointwise(node) or node.target is aten.copy.default
        is_own = fuses and self.piece.get(node, self.last).block == piece.block
        if not is_own or is_random(node) or unknown_sizes(node):
            return node
        if node not in copies:
            sources = {x: self._again(x, piece, copies) for x in node.all_input_nodes}
            with self.graph.inserting_after(max([node, *sources.values()])):
                copies[node] = self.graph.node_copy(node, sources.__getitem__)
            self.piece[copies[node]] = piece
        return copies[node]

    def rebuild(self) -> None:
        graph, output = self.graph, self.graph.output_node()
        members: dict[Piece, list[fx.Node]] = collections.defaultdict(list)
        copies: dict[tuple[fx.Node, Piece], fx.Node] = {}

        def add(node: fx.Node, piece: Piece) -> fx.Node:
            Notes(node).piece = piece
            members[piece].append(node)
            return node

        def within(piece: Piece, node: fx.Node) -> fx.Node:
            if is_remade(node) and (node, piece) not in copies:
                if isinstance(node.meta.get("val"), torch.SymInt):
                    copy = graph.call_function(symbolic_size)
                    copy.meta["val"] = node.meta["val"]
                else:
                    copy = graph.node_copy(node, lambda source: within(piece, source))
                copies[node, piece] = add(copy, piece)
            return copies.get((node, piece), node)

        def as_result(node: fx.Node) -> fx.Node:
            return within(self.piece.get(_base_of(node), self.last), node)

        originals = list(filter(is_remade, graph.nodes))
        for node, piece in self.piece.items():
            if node in self.travelling:
                departure, source = self.departure[node], node.args[0]
                packed = add(graph.call_function(depart, (within(departure, source),)), departure)
                packed.meta |= {key: source.meta[key] for key in _OF_A_VALUE if key in source.meta}
                node.update_arg(0, packed)
            else:
                node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: within(piece, x))  # noqa: B023
            add(node, piece)
        output.args = fx.node.map_arg(output.args, as_result)
        for node in reversed(originals):
            graph.erase_node(node)
        for piece in sorted(members, key=lambda piece: (piece.stage == WRITING, piece)):
            for node in members[piece]:
                graph._root.prepend(node)
        graph._root.prepend(output)
