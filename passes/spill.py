"""Gives every value that forward saves for backward a layout that a stock DTensor can hold.

Saved values are DTensors so that compiled autograd can partition the backward graph anew. One that is cut along an
inner factor of a dim is saved with that dim unflattened.
"""

from torch import Tensor, fx

from spmd_compiler.ir.nodes import is_tensor, regroup
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding.layout import Cut, Factor, Layout, factors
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
        if not Notes(node).distributed:
            continue
        if forward.placed_as_laid_out(node) is None:
            value, layout, groups = _unflattened(forward, node)
            with forward.graph.inserting_before(output):
                results[index] = forward.graph.call_function(regroup, (node, groups))
            with backward.graph.inserting_before(next(n for n in backward.graph.nodes if n.op != "placeholder")):
                flat = backward.graph.call_function(regroup, (arrival, groups))
            arrival.replace_all_uses_with(flat, lambda user: user is not flat)  # noqa: B023
            _describe(flat, node.meta["val"], forward.layout_of(node))
            _describe(results[index], value, layout)
            _describe(arrival, value, layout)
            for each in (flat, results[index], arrival):
                Notes(each).stage = Notes(node).stage
        Notes(arrival).placed = forward.placed_as_laid_out(arrival)
    output.args = (tuple(results),)


def _describe(node: fx.Node, value: Tensor, layout: Layout) -> None:
    node.meta = {"val": value}
    Notes(node).layout, Notes(node).distributed = layout, True


def _unflattened(program: Program, node: fx.Node) -> tuple[Tensor, Layout, list[int]]:
    """The value and layout of `node` with a dim for each factor, and how many of those dims each of its own became."""
    layout, groups = list(program.layout_of(node)), []
    shape: list[Size] = []
    for dim, extent in enumerate(program.type_of(node).shape):
        parts = factors(extent, dim, program.layout_of(node))
        groups.append(max(len(parts), 1))
        for size, axis in parts or [Factor(1, None)]:
            if axis is not None:
                layout[axis] = Cut(len(shape), 1, size)
            shape.append(size)
    with program.fake_mode:
        value = node.meta["val"].reshape([program.symint(size) for size in shape])
    return value, tuple(layout), groups
