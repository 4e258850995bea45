"""Gives every value that forward saves for backward a layout that a stock DTensor can hold.

Saved values are DTensors so that compiled autograd can partition the backward graph anew. One that is cut along an
inner factor of a dim is saved with that dim unflattened.
"""

from torch import fx

from spmd_compiler.ir.program import DISTRIBUTED, LAYOUT, PLACED, Program, is_tensor, regroup
from spmd_compiler.sharding.layout import Cut, Factor, factors
from spmd_compiler.sharding.sizes import Size


def spill(forward: Program, backward: Program, result_count: int) -> None:
    output = forward.graph.output_node()
    arrivals = filter(is_tensor, backward.graph.find_nodes(op="placeholder"))  # the saved tensors come first
    results = list(output.args[0])
    saved = [(index, node) for index, node in enumerate(results) if index >= result_count and is_tensor(node)]
    for (index, node), arrival in zip(saved, list(arrivals), strict=False):
        if node.op == "placeholder":
            continue
        arrival.meta = dict(arrival.meta)
        if not node.meta[DISTRIBUTED]:
            continue
        if forward.mesh.placed_as(node.meta[LAYOUT], forward.type_of(node).shape) is None:
            meta, groups = _unflattened(forward, node)
            with forward.graph.inserting_before(output):
                results[index] = forward.graph.call_function(regroup, (node, groups))
            with backward.graph.inserting_before(next(n for n in backward.graph.nodes if n.op != "placeholder")):
                flat = backward.graph.call_function(regroup, (arrival, groups))
            arrival.replace_all_uses_with(flat, lambda user: user is not flat)  # noqa: B023
            flat.meta = {key: node.meta[key] for key in meta}
            results[index].meta, arrival.meta = meta, dict(meta)
        arrival.meta[PLACED] = forward.mesh.placed_as(arrival.meta[LAYOUT], forward.type_of(arrival).shape)
    output.args = (tuple(results),)


def _unflattened(program: Program, node: fx.Node) -> tuple[dict, list[int]]:
    """The metadata of `node` with a dim for each factor, and how many of those dims each of its own became."""
    layout, groups = list(node.meta[LAYOUT]), []
    shape: list[Size] = []
    for dim, extent in enumerate(program.type_of(node).shape):
        parts = factors(extent, dim, node.meta[LAYOUT])
        groups.append(max(len(parts), 1))
        for size, axis in parts or [Factor(1, None)]:
            if axis is not None:
                layout[axis] = Cut(len(shape), 1, size)
            shape.append(size)
    with program.fake_mode:
        value = node.meta["val"].reshape([program.symint(size) for size in shape])
    return {"val": value, LAYOUT: tuple(layout), DISTRIBUTED: True}, groups
