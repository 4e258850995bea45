"""Cuts the products around a large collective into chunks of rows, so that one is sent while the other is computed.

The chunks are a cut along one more axis, in time, so the rules say how far it reaches. In a transformer under tensor
parallelism that is from one attention to the next.
"""

import collections
import itertools
import math
from collections.abc import Iterator

import torch
from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.memory import bucketed_bytes
from spmd_compiler.ir.nodes import (
    changes_layout,
    chunk_of,
    communicates,
    is_backward,
    is_getitem,
    is_heavy,
    is_input_write,
    is_ordered,
    is_pointwise,
    is_tensor,
    is_view,
    join_chunks,
    operands,
    replace_operands,
)
from spmd_compiler.ir.notes import Notes, step_of, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import keep_layouts
from spmd_compiler.ir.roles import Roles
from spmd_compiler.rules.factoring import Option, Strategy
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Cut, Layout, State, cuts, factors, is_valid, local_size, precedes
from spmd_compiler.sharding.routes import Move
from spmd_compiler.sharding.sizes import is_static
from spmd_compiler.solver.vertices import Factorings

aten = torch.ops.aten

CHUNKS = 2  # enough to keep both lanes busy, and the products stay large

_TAKE_A_SHAPE = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.expand.default}
_OF_THE_SOURCE = ("distributed", "stack_trace", "autograd_backward", "partitioner_tag", "layer", "repeats")

type Chunked = dict[fx.Node, Option]  # how each node's operands and result are cut in time


def expand(program: Program) -> None:
    roles, cost = Roles(program.graph), cost_model(program)
    exposed = {
        node
        for node in roles.blocking
        if not Notes(node).is_covered and bucketed_bytes(program, node) >= cost.worth_a_latency(step_of(node).axis)
    }
    rewriter = _Rewriter(program)
    for stretch in list(_stretches(program.graph)) if exposed else ():
        chunked = _cut_in_time(program, stretch, exposed)
        while True:
            chunked = _between_anchors(stretch, chunked)
            segments = _ending_at(stretch, seeds := [node for node in chunked if node in exposed])
            if not (stuck := {node for each in segments for node in _waiting_for_all_chunks(each, chunked)}):
                break
            chunked = {node: option for node, option in chunked.items() if node not in stuck}
        work = sum(node_time(program, node) for node in chunked if is_heavy(node))
        if seeds and work > sum(cost.pace(step_of(node).axis) for node in chunked if communicates(node)):
            rewriter.rewrite(segments, chunked)


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Runs of nodes whose only heavy ops are matrix products, and which may be reordered."""

    def kind(node: fx.Node) -> bool | None:
        is_fixed = node.op != "call_function" or is_ordered(node) or is_input_write(node) or node.target is ops.seam
        return None if is_fixed or (is_heavy(node) and not is_tensor(node)) else is_backward(node)

    return (list(nodes) for each, nodes in itertools.groupby(graph.nodes, kind) if each is not None)


def _cut_in_time(program: Program, stretch: list[fx.Node], exposed: set[fx.Node]) -> Chunked:
    """Of the cuts of rows that the exposed collectives allow, the one that reaches most of them goes first."""
    chunked, seeds = dict[fx.Node, Option](), [node for node in stretch if node in exposed]
    while seeds:
        unlike = {(program.type_of(seed), step_of(seed)): seed for seed in reversed(seeds)}.values()
        free = set(stretch) - chunked.keys()
        tried = [_spread(program, free, seed, cut) for seed in unlike for cut in _row_cuts(program, seed)]
        if not (best := max(tried, key=lambda reached: len(exposed.intersection(reached)), default=None)):
            break
        chunked |= best
        seeds = [seed for seed in seeds if seed not in best]
    return chunked


def _spread(program: Program, free: set[fx.Node], seed: fx.Node, cut: Cut) -> Chunked:
    chunked, queue = dict[fx.Node, Option](), collections.deque([(seed, 0, cut)])
    while queue:
        node, slot, cut = queue.popleft()
        if node in free and node not in chunked and (option := _option(program, node, slot, cut)):
            chunked[node] = option
            pairs = zip(operands(node), option.operands, strict=True)
            queue += [(x, len(operands(x)), state) for x, state in pairs if isinstance(state, Cut)]
            queue += [(x, operands(x).index(node), _cut_of(option)) for x in node.users if node in operands(x)]
    return chunked


def _row_cuts(program: Program, collective: fx.Node) -> list[Cut]:
    step = step_of(collective)
    taken = [cut for layout in (step.source, step.target) for _, cut in cuts(layout)]
    if not is_static(*(shape := program.type_of(collective).shape)):
        return []
    outers = [sorted({1, *(cut.outer * cut.size for cut in taken if cut.dim == dim)}) for dim in range(len(shape) - 1)]
    return [Cut(dim, x, CHUNKS) for dim, each in enumerate(outers) for x in each if shape[dim] % (x * CHUNKS) == 0]


def _option(program: Program, node: fx.Node, slot: int, cut: Cut) -> Option | None:
    """How the node runs in chunks if its tensor in this slot has the cut. None if a chunk needs the others."""
    tensors = [*operands(node), node]
    if not is_tensor(node) or is_getitem(node) or not all(is_static(*program.type_of(x).shape) for x in tensors):
        return None
    if changes_layout(node):
        is_left = step_of(node).move is Move.RECUT or Notes(node).is_covered
        option = None if is_left else Option(None, (cut,), (cut,))
    elif (strategy := Notes(node).strategy) and (factoring := strategy.factoring):
        takes_shards = node.target in _TAKE_A_SHAPE or not (factoring.rule.local or factoring.rule.exact_strides)
        option = factoring.option_through(slot, cut, CHUNKS) if takes_shards else None
    else:
        return None
    if not option or not isinstance(option.results[0], Cut):
        return None
    for x, state in zip(tensors, option.operands + option.results, strict=True):
        if state and not (isinstance(state, Cut) and state.size == CHUNKS and is_valid((*program.layout_of(x), state))):
            return None
    return option


def _cut_of(option: Option) -> Cut:
    assert isinstance(option.results[0], Cut)
    return option.results[0]


def _between_anchors(stretch: list[fx.Node], chunked: Chunked) -> Chunked:
    """Only products and collectives gain from chunks, and what lies between them must follow."""
    after: set[fx.Node] = set()
    before: set[fx.Node] = set()
    for found, nodes, neighbours in [(after, stretch, "all_input_nodes"), (before, stretch[::-1], "users")]:
        for node in filter(chunked.__contains__, nodes):
            if is_heavy(node) or communicates(node) or not found.isdisjoint(getattr(node, neighbours)):
                found.add(node)
    return {node: chunked[node] for node in stretch if node in after and node in before}


def _ending_at(stretch: list[fx.Node], seeds: list[fx.Node]) -> list[list[fx.Node]]:
    ends = [0, *(stretch.index(seed) + 1 for seed in seeds), len(stretch)]
    return [stretch[start:stop] for start, stop in itertools.pairwise(ends) if stop > start]


def _after_all_chunks(segment: list[fx.Node], chunked: Chunked) -> set[fx.Node]:
    """The segment's chunked nodes, whose whole values come last, and the nodes that read those."""
    late: set[fx.Node] = set()
    for node in segment:
        if node in chunked or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    return late


def _waiting_for_all_chunks(segment: list[fx.Node], chunked: Chunked) -> Iterator[fx.Node]:
    late = _after_all_chunks(segment, chunked)
    for node in filter(chunked.__contains__, segment):
        for x, state in zip(operands(node), chunked[node].operands, strict=True):
            if x in late and not (x in chunked and _cut_of(chunked[x]) == state):
                yield node


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program, self.graph, self.factorings = program, program.graph, Factorings(program)
        self.chunks: dict[tuple[fx.Node, State, int], fx.Node] = {}

    def rewrite(self, segments: list[list[fx.Node]], chunked: Chunked) -> None:
        """A segment ends in a collective. All of its first chunk runs, and then all of the second."""
        self.chunks.clear()
        for segment in segments:
            end, late = segment[-1].next, _after_all_chunks(segment, chunked)
            with self.graph.inserting_before(end):
                for index, node in itertools.product(range(CHUNKS), filter(chunked.__contains__, segment)):
                    self.chunks[node, _cut_of(chunked[node]), index] = self._copy(node, chunked[node], index)
            for node in filter(late.__contains__, segment):
                end.prepend(node)
        self._join(chunked)

    def _copy(self, node: fx.Node, option: Option, index: int) -> fx.Node:
        pairs, cut = zip(operands(node), option.operands, strict=True), _cut_of(option)
        sources = [self._chunk(x, state, index) if isinstance(state, Cut) else x for x, state in pairs]
        copy = self.graph.node_copy(node)
        replace_operands(copy, sources)
        notes = self._shrink(copy, node, cut)
        if node.target in _TAKE_A_SHAPE:
            copy.update_arg(1, list(copy.meta["val"].shape))
        if step := notes.step:
            notes.step = step._replace(source=_shrunk(step.source, cut), target=_shrunk(step.target, cut))
            notes.is_covered = step.move.communicates
        else:
            tensors = list(map(self.program.type_of, sources))
            options = [
                Option(each.cut, _each_shrunk(each.operands, option.operands), _shrunk(each.results, cut))
                for each in strategy_of(node).options
            ]
            notes.strategy = Strategy(self.factorings.of(copy, tensors, [self.program.type_of(copy)]), tuple(options))
        return copy

    def _chunk(self, x: fx.Node, cut: Cut, index: int) -> fx.Node:
        if (x, cut, index) not in self.chunks:
            node = self.graph.call_function(chunk_of, (x, cut.dim, self._local_outer(x, cut), CHUNKS, index))
            node.meta |= {key: x.meta[key] for key in _OF_THE_SOURCE if key in x.meta}
            self._shrink(node, x, cut)
            keep_layouts(self.program, node)
            self.chunks[x, cut, index] = node
        return self.chunks[x, cut, index]

    def _join(self, chunked: Chunked) -> None:
        """A node whose whole value is read, as by backward, stays if it costs nothing, and else joins its chunks."""
        read = {node for node in chunked if any(user not in chunked for user in node.users)}
        free: set[fx.Node] = set()
        for node in chunked:
            fuses = is_pointwise(node) and not _feeds_a_product(node)
            has_operands = all(x not in chunked or x in read or x in free for x in node.all_input_nodes)
            if is_view(node) or (fuses and has_operands):
                free.add(node)
        for node, option in reversed(chunked.items()):
            if not node.users:
                self.graph.erase_node(node)
            elif node not in free:
                cut = _cut_of(option)
                chunks = [self.chunks[node, cut, index] for index in range(CHUNKS)]
                node.target, node.args, node.kwargs = join_chunks, (chunks, cut.dim, self._local_outer(node, cut)), {}
                node._rename("joined")
                Notes(node).step = None
                keep_layouts(self.program, node)

    def _shrink(self, node: fx.Node, whole: fx.Node, cut: Cut) -> Notes:
        with self.program.fake_mode, torch.no_grad():
            node.meta["val"] = whole.meta["val"].chunk(CHUNKS, cut.dim)[0]
        Notes(node).layout = _shrunk(self.program.layout_of(whole), cut)
        return Notes(node)

    def _local_outer(self, x: fx.Node, cut: Cut) -> int:
        """In a shard, how many runs of rows a chunk has."""
        ranks = self.program.mesh.ranks
        parts = factors(self.program.type_of(x).shape[cut.dim], cut.dim, (*self.program.layout_of(x), cut))
        return math.prod(local_size(part, ranks) for part in itertools.takewhile(lambda p: p.axis != len(ranks), parts))


def _feeds_a_product(node: fx.Node) -> bool:
    return any(is_heavy(user) or (is_view(user) and _feeds_a_product(user)) for user in node.users)


def _shrunk(layout: Layout, cut: State) -> Layout:
    """The states of one chunk."""

    def shrunk(state: State) -> State:
        if isinstance(state, Cut) and isinstance(cut, Cut) and state.dim == cut.dim and precedes(cut, state):
            return state._replace(outer=state.outer // CHUNKS)
        return state

    return tuple(map(shrunk, layout))


def _each_shrunk(states: Layout, time_cuts: Layout) -> Layout:
    return tuple(_shrunk((state,), cut)[0] for state, cut in zip(states, time_cuts, strict=True))
