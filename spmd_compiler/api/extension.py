"""Teaches the compiler a custom op, and checks what it was taught."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from spmd_compiler.api.simulation import assemble, simulate
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import Options
from spmd_compiler.ir.nodes import results
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.rules.factoring import Factoring, LabelCut, Option, Strategy
from spmd_compiler.rules.notation import TAUGHT, Rule, RuleFunction, rule_for
from spmd_compiler.sharding.layout import describe
from spmd_compiler.sharding.mesh import SimulatedMesh
from spmd_compiler.sharding.sizes import Symbols, divides, quotient
from spmd_compiler.solver.vertices import build_vertices


def register_rule(op: Any, rule: str | Rule | RuleFunction, **traits: Any) -> None:
    """`rule` is a formula such as "m k, k n -> m n" with its `traits`, a Rule, or a function of the op's arguments."""
    parsed = Rule.parse(rule, **({"exact_strides": True} | traits)) if isinstance(rule, str) else rule
    rule_for(_operator(op))((lambda *args, **kwargs: parsed) if isinstance(parsed, Rule) else parsed)
    TAUGHT.add(op)


def check_rule(op: Any, *args: Any, meshes: Sequence[Sequence[int]] = ((2,), (3,), (2, 2)), **kwargs: Any) -> int:
    """Forces every way in which the rule lets `op(*args, **kwargs)` be cut, and compares it with the whole op.

    The ranks are simulated in this process. Returns how many ways there were; raises SpmdError for a wrong one.
    """
    op = _operator(op)
    op = op.default if isinstance(op, torch._ops.OpOverloadPacket) else op
    expected = op(*args, **kwargs)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    inputs = [x.detach() for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    module, node, fake_mode = _single_op_graph(op, args, kwargs)
    count = 0
    for ranks in meshes:
        mesh = SimulatedMesh(ranks)
        program = Program(module, (None,), mesh, Options.parse({}, "cpu"), Symbols(), fake_mode)
        factoring = next(vertex for vertex in build_vertices(program) if vertex.node is node).strategy.factoring
        for strategy in _all_strategies(factoring, mesh.ranks) if factoring else ():
            Notes(node).strategy = strategy
            for operand, layout in zip(module.graph.find_nodes(op="placeholder"), strategy.operands, strict=True):
                Notes(operand).layout = layout
            try:
                _compare(program, mesh, strategy, inputs, expected)
            except Exception as error:
                raise SpmdError(f"the rule of {op} is wrong for {_describe(strategy, mesh)}: {error}") from error
            count += 1
    return count


def _operator(op: Any) -> Any:
    op = getattr(op, "_opoverload", op)
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise SpmdError(f"a rule belongs to an operator from torch.ops or torch.library.custom_op, not to {op!r}")
    return op


def _single_op_graph(op: Any, args: tuple, kwargs: dict) -> tuple[fx.GraphModule, fx.Node, FakeTensorMode]:
    graph, fake_mode = fx.Graph(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)

    def placeholder(x: Tensor) -> fx.Node:
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = fake_mode.from_tensor(x.detach())
        return node

    node = graph.call_function(op, *pytree.tree_map_only(Tensor, placeholder, (args, kwargs)))
    fake_args, fake_kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    with fake_mode:
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    for each in graph.nodes:
        Notes(each).distributed = True
    graph.output((node,))
    return fx.GraphModule({}, graph), node, fake_mode


def _all_strategies(factoring: Factoring, ranks: Sequence[int]) -> Iterator[Strategy]:
    for options in itertools.product(*(_all_options(factoring, count) for count in ranks)):
        if (strategy := Strategy(factoring, options)).is_valid:
            yield strategy


def _all_options(factoring: Factoring, ranks: int) -> list[Option]:
    """Chunks, pending sums, and cuts of an inner factor as a reshape would leave them."""
    options = factoring.chunking_options(ranks) + factoring.linear_options
    for label in factoring.labels:
        size = next(spans[label].size for spans in factoring.spans if label in spans)
        if (inner := quotient(size, 2)) and inner > 1:
            strided = factoring.option(LabelCut(label, 2, ranks if divides(ranks, inner) else inner), ranks)
            options += [strided] if strided else []
    return options


def _compare(program: Program, mesh: SimulatedMesh, strategy: Strategy, inputs: list[Tensor], expected: list) -> None:
    by_rank = {c: list(x) if isinstance(x, tuple | list) else [x] for c, (x,) in simulate(program, inputs).items()}
    node = program.graph.output_node().args[0][0]
    for index, (layout, whole) in enumerate(zip(strategy.results, expected, strict=True)):
        if isinstance(whole, Tensor) and results(node)[index] is not None:
            for replica in assemble({c: each[index] for c, each in by_rank.items()}, layout, whole, mesh):
                tolerance = max(torch.finfo(whole.dtype).eps * 8, 1e-4) if whole.is_floating_point() else 1e-4
                scale = (
                    whole.nan_to_num(0, 0, 0).abs().max().item() if whole.is_floating_point() and whole.numel() else 1
                )
                atol = tolerance * max(scale, 1)
                torch.testing.assert_close(replica, whole.detach(), rtol=tolerance, atol=atol, equal_nan=True)


def _describe(strategy: Strategy, mesh: SimulatedMesh) -> str:
    assert strategy.factoring
    layouts, count = strategy.operands + strategy.results, len(strategy.operands)
    texts = [
        describe(x, layout, mesh.names, mesh.ranks) if x else "-"
        for x, layout in zip(strategy.factoring.tensors, layouts, strict=True)
    ]
    return f"{', '.join(texts[:count])} -> {', '.join(texts[count:])} on a mesh of {list(mesh.ranks)}"
