"""The part that a value plays in a training step, as far as it changes what the value costs."""

import torch

from spmd_compiler.ir.program import PARAMETER, PLACED, Program, is_backward, is_input_write, is_view
from spmd_compiler.sharding.layout import cuts
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import product
from spmd_compiler.solver.vertices import Value, Vertex


def batch_axes(program: Program) -> frozenset[int]:
    return frozenset(
        axis
        for node in program.graph.find_nodes(op="placeholder")
        if isinstance(placed := node.meta.get(PLACED), Placed) and not node.meta.get(PARAMETER)
        if not any(is_input_write(user) and user.args[0] is node for user in node.users)
        for axis, cut in cuts(program.mesh.layout_of(placed, program.type_of(node).shape))
        if cut.dim == 0
    )


def before_heavy(vertices: list[Vertex]) -> set[Value]:
    """The values that a heavy op waits for."""
    found: set[Value] = set()
    for vertex in reversed(vertices):
        if vertex.strategy.is_heavy or any(value in found for value in vertex.outputs):
            found.update(vertex.inputs)
    return found


def bucketed_axes(vertices: list[Vertex], urgent: set[Value], batch: frozenset[int]) -> dict[Value, frozenset[int]]:
    """The axes along which a value's collectives can wait for a bucket, and so pay little latency.

    That holds after the last heavy op, for gradients, and before the first, for weights. Weights get it only along axes
    that cut the batch. Along the others the user split the model, and does not want it gathered to save latency.
    """
    after_heavy: set[Vertex] = set()
    for vertex in vertices:
        if vertex.strategy.is_heavy or any(value.producer in after_heavy for value in vertex.inputs):
            after_heavy.add(vertex)
    all_axes = frozenset(range(len(vertices[0].strategy.options)))
    return {
        value: all_axes if value not in urgent else frozenset() if vertex in after_heavy else batch
        for vertex in vertices
        for value in vertex.outputs
        if value
    }


def widened_gradients(vertices: list[Vertex], urgent: set[Value]) -> set[Value]:
    """The 16-bit values on their way to becoming the gradient of a float32 weight."""
    found: set[Value] = set()
    weights = [vertex.outputs[0] for vertex in vertices if vertex.node.meta.get(PARAMETER)]
    sizes = {product(x.tensor.shape) for x in weights if x and x.tensor.dtype is torch.float32}
    for vertex in reversed(vertices):
        factoring, result = vertex.strategy.factoring, vertex.outputs[0] if vertex.outputs else None
        if result and factoring and factoring.linear_options and not vertex.strategy.is_heavy:
            widens = result.tensor.dtype is torch.float32 and result not in urgent and is_backward(vertex.node)
            if (widens and product(result.tensor.shape) in sizes) or result in found:
                found.update(
                    x for x in vertex.inputs if x.tensor.dtype in (torch.bfloat16, torch.float16) and x not in urgent
                )
    return found


def saved_values(vertices: list[Vertex]) -> set[Value]:
    """What forward makes and backward reads, itself or through a view."""
    found: set[Value] = set()
    for vertex in reversed(vertices):
        if is_backward(vertex.node) or (is_view(vertex.node) and vertex.outputs[0] in found):
            found.update(value for value in vertex.inputs if not is_backward(value.producer.node))
    return found
