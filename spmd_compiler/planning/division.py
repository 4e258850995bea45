"""Divides the work: the solver lays out parameters and inputs as the computation wants them.

How a weight is stored between its uses is decided later, so here none may be gathered, and one that is replicated
simply has its gradient reduced. Left free to gather, the solver would cut weights along arbitrary dims for the first
mesh axis, and so block the dims that the next one needs.
"""

import collections
import math
from typing import NamedTuple

from torch import fx
from torch.distributed.tensor import Placement, Replicate, Shard

from spmd_compiler.ir.program import (
    DEMANDS,
    NAME,
    PARAMETER,
    PLACED,
    Follows,
    Program,
    Unpinned,
    is_tensor,
    is_view,
    repeats,
)
from spmd_compiler.passes.propagate import record, solve
from spmd_compiler.passes.regions import find_regions
from spmd_compiler.passes.simplify import simplify
from spmd_compiler.planning.plans import Placements
from spmd_compiler.sharding.layout import Cut
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.solver.pricing import Pricing
from spmd_compiler.solver.vertices import Value, Vertex, build_vertices

GATHERED_WEIGHT = 1e3  # times its true cost


class Division(NamedTuple):
    parameters: dict[str, Placements]
    inputs: dict[str, Placements]
    seconds: float = 0.0


def divide(program: Program, trained: list[str], pins: Division, order: list[int]) -> Division:
    """`program` is a copy of a TrainingStep's graph. The mesh axes are solved in this `order`."""
    mesh, output = program.mesh.device_mesh, program.graph.output_node()
    loss, *gradients = output.args[0][: 1 + len(trained)]
    gradient_of = dict(zip(trained, gradients, strict=True))
    named = [node for node in program.graph.find_nodes(op="placeholder") if NAME in node.meta]
    output.args = ((*(gradient_of.get(n.meta[NAME], n) if n.meta.get(PARAMETER) else n for n in named), loss),)
    demands = output.meta[DEMANDS] = []
    for index, node in enumerate(named):
        pin = (pins.parameters if node.meta.get(PARAMETER) else pins.inputs).get(node.meta[NAME])
        node.meta[PLACED] = Placed(mesh, pin) if pin else Follows(index)
        demands.append(Placed(mesh, pin) if pin else Unpinned(mesh))
    demands.append(Placed.replicated(mesh))
    program.graph.eliminate_dead_code()
    find_regions(program)
    simplify(program)
    vertices = build_vertices(program)
    seconds = solve(program, _Pricing(program, vertices), order)
    record(program, vertices)

    parameters = {node.meta[NAME]: node.meta[PLACED].placements for node in named if node.meta.get(PARAMETER)}
    inputs = {node.meta[NAME]: _input_layout(program, node) for node in named if not node.meta.get(PARAMETER)}
    return Division(parameters, inputs | pins.inputs, seconds)


def _input_layout(program: Program, node: fx.Node) -> Placements:
    """Token ids are so small that the solver does not care. They are cut as most of the activations' bytes are."""
    shape, mesh = program.type_of(node).shape, program.mesh
    votes = [collections.Counter[Placement]({Replicate(): 0}) for _ in mesh.ranks]
    made = [
        each for each in program.graph.nodes if each.op == "call_function" and is_tensor(each) and not is_view(each)
    ]
    for ndim in range(len(shape), 0, -1):  # how many leading dims the activations have in common with it
        alike = [each for each in made if program.type_of(each).shape[:ndim] == shape[:ndim]]
        for each in alike:
            size = math.prod(map(program.cost.estimate, program.type_of(each).shape)) * repeats(each)
            for tally, state in zip(votes, program.layout_of(each), strict=True):
                tally[Shard(state.dim) if isinstance(state, Cut) and state.dim < ndim else Replicate()] += size
        if alike:
            break
    return mesh.regular(
        Placed(mesh.device_mesh, tuple(tally.most_common(1)[0][0] for tally in votes)), shape
    ).placements


class _Pricing(Pricing):
    def __init__(self, program: Program, vertices: list[Vertex]) -> None:
        super().__init__(program, vertices)
        self.weights: set[Vertex] = set()
        for vertex in vertices:
            is_free = vertex.follows and vertex.node.meta.get(PARAMETER)
            if is_free or (vertex.inputs and self.weights.issuperset(value.producer for value in vertex.inputs)):
                self.weights.add(vertex)

    def weight(self, value: Value, reader: Vertex) -> float:
        is_large = value.producer in self.weights and sum(size != 1 for size in value.tensor.shape) > 1
        return super().weight(value, reader) * (GATHERED_WEIGHT if is_large else 1)
