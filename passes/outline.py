"""Cuts a graph that repeats itself into pieces, so that equal pieces can be compiled once.

Repeats are found in the sequence of the nodes, so layers, parameters and micro-batches need no marks. `emit` compares
the pieces exactly, so a poor cut costs time and never a value.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.memory import bucketed_bytes, local_bytes
from spmd_compiler.ir.likeness import Likeness, Run, best_run
from spmd_compiler.ir.nodes import (
    communicates,
    is_getitem,
    is_heavy,
    is_input_write,
    is_pointwise,
    is_tensor,
    operands,
    unknown_sizes,
)
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import Roles
from spmd_compiler.passes.pieces import can_be_cut, form_pieces, is_remade, readers_of
from spmd_compiler.passes.remake import remake_light_values
from spmd_compiler.sharding import ops

SHORTEST_PERIOD = 24  # nodes. Calling a shorter piece would cost too much beside its work.
SMALLEST_SAVING = 120  # nodes, for one run
SMALLEST_TOTAL_SAVING = 500  # below this a graph is compiled whole, with nothing lost at the seams
LONG_LAYER = 4  # times the compute that pays for a collective
UNCUTTABLE = 1 << 60  # bytes, for what is not a tensor


def outline(program: Program) -> None:
    seams = program.graph.find_nodes(op="call_function", target=ops.seam)  # where a planned layer stands for many
    if not (seams or len(program.graph.nodes) >= SMALLEST_TOTAL_SAVING) or not can_be_cut(program):
        return
    if not (program.is_section or any(Notes(node).is_incoming_gradient for node in program.inputs)):
        remake_light_values(program, only_fused=True)  # `divide` and the min-cut have done it for those
    roles = Roles(program.graph)
    nodes = _in_order(program.graph, roles.urgent)
    cutter = _Cutter(program, nodes)
    cuts = sorted({0, *(map(cutter.position.__getitem__, seams) if seams else cutter.cuts(0, len(nodes))), len(nodes)})
    if seams or cutter.saving >= SMALLEST_TOTAL_SAVING:
        blocks = [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]
        form_pieces(program, [part for block in blocks for part in _by_buckets(program, block, roles)], roles)


def _by_buckets(program: Program, block: list[fx.Node], roles: Roles) -> Iterator[list[fx.Node]]:
    """Divides a layer whose weights or gradients fill several buckets, so that it need not hold them all at once.

    A long one is halved anyway. The first layer's weights and gradients have no other layer to hide behind.
    """
    ahead, full = roles.prefetchable, program.options.profile.bucket_bytes
    sizes = {x: bucketed_bytes(program, x) for x in block if communicates(x) and x not in roles.blocking}
    enough = min(full, _about_half(program, block, {x: sizes[x] for x in sizes.keys() - ahead} or sizes))
    start, weights, gradients = 0, 0, 0
    for at, node in enumerate(block):
        if weights + gradients >= enough and (node in ahead or (gradients and is_heavy(node))):
            yield block[start:at]
            start, weights, gradients = at, 0, 0
        if node in ahead:
            weights += sizes[node]
        elif (gradients := gradients + sizes.get(node, 0)) and gradients >= full:
            yield block[start : at + 1]
            start, weights, gradients = at + 1, 0, 0
    yield block[start:]


def _about_half(program: Program, block: list[fx.Node], sizes: dict[fx.Node, int]) -> float:
    """Of the bytes that a long layer sends."""
    cost, axes = cost_model(program), {step_of(x).axis for x in sizes}
    if not axes or sum(node_time(program, x) for x in block if is_heavy(x)) < LONG_LAYER * max(map(cost.pace, axes)):
        return math.inf
    return max((sum(sizes.values()) - max(sizes.values())) / 2, *map(cost.worth_a_latency, axes))


def _in_order(graph: fx.Graph, urgent: set[fx.Node]) -> list[fx.Node]:
    """The nodes that belong to one piece. A gradient's cast or scaling moves to its reader, to fuse with it."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_remade(node)]
    place: dict[fx.Node, tuple[float, ...]] = {node: (index, math.inf) for index, node in enumerate(nodes)}
    for index, node in reversed(list(enumerate(nodes))):
        if node not in urgent and _is_cheap(node):
            readers = [place.get(reader) for reader in readers_of(node) if not is_input_write(reader)]
            if readers and all(readers):
                *first, _ = min(filter(None, readers))
                place[node] = (*first, index, math.inf)
    for node in filter(is_getitem, nodes):
        if node.args[0] in place:
            place[node] = place[node.args[0]]
    return sorted((node for node in nodes if not is_input_write(node)), key=place.__getitem__)


def _is_cheap(node: fx.Node) -> bool:
    """It is no dearer to keep its operands than its result."""
    large = [x for x in operands(node) if x.meta["val"].ndim]
    return is_pointwise(node) and len(large) == 1 and not unknown_sizes(node)


class _Cutter:
    def __init__(self, program: Program, nodes: list[fx.Node]) -> None:
        self.program, self.nodes, self.saving = program, nodes, 0
        self.position = {node: index for index, node in enumerate(nodes)}

    @functools.cached_property
    def items(self) -> list[int]:
        return list(map(Likeness(self.program).of, self.nodes))

    def cuts(self, start: int, stop: int) -> Iterator[int]:
        run = best_run(self.items[start:stop], SHORTEST_PERIOD)
        if not run or run.saving < SMALLEST_SAVING:
            return
        run = self._turned(Run(start + run.start, start + run.stop, run.period))
        self.saving += run.saving
        seams = range(run.start, run.stop + 1, run.period)
        inner = [cut - run.start for cut in self.cuts(run.start, run.start + run.period)]
        yield from (seam + cut for seam in seams[:-1] for cut in inner)
        yield from seams
        yield from self.cuts(start, run.start)
        yield from self.cuts(seams[-1], stop)

    def _turned(self, run: Run) -> Run:
        """Starts the periods where the fewest bytes are handed on, as between two layers, unless that loses one."""
        changes = [0] * (3 * run.period + 1)
        for at, node in enumerate(self.nodes[run.start : run.start + 2 * run.period]):
            distances = [self.position.get(reader, 0) - self.position[node] for reader in readers_of(node)]
            size = local_bytes(self.program, node) if is_tensor(node) else UNCUTTABLE
            changes[at + 1] += size
            changes[at + 1 + max((each for each in distances if 0 < each <= run.period), default=0)] -= size
        handed_on, spare = list(itertools.accumulate(changes))[run.period :], (run.stop - run.start) % run.period
        turn = min(range(run.period), key=lambda turn: (handed_on[turn] + 1) * (1 if turn <= spare else 4))
        return run._replace(start=run.start + turn)
