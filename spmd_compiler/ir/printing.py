"""The one printed form of a graph, for people, logs and golden files."""

from typing import Any

import torch
from torch import fx

from spmd_compiler.ir.nodes import changes_layout, is_tensor, results, start_bucket, wait_for
from spmd_compiler.ir.notes import Notes, bucket_of, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import Layout, describe, whole
from spmd_compiler.sharding.mesh import Mesh, axis_name
from spmd_compiler.sharding.sizes import Symbols

_NOISE = ("device", "layout", "pin_memory", "requires_grad", "memory_format")


def format_program(program: Program) -> str:
    """A line per node, such as `%h: f32[s0/dp, 4096/tp] +tp = mm(%x, %w)`."""
    if program.course:
        return "\n".join(f"# {each.title}\n{format_program(each.program)}" for each in program.course.sections)
    return _format(program.graph, program.mesh, program.symbols)


def describe_node(program: Program, node: fx.Node) -> str:
    if not is_tensor(node):
        return "a number"
    return describe(program.type_of(node), program.layout_of(node), program.mesh.names, program.mesh.ranks)


def format_local(graph: fx.Graph, mesh: Mesh) -> str:
    return _format(graph, mesh, Symbols())


def _format(graph: fx.Graph, mesh: Mesh, symbols: Symbols) -> str:
    lines = []
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"return {', '.join(map(_argument, node.args[0]))}")
        elif node.op != "call_function":
            lines.append(f"%{node.name}: {_type(node, mesh, symbols)}")
        elif node.target is start_bucket:
            channel = bucket_of(node).channel
            kind = channel.native.value if channel.native else "exchange"
            lines.append(f"%{node.name} = start {kind} over {mesh.names[channel.axis]} {_argument(node.args[0])}")
        else:
            lines.append(f"%{node.name}: {_type(node, mesh, symbols)} = {_call(node, mesh)}")
    return "\n".join(lines) + "\n"


def _type(node: fx.Node, mesh: Mesh, symbols: Symbols) -> str:
    layouts: Any = [Notes(node).layout] if is_tensor(node) else None
    if layouts is None:
        layouts = strategy_of(node).results if Notes(node).strategy else [None] * len(results(node))

    def one(value: Any, layout: Layout | None) -> str:
        if isinstance(value, torch.Tensor):
            return describe(symbols.type_of(value), layout or whole(mesh.ranks), mesh.names, mesh.ranks)
        return str(symbols.size(value))

    return ", ".join(one(value, layout) for value, layout in zip(results(node), layouts, strict=True))


def _call(node: fx.Node, mesh: Mesh) -> str:
    if changes_layout(node) and (step := Notes(node).step):
        source = _argument(node.args[0]) + (f"[{node.args[1]}]" if node.target is wait_for else "")
        return f"{step.move.value}({source}, {mesh.names[step.axis]})"
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))
    args = node.args[:1] if node.target in (ops.constrain, ops.to_local, ops.from_local) else node.args
    names = {axis_name(axis): name for axis, name in enumerate(mesh.names)}
    args = [names.get(argument, argument) if isinstance(argument, str) else argument for argument in args]
    keywords = [f"{key}={_argument(value)}" for key, value in node.kwargs.items() if key not in _NOISE]
    return f"{name}({', '.join([*map(_argument, args), *keywords])})"


def _argument(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_argument, argument))}]"
    return f"%{argument.name}" if isinstance(argument, fx.Node) else str(argument).removeprefix("torch.")
