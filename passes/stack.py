"""Stacks alike, independent work on whole matrices, as in Muon or Shampoo.

The solver can then cut the stack. Each matrix goes to one owner, where each rank would gather it and repeat the work.
"""

import collections
import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd_compiler.ir.likeness import Likeness
from spmd_compiler.ir.nodes import (
    is_backward,
    is_getitem,
    is_input_write,
    is_ordered,
    is_pointwise,
    is_tensor,
    is_view,
    results,
)
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors, descendants, insert, insert_traced, restore_order
from spmd_compiler.ir.roles import awaited_by
from spmd_compiler.rules.batched import FACTORIZATIONS
from spmd_compiler.sharding import ops

aten, prims = torch.ops.aten, torch.ops.prims

MOST_STACKED_BYTES = 4  # full buckets for each rank. The stacks of a large model then take turns in memory.

_PRODUCTS = (aten.mm.default, aten.addmm.default)


class _Work(NamedTuple):
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]


def stack(program: Program) -> None:
    graph, ranks = program.graph, program.mesh.device_mesh.size()
    found = [node for op in (*_PRODUCTS, *FACTORIZATIONS) for node in graph.find_nodes(op="call_function", target=op)]
    if not (anchors := [node for node in found if Notes(node).distributed and not is_backward(node)]):
        return
    model = awaited_by(graph, is_backward)
    alike: dict[Hashable, list[_Work]] = collections.defaultdict(list)
    likeness = Likeness(program)
    for work in _independent_work(graph, {node for node in anchors if node not in model}):
        alike[_key(likeness, work)].append(work)
    for works in (each for each in alike.values() if len(each) > 1):
        size = sum(node.meta["val"].nbytes for node in works[0].inputs)
        count = ranks * max(MOST_STACKED_BYTES * program.options.profile.bucket_bytes // max(size, 1), 1)
        for start in range(0, len(works) - 1, count):
            _rewrite(program, works[start : start + count])
    if alike:
        restore_order(graph, is_input_write)
        graph.eliminate_dead_code()


def _independent_work(graph: fx.Graph, anchors: set[fx.Node]) -> list[_Work]:
    """The connected sets of anchors, with all that lies between them."""
    after = descendants(anchors)
    between = ancestors(anchors, after.__contains__)
    position, found = {node: index for index, node in enumerate(graph.nodes)}, []
    while between:
        own, stack = set[fx.Node](), [min(between, key=position.__getitem__)]
        while stack:
            own.add(node := stack.pop())
            between.discard(node)
            stack += between.intersection([*node.all_input_nodes, *node.users])
        if len(own & anchors) > 1 or any(node.target in FACTORIZATIONS for node in own):
            own.update(user for node in list(own) for user in node.users if is_getitem(user))
            nodes = sorted(_with_cheap_readers(_with_cheap_sources(own)), key=position.__getitem__)
            inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))
            found.append(_Work(inputs, nodes, [x for x in nodes if x in after and not own.issuperset(x.users)]))
    return list(filter(_can_be_stacked, found))


def _with_cheap_sources(own: set[fx.Node]) -> set[fx.Node]:
    """A matrix should travel once, and not also transposed and scaled."""
    while True:
        inputs = {x for node in own for x in node.all_input_nodes} - own
        cheap = {
            x
            for x in inputs
            if is_tensor(x) and x.op == "call_function" and x.meta["val"].ndim and not is_ordered(x)
            if (is_view(x) and not is_getitem(x)) or inputs.issuperset(x.all_input_nodes)
        }
        if not cheap:
            return own
        own |= cheap


def _with_cheap_readers(own: set[fx.Node]) -> set[fx.Node]:
    """Likewise the terms of a result are added up before it travels."""
    while cheap := {
        x
        for x in {user for node in own for user in node.users} - own
        if (is_pointwise(x) or is_view(x)) and not is_ordered(x) and own.issuperset(x.all_input_nodes)
    }:
        own |= cheap
    return own


def _is_weight(node: fx.Node) -> bool:
    """Or a view or a cast of one."""
    sources = node.all_input_nodes
    return _is_weight(sources[0]) if len(sources) == 1 else Notes(node).is_weight and node.meta["val"].ndim > 1


def _can_be_stacked(work: _Work) -> bool:
    """A model's layers read weights, and are better cut by their rows."""
    values = [x for node in (*work.inputs, *work.nodes) for x in results(node)]
    is_static = all(isinstance(x, Tensor) and all(type(size) is int for size in x.shape) for x in values)
    is_plain = all(is_getitem(x) or getattr(x.target, "namespace", "") in ("aten", "prims") for x in work.nodes)
    reads_weights = any(map(_is_weight, work.inputs))
    return is_static and is_plain and not reads_weights and not any(map(is_ordered, descendants(work.nodes)))


def _key(likeness: Likeness, work: _Work) -> Hashable:
    number = {node: index for index, node in enumerate([*work.inputs, *work.nodes])}
    lines = [(likeness.of(x), repr(fx.node.map_arg((x.args, x.kwargs), number.__getitem__))) for x in work.nodes]
    kinds = [(x.meta["val"].shape, x.meta["val"].dtype, x.meta["val"].device) for x in work.inputs]
    return *kinds, *lines, *map(number.__getitem__, work.outputs), Notes(work.nodes[0]).layer


def _rewrite(program: Program, works: list[_Work]) -> None:
    first, place = works[0], works[-1].nodes[-1]
    columns = list(zip(*(work.inputs for work in works), strict=True))
    is_stacked = [len(set(column)) > 1 for column in columns]
    if not any(is_stacked):
        return
    pairs = zip(columns, is_stacked, strict=True)
    arguments = [insert(program, place, ops.stack, list(each)) if stacked else each[0] for each, stacked in pairs]
    made = insert_traced(program, place, functools.partial(_run_stacked, first, is_stacked, len(works)), *arguments)
    for index, result in enumerate(made):
        parts = insert(program, place, ops.unstack, result)
        for number, work in enumerate(works):
            part, own = insert(program, place, operator.getitem, parts, number), set(work.nodes)
            work.outputs[index].replace_all_uses_with(part, lambda user: user not in own)  # noqa: B023


def _run_stacked(work: _Work, is_stacked: list[bool], count: int, *arguments: Tensor) -> list[Tensor]:
    values: dict[fx.Node, Any] = dict(zip(work.inputs, arguments, strict=True))
    stacked = {node for node, each in zip(work.inputs, is_stacked, strict=True) if each}

    def as_stack(node: fx.Node) -> Tensor:
        return values[node] if node in stacked else values[node].expand(count, *values[node].shape)

    def call(node: fx.Node, *operands: Any) -> Any:
        given = dict(zip(node.all_input_nodes, operands, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.get)
        return (Tensor.to if node.target is prims.convert_element_type.default else node.target)(*args, **kwargs)

    for node in work.nodes:
        sources = node.all_input_nodes
        if is_getitem(node) or stacked.isdisjoint(sources):
            values[node] = call(node, *map(values.get, sources))
        elif node.target is aten.addmm.default:  # under vmap, its product would be rounded before the sum
            values[node] = torch.baddbmm(*map(as_stack, node.args), **node.kwargs)
        else:
            dims = tuple(0 if x in stacked else None for x in sources)
            values[node] = torch.vmap(functools.partial(call, node), dims)(*map(values.get, sources))
        if not stacked.isdisjoint(sources):
            stacked.add(node)
    return list(map(as_stack, work.outputs))
