"""Makes a program of its own from some nodes of a graph."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from spmd_compiler.cost.memory import copies_kept
from spmd_compiler.ir.course import Section
from spmd_compiler.ir.nodes import absent, accumulate, is_tensor, symbolic_size
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import keep_layouts
from spmd_compiler.passes.pieces import is_remade
from spmd_compiler.passes.regather import regather
from spmd_compiler.passes.signature import sizes_of
from spmd_compiler.rules.factoring import Strategy
from spmd_compiler.sharding.layout import Pending
from spmd_compiler.solver.vertices import Factorings

aten = torch.ops.aten

_COMBINE = {
    "sum": aten.add.Tensor,
    "product": aten.mul.Tensor,
    "max": aten.maximum.default,
    "min": aten.minimum.default,
}
_OF_A_VALUE = ("val", "layout", "distributed", "layer", "repeats", "stage", "stack_trace")


def extract(
    program: Program,
    kind: str,
    nodes: Sequence[fx.Node],
    makes: Sequence[fx.Node] = (),
    free: Collection[fx.Node] | None = None,
    present: Collection[fx.Node] | None = None,
) -> Section:
    """A section that runs for each turn has `free` nodes, which it copies where it needs them, as it does views.

    The last section gives the graph's results, of which it has those that are `present`.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    reads: dict[fx.Node, fx.Node] = {}
    totals: dict[fx.Node, fx.Node] = {}

    def argument(like: fx.Node) -> fx.Node:
        node = graph.placeholder(like.name)
        is_input = like.op == "placeholder"
        node.meta = dict(like.meta) if is_input else {key: like.meta[key] for key in _OF_A_VALUE if key in like.meta}
        Notes(node).is_carried = not is_input
        return node

    def of(node: fx.Node) -> fx.Node:
        if node not in copies:
            if _is_known_size(node):
                copies[node] = graph.call_function(symbolic_size)
                copies[node].meta["val"] = node.meta["val"]
            elif is_remade(node) or node in (free or ()):
                copies[node] = graph.node_copy(node, of)
            else:
                copies[node] = reads[node] = argument(node)
        return copies[node]

    def result(node: Any) -> Any:
        if not isinstance(node, fx.Node) or node in (present or ()) or node.op == "placeholder":
            return of(node) if isinstance(node, fx.Node) else node
        missing = graph.call_function(absent)
        missing.meta = {key: node.meta[key] for key in _OF_A_VALUE if key in node.meta}
        keep_layouts(program, missing)
        return missing

    leading = [graph.placeholder(f"size_{index}") for index, _ in enumerate(sizes_of(program))]
    for node, (_, _, size) in zip(leading, sizes_of(program), strict=True):
        node.meta["val"] = size
    if free is not None:
        leading.append(graph.placeholder("turn"))
        with program.fake_mode:
            device = next(x.meta["val"].device for x in (*nodes, *makes) if is_tensor(x))
            leading[-1].meta = {"val": torch.empty((), dtype=torch.int64, device=device), "is_turn": True}
    for node in program.inputs if present is not None else ():
        if Notes(node).is_incoming_gradient:  # so that no gradient that leaves is one of them
            of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, of)
        if node.target is accumulate:
            totals[node] = argument(node)
            _add_to(program, copies[node], totals[node])
    if present is None:
        results = [*map(of, makes), *map(copies.__getitem__, totals)]
        for node, original in zip(results, [*makes, *totals], strict=True):
            Notes(node).copies = copies_kept(original)
            Notes(node).is_carried = Notes(node).is_carried or node.op != "placeholder"
    else:
        results = list(map(result, program.outputs))
    output = graph.output(tuple(results))
    for node in [
        *leading,
        *reads.values(),
        *totals.values(),
        *(x for x in graph.nodes if x.op not in ("placeholder", "output")),
    ]:
        output.prepend(node)
    module = fx._lazy_graph_module._LazyGraphModule(program.module, graph)
    demands = (None,) * len(results) if present is None else program.demands
    section = dataclasses.replace(program, module=module, demands=demands, agreement=None, is_section=True)
    keep_layouts(section, output)
    if free is not None:  # what was worth keeping has been gathered before the first turn
        regather(section, budget=0)
    stage = next((Notes(node).stage for node in nodes if free is not None), None)
    return Section(kind, stage, section, list(reads), list(makes), list(totals))


def _is_known_size(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_input = (
        node.op == "placeholder" and isinstance(value, torch.SymInt) and isinstance(value.node.expr, sympy.Integer)
    )
    return isinstance(value, torch.SymInt) and (is_remade(node) or is_input)


def _add_to(program: Program, node: fx.Node, total: fx.Node) -> None:
    state = program.layout_of(node)[-1]
    assert isinstance(state, Pending)
    node.target, node.args = _COMBINE[state.op], (total, *node.args)
    keep_layouts(program, node)
    types, notes = [program.type_of(x) for x in node.args], Notes(node)
    assert notes.strategy
    notes.strategy = Strategy(Factorings(program).of(node, types, [types[0]]), notes.strategy.options)
    notes.replaces_its_operand = True
