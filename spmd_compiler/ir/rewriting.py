"""Adds nodes to a graph at global shapes, and restores its order."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from spmd_compiler.ir.nodes import operands
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.rules.factoring import Strategy

# What a new node takes from the one that it is made for.
_CONTEXT = (
    *("stack_trace", "nn_module_stack", "recompute", "ac_graph_id", "partitioner_tag", "autograd_backward"),
    *("distributed", "layer", "repeats"),
)


def context_of(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _CONTEXT if key in node.meta}


def insert(program: Program, before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    args, kwargs = fx.node.map_arg((args, kwargs), lambda argument: argument.meta["val"])
    with program.fake_mode, torch.no_grad(), enable_python_dispatcher():
        node.meta = context_of(before) | {"val": op(*args, **kwargs)}
    return node


def insert_alike(program: Program, before: fx.Node, op: Any, x: fx.Node, *args: Any) -> fx.Node:
    """Into a planned graph: a node with the layout, the stage and the context of its operand."""
    node = insert(program, before, op, x, *args)
    node.meta = context_of(x) | {"val": node.meta["val"], "layout": Notes(x).layout, "stage": Notes(x).stage}
    keep_layouts(program, node)
    return node


def keep_layouts(program: Program, node: fx.Node) -> None:
    """Gives the node the strategy that takes its operands as they are."""
    made = [program.layout_of(node)] * (node.op != "output")
    Notes(node).strategy = Strategy.fixed(list(map(program.layout_of, operands(node))), made, len(program.mesh.ranks))


def insert_traced(
    program: Program, before: fx.Node, function: Callable[..., Sequence[Tensor]], *arguments: fx.Node
) -> list[fx.Node]:
    examples = [argument.meta["val"].detach() for argument in arguments]
    with program.fake_mode, torch.no_grad(), enable_python_dispatcher():
        traced = make_fx(lambda *xs: list(function(*xs)), program.decompositions)(*examples).graph
    traced.eliminate_dead_code()
    copies: dict[fx.Node, Any] = dict(zip(traced.find_nodes(op="placeholder"), arguments, strict=True))
    with before.graph.inserting_before(before):
        results = before.graph.graph_copy(traced, copies)
    for node in (copy for original, copy in copies.items() if original.op != "placeholder"):
        node.meta = context_of(before) | {
            key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta
        }
    return list(results)  # type: ignore[arg-type]


def descendants(roots: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    return _reached(roots, lambda node: filter(through, node.users))


def ancestors(roots: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    return _reached(roots, lambda node: filter(through, node.all_input_nodes))


def _reached(roots: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """With the roots."""
    stack = list(roots)
    found = set(stack)
    while stack:
        fresh = [node for node in neighbours(stack.pop()) if node not in found]
        found.update(fresh)
        stack += fresh
    return found


def restore_order(graph: fx.Graph, stays_last: Callable[[fx.Node], bool]) -> None:
    """Delays each node until what it reads is made."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    place = {node: (stays_last(node), index) for index, node in enumerate(nodes)}
    missing = {node: len(node.all_input_nodes) for node in nodes}
    ready, output = sorted(place[node] for node in nodes if not missing[node]), graph.output_node()
    while ready:
        output.prepend(node := nodes[heapq.heappop(ready)[1]])
        for user in node.users.keys() & missing.keys():
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, place[user])
