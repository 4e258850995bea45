"""Cuts the head and the loss in time, with their backward, so that large logits are never whole."""

import math

import torch
from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import is_backward
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors, descendants
from spmd_compiler.passes.micro_batch import Options, count_passes, keep_sums_pending, spread, take_turns
from spmd_compiler.sharding.layout import Cut
from spmd_compiler.sharding.sizes import is_static
from spmd_compiler.solver.vertices import Value, Vertex, build_vertices

LARGEST_WHOLE = 8  # buckets of logits on a rank. Each part then takes a quarter of that, if it can.
NARROWEST = 4  # times the head's input. Other activations are as large as narrower logits.
MOST_PARTS = 16
LARGEST_LOSS = 0.25  # of the head's time, for summing its weights' gradient over the parts


def cut_logits(program: Program) -> None:
    graph = program.graph
    is_joint = any(Notes(node).is_incoming_gradient for node in program.inputs)
    if program.options.micro_batches > 1 or program.mesh.pipeline or is_joint or not any(map(is_backward, graph.nodes)):
        return
    products = [x for x in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default) if not is_backward(x)]
    head = max(products, default=None)
    if not head or not is_static(*(shape := program.type_of(head).shape)) or (turns := _parts(program, head)) == 1:
        return
    vertices = [vertex for vertex in build_vertices(program) if vertex.node.op != "output"]
    (logits,) = next(vertex for vertex in vertices if vertex.node is head).outputs
    assert logits
    # Every `turns`th row, which goes with any cut that the ranks may make.
    options = _around(logits, spread({logits: Cut(0, shape[0] // turns, turns)}, turns))
    keep_sums_pending(vertices, options)
    if options and count_passes(vertices, options) == 1:
        take_turns(program, options, turns)


def _parts(program: Program, head: fx.Node) -> int:
    (rows, words), cost, ranks = program.type_of(head).shape, cost_model(program), math.prod(program.mesh.ranks)
    if words < NARROWEST * program.symbols.estimate(program.type_of(head.args[0]).shape[1]):
        return 1
    buckets = 4 * rows * words / ranks / max(program.options.profile.bucket_bytes, 1)
    # For each weight of the head: a multiplication by each row three times, and a term added in each part.
    affordable = LARGEST_LOSS * cost.arithmetic_time(6 * rows / ranks, head.meta["val"].itemsize) / cost.memory_time(12)
    most = min(4 * buckets / LARGEST_WHOLE, affordable, MOST_PARTS) if buckets > LARGEST_WHOLE else 1
    return max((count for count in range(2, int(most) + 1) if rows % (count * ranks) == 0), default=1)


def _around(logits: Value, options: Options) -> Options:
    """The ops on values as large as the logits, and those between them. None, if such a value is needed whole."""
    size, wide, stack = math.prod(logits.tensor.shape), set[Vertex](), [logits]
    while stack:
        value = stack.pop()
        for vertex in {value.producer, *(reader for reader, _ in value.readers)} - wide:
            if vertex not in options:
                return {}
            wide.add(vertex)
            pairs = zip(
                [*vertex.inputs, *vertex.outputs], options[vertex].operands + options[vertex].results, strict=True
            )
            stack += [x for x, state in pairs if x and isinstance(state, Cut) and math.prod(x.tensor.shape) == size]
    nodes = {vertex.node for vertex in wide}
    between = ancestors(nodes, descendants(nodes).__contains__)
    chosen = {vertex: option for vertex, option in options.items() if vertex.node in between}
    return {} if any(vertex.strategy.is_heavy for vertex in chosen.keys() - wide) else chosen
