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

from spmd_compiler import compiler
from spmd_compiler.ir.nodes import is_backward, is_input_write, is_tensor, is_view, operands
from spmd_compiler.ir.notes import Follows, Notes, Unpinned
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import write_to
from spmd_compiler.passes.propagate import record, solve
from spmd_compiler.passes.simplify import simplify
from spmd_compiler.planning.plans import Placements
from spmd_compiler.planning.steps import TracedStep
from spmd_compiler.sharding.layout import Cut
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.solver.pricing import Pricing
from spmd_compiler.solver.vertices import Value, Vertex, build_vertices


class Division(NamedTuple):
    parameters: dict[str, Placements]
    inputs: dict[str, Placements]
    seconds: float = 0.0


def divide(step: TracedStep, pins: Division, order: list[int]) -> Division:
    """Solves the step without its update. The mesh axes are taken in this `order`."""
    program, _, weights, inputs, _ = step.copy()
    mesh = program.mesh.device_mesh
    for node in program.inputs:
        Notes(node).placed = Notes(node).placed and Placed.replicated(mesh)
    free = [(node, pins.parameters.get(name)) for name, node in weights.items()]
    free += [(node, pins.inputs.get(name)) for name, node in inputs.items()]
    for index, (node, pin) in enumerate(free):
        Notes(node).placed = Placed(mesh, pin) if pin else Follows(index)
    results = [_gradient_of(node) or node for node, _ in free]
    demands = [Placed(mesh, pin) if pin else Unpinned(mesh) for _, pin in free]
    program.graph.output_node().args = ((*results, *program.outputs),)
    program.demands = (*demands, *program.demands)
    for write in [node for node in program.graph.nodes if is_input_write(node)]:
        write.replace_all_uses_with(write.args[1])
        program.graph.erase_node(write)
    vertices = build_vertices(compiler.advance(program, through=simplify))
    pricing = Pricing(program, vertices)
    pricing.immovable |= _free_matrices(vertices)
    seconds = solve(program, pricing, order)
    record(program, vertices)

    parameters = {
        name: placed.placements for name, x in weights.items() if isinstance(placed := Notes(x).placed, Placed)
    }
    return Division(parameters, {name: _input_layout(program, x) for name, x in inputs.items()} | pins.inputs, seconds)


def _gradient_of(weight: fx.Node) -> fx.Node | None:
    """The value of the backward pass that its update starts from. Norms, which mix all gradients, are smaller."""
    write, size = write_to(weight), weight.meta["val"].numel()
    stack, seen = [write.args[1]] if write else [], set()
    while stack:
        if is_backward(node := stack.pop()) and node.meta["val"].shape == weight.meta["val"].shape:
            return node
        fresh = [x for x in operands(node) if x not in seen and x.meta["val"].numel() == size]
        seen.update(fresh)
        stack += fresh
    return None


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
            size = math.prod(map(program.symbols.estimate, program.type_of(each).shape)) * Notes(each).repeats
            for tally, state in zip(votes, program.layout_of(each), strict=True):
                tally[Shard(state.dim) if isinstance(state, Cut) and state.dim < ndim else Replicate()] += size
        if alike:
            break
    return mesh.regular(
        Placed(mesh.device_mesh, tuple(tally.most_common(1)[0][0] for tally in votes)), shape
    ).placements


def _free_matrices(vertices: list[Vertex]) -> set[Value]:
    """The weights that are to be placed, with their views and casts, unless they are vectors."""
    weights: set[Vertex] = set()
    for vertex in vertices:
        is_free = vertex.follows and Notes(vertex.node).is_weight
        if is_free or (vertex.inputs and weights.issuperset(value.producer for value in vertex.inputs)):
            weights.add(vertex)
    return {x for vertex in weights for x in vertex.outputs if x and sum(size != 1 for size in x.tensor.shape) > 1}
