"""Cuts the batch along one more mesh axis, in time. The rules say how far the cut reaches.

Where an op needs all rows, as a count of labels or a batch norm does, the parts are summed or collected, and what
follows takes another pass over the micro-batches. So the answer is the whole batch's.
"""

import collections
import math
import warnings
from collections.abc import Iterator

import torch
from torch import fx

from spmd_compiler.ir.nodes import is_backward, is_getitem, is_view, operands, results
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import descendants
from spmd_compiler.ir.roles import batch_axes_of, free_of, write_to
from spmd_compiler.rules.factoring import LabelCut, Option
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import SUM, Cut, State, is_valid, make_cut
from spmd_compiler.sharding.sizes import chunk, is_static
from spmd_compiler.solver.vertices import Factorings, Value, Vertex, build_vertices

MOST_PASSES = 16  # each repeats the work before it, and is compiled by itself

type Options = dict[Vertex, Option]


def micro_batch(program: Program) -> None:
    if program.options.micro_batches == 1:
        return
    vertices = [vertex for vertex in build_vertices(program) if vertex.node.op != "output"]
    light = free_of(program.graph, {vertex.node for vertex in vertices if vertex.strategy.is_heavy}.__contains__)
    entries, found = list(_entries(program, vertices, light)), []
    for dim in (0, 1):  # the second is for models that have the sequence first
        seeds, turns = _seeds(program, entries, dim)
        if seeds and (options := _without_light_passes(spread(seeds, turns), light)):
            keep_sums_pending(vertices, options)
            found.append((count_passes(vertices, options), turns, options))
        if not found or found[0][0] == 1:
            break
    passes, turns, options = min(found, key=lambda each: each[0], default=(0, 1, {}))
    if passes > MOST_PASSES:
        warnings.warn(
            f"{program.where} needs all rows of the batch at {passes} points, one after the other, so it runs "
            "the batch whole and not in micro-batches. Batch norm in each layer does that.",
            stacklevel=1,
        )
    elif options:
        take_turns(program, options, turns)


def take_turns(program: Program, options: Options, turns: int) -> None:
    program.mesh = program.memo(type(program.mesh).in_turns, program.mesh, turns)
    for vertex, option in options.items():
        Notes(vertex.node).in_time = option


def follow_in_time(program: Program, nodes: list[fx.Node]) -> None:
    """For nodes that a later pass has put in the place of others: they are cut as their operands are."""
    if program.mesh.time is None:
        return
    turns, factorings = program.mesh.ranks[-1], Factorings(program)

    def state(node: fx.Node, index: int = 0) -> State:
        return option.results[index] if (option := Notes(node).in_time) else None

    for node in nodes:
        held = (state(*node.args),) if is_getitem(node) else tuple(map(state, operands(node)))
        slot, cut = next(((slot, x) for slot, x in enumerate(held) if isinstance(x, Cut)), (0, None))
        made = [program.symbols.type_of(x) if isinstance(x, torch.Tensor) else None for x in results(node)]
        if is_getitem(node) and any(held):
            Notes(node).in_time = Option(None, held, held)
        elif cut and node.target in (ops.routes, ops.send_rows):
            by_block = Cut(0, math.prod(program.mesh.ranks[axis] for axis in node.args[-2]), turns)
            wanted = (Cut(3, 1, turns),) if node.target is ops.routes else (by_block,) * len(held)
            Notes(node).in_time = Option(LabelCut("turn"), wanted, (by_block,) * len(made))
        elif cut and (factoring := factorings.of(node, list(map(program.type_of, operands(node))), made)):
            Notes(node).in_time = factoring.option_through(slot, cut, turns)


def _entries(program: Program, vertices: list[Vertex], light: set[fx.Node]) -> Iterator[Value]:
    """The data where they meet their first heavy op, before the views that flatten their rows."""
    data = descendants(x for x in program.inputs if not Notes(x).is_weight and not write_to(x))
    for vertex in vertices:
        if vertex.strategy.is_heavy and not is_backward(vertex.node):
            value = next((x for x in vertex.inputs if x.producer.node in data), None)
            while value and is_view(value.producer.node) and not is_getitem(value.producer.node):
                value = value.producer.inputs[0]
            if value and value.producer.node in light:
                yield value


def _seeds(program: Program, entries: list[Value], dim: int) -> tuple[dict[Value, Cut], int]:
    """Each rank's rows are cut. Also gives the number of micro-batches that are not empty."""
    ranks = math.prod(program.mesh.ranks[axis] for axis in batch_axes_of(program))
    rows = {
        x: x.tensor.shape[dim] for x in entries if x.tensor.ndim > dim + (dim > 0) and is_static(x.tensor.shape[dim])
    }
    outers = {x: ranks if count % ranks == 0 and not dim else 1 for x, count in rows.items()}
    most = max((count // outers[x] for x, count in rows.items()), default=1)
    turns = chunk(most, chunk(most, program.options.micro_batches)) if most else 1
    return {x: make_cut(dim, outers[x], n // outers[x], turns) for x, n in rows.items() if n > outers[x]}, turns


def spread(seeds: dict[Value, Cut], turns: int) -> Options:
    options: Options = {}
    queue = collections.deque(seeds.items())
    while queue:
        value, cut = queue.popleft()
        for vertex, slot in [(value.producer, len(value.producer.inputs) + value.index), *value.readers]:
            if vertex not in options and (option := _option(vertex, slot, cut, turns)):
                options[vertex] = option
                pairs = zip([*vertex.inputs, *vertex.outputs], option.operands + option.results, strict=True)
                queue += [(x, state) for x, state in pairs if x and isinstance(state, Cut)]
    return options


def _option(vertex: Vertex, slot: int, cut: Cut, turns: int) -> Option | None:
    if vertex.node.target is ops.constrain:
        return Option(None, (cut,), (cut,)) if is_valid((*vertex.strategy.results[0], cut)) else None
    factoring = vertex.strategy.factoring
    if not factoring or isinstance(vertex.node.target, torch._ops.HigherOrderOperator):
        return None
    rule, option = factoring.rule, factoring.option_through(slot, cut, turns)
    needs_its_place = (*rule.exchanged, *rule.chunked, *rule.causal)  # as a number, which a turn is not
    return option if option and option.cut and option.cut.label not in needs_its_place else None


def _state(options: Options, value: Value) -> State:
    return options[value.producer].results[value.index] if value.producer in options else None


def _wanted(options: Options, vertex: Vertex, slot: int) -> State:
    return options[vertex].operands[slot] if vertex in options else None


def _waits(options: Options, vertex: Vertex, slot: int) -> bool:
    """Whether the operand is there only after the last micro-batch."""
    is_named = is_getitem(vertex.node)
    return not is_named and _state(options, vertex.inputs[slot]) not in (None, _wanted(options, vertex, slot))


def _without_light_passes(options: Options, light: set[fx.Node]) -> Options:
    """What leads to a count of labels, say, is not worth a pass, and runs whole."""
    stack = [
        vertex
        for vertex in options
        if vertex.node in light
        for value in filter(None, vertex.outputs)
        if any(reader.node in light and _waits(options, reader, slot) for reader, slot in value.readers)
    ]
    while stack:
        if options.pop(vertex := stack.pop(), None):
            stack += [value.producer for value in vertex.inputs]
            stack += [x for value in filter(None, vertex.outputs) for x, _ in value.readers if is_getitem(x.node)]
    return options


def keep_sums_pending(vertices: list[Vertex], options: Options) -> None:
    """Along with the sums over the ranks, so that a gradient can be reduced before it is accumulated, or after."""
    for vertex in vertices:
        if vertex in options or not (factoring := vertex.strategy.factoring) or vertex.strategy.is_heavy:
            continue
        held = tuple(_state(options, value) for value in vertex.inputs)
        if is_getitem(vertex.node) and any(held):
            options[vertex] = Option(None, held, held)
        elif SUM in held and is_backward(vertex.node) and all(len(value.readers) == 1 for value in vertex.inputs):
            options.update((vertex, each) for each in factoring.linear_options if each.operands == held)


def count_passes(vertices: list[Vertex], options: Options) -> int:
    waits: dict[Vertex, int] = {}
    for vertex in vertices:
        before = (waits[x.producer] + _waits(options, vertex, slot) for slot, x in enumerate(vertex.inputs))
        waits[vertex] = max(before, default=0)
    return 1 + max(waits[vertex] for vertex, option in options.items() if option.cut)
