"""One rank's memory over a scheduled graph. It follows Inductor in what is stored and what is fused away."""

import collections
import itertools
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import (
    absent,
    communicates,
    has_no_rule,
    is_backward,
    is_getitem,
    is_heavy,
    is_input_write,
    is_tensor,
    is_view,
    sent_value,
    start_bucket,
)
from spmd_compiler.ir.notes import Notes, bucket_of, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import write_to
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.routes import Move

aten = torch.ops.aten

WEIGHTS, STATE, ACTIVATIONS = "weights", "optimizer state and inputs", "activations"
TEMPORARIES, IN_FLIGHT = "gradients and temporaries", "buffers in flight"
KINDS = (WEIGHTS, STATE, ACTIVATIONS, TEMPORARIES, IN_FLIGHT)

MOST_FUSED_READS = 4  # Inductor stores a value with several readers once it reads more buffers than this
_STORED_ON_CPU = {aten.exp.default, aten.sigmoid.default}  # there it also stores what is dear to compute again
_KERNELS = {aten.index_put, aten.scatter, aten.scatter_add, aten.sort, aten.topk, aten.cumsum, aten.cat}

Usage = dict[str, int]  # bytes by kind


class _Buffer(NamedTuple):
    size: int
    kind: str
    first: int  # positions in the graph
    last: int
    node: fx.Node


def usage_by_node(program: Program) -> list[Usage]:
    nodes = list(program.graph.nodes)
    changes = {kind: [0] * (len(nodes) + 1) for kind in KINDS}
    buffers = _buffers(program, nodes)
    for size, kind, first, last, _ in buffers + _other_layers(program, nodes, buffers):
        changes[kind][first] += size
        changes[kind][last + 1] -= size
    columns = [list(itertools.accumulate(changes[kind]))[:-1] for kind in KINDS]
    return [dict(zip(KINDS, row, strict=True)) for row in zip(*columns, strict=True)]


def local_bytes(program: Program, node: fx.Node) -> int:
    return cost_model(program).local_bytes(program.type_of(node), program.layout_of(node)) if is_tensor(node) else 0


def copies_kept(node: fx.Node) -> int:
    """For how many layers a value is held between sections. Of a layer's result that is only the last one's."""
    return min(Notes(node).repeats, max((Notes(reader).repeats for reader in _readers(node)), default=1))


def bucketed_bytes(program: Program, node: fx.Node) -> int:
    """What a collective counts for in a bucket."""
    tensor, step = program.type_of(node), step_of(node)
    return max(cost_model(program).local_bytes(tensor, layout) for layout in (step.source, step.target))


def _buffers(program: Program, nodes: list[fx.Node]) -> list[_Buffer]:
    reads: dict[fx.Node, frozenset[fx.Node]] = {}  # the stored values that reading a node touches
    dear: set[fx.Node] = set()
    last_use: dict[fx.Node, int] = {}
    stored: dict[fx.Node, tuple[int, int]] = {}  # the size of each, and the position from which it counts
    on_cpu = program.options.profile.device_type == "cpu"
    for position, node in enumerate(nodes):
        touched = frozenset().union(*(reads[x] for x in node.all_input_nodes))
        if communicates(node) and bucket_of(node.args[0]).channel.native is None:
            touched |= reads[sent_value(node)]  # a rank's own part is not sent
        if (on_cpu and node.target in _STORED_ON_CPU) or dear.intersection(node.all_input_nodes):
            dear.add(node)
        if _is_stored(program, node, len(touched) > MOST_FUSED_READS or node in dear):
            in_place = _is_elementwise(node) and any(
                stored[x][0] == local_bytes(program, node) and x.op != "placeholder" for x in touched
            )
            stored[node] = (_size(program, node), position + in_place)
            last_use |= dict.fromkeys([*touched, node], position)
            reads[node] = frozenset([node])
            dear.discard(node)
        else:
            reads[node] = touched
    return [
        _Buffer(size * Notes(node).repeats, WEIGHTS if Notes(node).is_weight else STATE, 0, len(nodes) - 1, node)
        if node.op == "placeholder"
        else _Buffer(size, _kind(node), min(first, last_use[node] + 1), last_use[node], node)
        for node, (size, first) in stored.items()
        if not (program.is_section and node.op == "placeholder")  # the course counts those
    ]


def _is_stored(program: Program, node: fx.Node, costly: bool) -> bool:
    if _is_alias(node) and node.target is not ops.seam:
        return False
    if communicates(node):  # a sum is fused into its readers
        return not _goes_into_an_input(program, node) and (
            Notes(node).stored
            or step_of(node).move not in (Move.REDUCE_SCATTER, Move.ALL_REDUCE)
            or _is_needed(node, costly)
        )
    return not _is_elementwise(node) or _is_needed(node, costly)


def _goes_into_an_input(program: Program, node: fx.Node) -> bool:
    """Straight from its bucket, as an updated weight does."""
    channel = bucket_of(node.args[0]).channel
    return all(map(is_input_write, node.users)) and (bool(channel.native) or program.mesh.ranks[channel.axis] == 2)


def _is_needed(node: fx.Node, costly: bool) -> bool:
    readers = _readers(node)
    if any(map(is_input_write, readers)):
        return False
    needs_buffer = any(reader.op == "output" or reader.target is ops.seam or _is_kernel(reader) for reader in readers)
    return needs_buffer or (costly and len(readers) > 1)


def _is_alias(node: fx.Node) -> bool:
    return node.target is ops.reshard or (is_view(node) and not is_getitem(node))


def _is_kernel(node: fx.Node) -> bool:
    """It reads its operands from memory."""
    unfused = has_no_rule(node)
    return is_heavy(node) or (unfused and not is_input_write(node) and node.target is not ops.constrain)


def _is_elementwise(node: fx.Node) -> bool:
    if node.op != "call_function" or not is_tensor(node) or not Notes(node).strategy or is_input_write(node):
        return False
    reduces = getattr(node.target, "overloadpacket", None) in (aten.sum, aten.amax, aten.amin, aten.any, aten.argmax)
    own_kernel = getattr(node.target, "overloadpacket", None) in _KERNELS
    return not (reduces or own_kernel or _is_kernel(node) or is_getitem(node) or node.target is ops.seam)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [
        reader
        for user in node.users
        for reader in (_readers(user) if _is_alias(user) and user.target is not ops.seam else [user])
    ]


def _size(program: Program, node: fx.Node) -> int:
    if node.target is not start_bucket:
        if program.is_section and Notes(node).is_carried:
            return 0 if Notes(node).replaces_its_operand else local_bytes(program, node) * Notes(node).copies
        return 0 if is_input_write(node) or node.target is absent else local_bytes(program, node)
    channel, steps = bucket_of(node)
    tensors = [program.type_of(source) for source in node.args[0]]
    if channel.native is None:
        return 2 * sum(map(cost_model(program).sent_bytes, tensors, steps, strict=True))
    sizes = [
        cost_model(program).local_bytes(x, layout)
        for x, step in zip(tensors, steps, strict=True)
        for layout in step[2:]
    ]
    return sum(sizes) // (2 if channel.native is Move.ALL_REDUCE else 1)  # which works in place


def _kind(node: fx.Node) -> str:
    if node.target is start_bucket:
        return IN_FLIGHT
    return TEMPORARIES if is_backward(node) else ACTIVATIONS


def _other_layers(program: Program, nodes: list[fx.Node], buffers: list[_Buffer]) -> list[_Buffer]:
    """Where one layer stands for many: what the others have saved, or else the gradients that they have left."""
    seams: dict[Any, list[int]] = collections.defaultdict(list)
    turns: dict[Any, list[int]] = collections.defaultdict(list)
    for position, node in enumerate(nodes):
        if node.target is ops.seam:
            (turns if is_backward(node) else seams)[Notes(node).layer].append(position)
    # A gradient is cut like its weight's optimizer state, if there is any.
    trained = {Notes(node).name: node for node in program.inputs if Notes(node).is_weight and write_to(node)}
    trained |= {Notes(node).owner: node for node in program.inputs if Notes(node).owner}
    extra = []
    for layer, turn in turns.items():
        own = [
            b for b in buffers if Notes(b.node).layer == layer and b.kind != IN_FLIGHT and b.node.op != "placeholder"
        ]
        others = Notes(nodes[turn[0]]).repeats - 1
        gradients = others * sum(local_bytes(program, x) for x in trained.values() if Notes(x).layer == layer)
        switches, previous = [], -1
        for start, end in itertools.batched(seams[layer], 2, strict=True):  # a step may call the layer several times
            kept = [b for b in own if previous < b.first <= end and any(end < p <= b.last for p in turn)]
            saved, last = others * sum(b.size for b in kept), max((b.last for b in kept), default=end)
            is_first_turn = last <= (turn[1] if len(turn) > 1 else len(nodes))
            switches.append(turn[0] if is_first_turn and saved <= gradients else last)
            extra.append(_Buffer(saved, ACTIVATIONS, start, switches[-1], nodes[end]))
            previous = end
        extra.append(
            _Buffer(gradients, TEMPORARIES, max(min(switches, default=0), turn[0]) + 1, len(nodes) - 1, nodes[turn[0]])
        )
    return extra
