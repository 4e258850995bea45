"""Replaces random draws by a counter-based generator, so that each rank can draw just its shard."""

import functools

import torch
from torch import fx

from spmd_compiler.base.errors import SpmdError, source_line
from spmd_compiler.ir import rewriting
from spmd_compiler.ir.nodes import bodies, is_backward, is_random
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops

aten, prims = torch.ops.aten, torch.ops.prims

_KINDS = {
    aten.rand.default: "uniform",
    aten.randn.default: "normal",
    aten.randint.default: "integer",
    aten.randint.low: "integer",
    prims.normal.default: "normal",
}


def randomize(program: Program) -> None:
    """Other random ops run whole, and the first rank's result counts. So does the one draw of a seed made here."""
    for node in program.graph.nodes:
        if is_backward(node) and bodies(node) and is_random(node):
            raise SpmdError(
                f"At {source_line(node)}, the gradient of a branch or loop would draw its random values anew. "
                "Draw them outside, and pass them in."
            )
    draws = [node for node in program.graph.nodes if _is_replaceable(node)]
    if not draws or program.options.draws_as_eager:
        return
    graph, example = program.graph, draws[0].meta["val"]

    insert = functools.partial(rewriting.insert, program)
    seed = insert(draws[0], aten.randint.low, 0, 1 << 62, [], dtype=torch.int64, device=example.device)
    for stream, node in enumerate(draws):
        if stream:  # as a constant, the stream's number would make each layer's kernels differ
            seed = insert(node, aten.add.Tensor, seed, 1)
            seed.meta.pop("recompute", None)
        kind, dtype = _KINDS[node.target], node.meta["val"].dtype
        if kind == "integer":
            *bounds, shape = node.args
            low, high = [0, *bounds][-2:]
            drawn = insert(node, ops.random, seed, shape, kind, torch.int64)
            drawn = insert(node, aten.add.Tensor, insert(node, aten.remainder.Scalar, drawn, high - low), low)
            drawn = insert(node, prims.convert_element_type.default, drawn, dtype)
        else:
            drawn = insert(node, ops.random, seed, node.args[0], kind, dtype)
        if node.target is prims.normal.default:
            drawn = insert(node, aten.mul.Tensor, drawn, node.kwargs["std"])
            drawn = insert(node, aten.add.Tensor, drawn, node.kwargs["mean"])
        node.replace_all_uses_with(drawn)
        graph.erase_node(node)


def _is_replaceable(node: fx.Node) -> bool:
    if node.target not in _KINDS or not Notes(node).distributed or node.kwargs.get("generator"):
        return False
    fixed_bounds = not any(isinstance(bound, fx.Node) for bound in node.args[:-1])
    return fixed_bounds and not node.meta["val"].is_complex()
