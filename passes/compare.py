"""Finds what the ranks must agree on for a planned graph to mean one single-device program."""

import itertools
import operator
import re
from typing import Any

import torch
from torch import fx
from torch.types import py_sym_types
from torch.utils._python_dispatch import _disable_current_modes

from spmd_compiler.ir.nodes import SIZE_QUERIES, communicates, exchanges, is_input_write, is_tensor, is_user_collective
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Agreement, Program
from spmd_compiler.runtime.checksums import digest, host_checksum
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed


def compare(program: Program) -> None:
    if not (program.options.check_ranks and program.mesh.has_this_rank):
        return
    shared, arguments = _shared_nodes(program), [node for node in program.inputs if Notes(node).name is not None]
    plain = {at: node for at, node in enumerate(arguments) if node in shared and is_tensor(node)}
    dtensors = {at: plain.pop(at) for at, node in list(plain.items()) if Notes(node).placed}
    if not (plain or _concerns_others(program)):
        return
    values = [node.meta.get("val") for node in shared]
    sizes = [size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    symbols = {symbol for size in sizes if isinstance(size, py_sym_types) for symbol in size.node.expr.free_symbols}
    numbers = {
        at: node
        for at, node in enumerate(arguments)
        if isinstance(value := node.meta.get("val"), py_sym_types) and value.node.expr.free_symbols & symbols
    }
    options = program.options
    facts = {
        "the options": str((options.profile, options.memory_price, options.recompute, options.unreduced_bytes)),
        "the micro-batches": str(options.micro_batches),
        "the option recompute_except": str(options.recompute_except),
        "the program": f"{len(shared)} ops with checksum {digest(_lines(program.module, shared)):x}",
    }
    names = [{at: str(Notes(node).name) for at, node in each.items()} for each in (dtensors, plain, numbers)]
    program.agreement = Agreement(facts, *names)


def _concerns_others(program: Program) -> bool:
    """Not if it only reads its own shards, or does sums on a loss in order to log it. One rank may do that alone."""
    nodes = program.graph.nodes
    if any(communicates(n) or exchanges(n) or (is_input_write(n) and Notes(n.args[0]).placed) for n in nodes):
        return True
    made = [x for x in itertools.compress(program.outputs, program.demands) if is_tensor(x) and x.op != "placeholder"]
    return any(node.meta["val"].ndim or Notes(node).partitioner_tag == "is_backward" for node in made)


def _shared_nodes(program: Program) -> dict[fx.Node, None]:
    """In order, the distributed nodes and all that reaches them, other than by ways that are meant for local values."""
    found = set(itertools.compress(program.outputs, program.demands))
    for node in reversed(program.graph.nodes):
        if Notes(node).distributed or node in found:
            found.add(node)
            if node.target is ops.from_local:
                found.update(size for size in node.args[1] if isinstance(size, fx.Node))
            elif node.target not in SIZE_QUERIES and not is_user_collective(node):
                found.update(node.all_input_nodes)
    return dict.fromkeys(node for node in program.graph.nodes if node in found)


def _lines(module: fx.GraphModule, nodes: dict[fx.Node, None]) -> list[Any]:
    """The nodes, with nothing that depends on the rank or on the process's history."""
    number = {node: index for index, node in enumerate(nodes)}

    def line(node: fx.Node) -> Any:
        value = node.meta.get("val")
        kind = (value.dtype, value.shape, Notes(node).layout) if is_tensor(node) else None
        if node.op == "placeholder":
            return kind, re.sub(r"\d{9,}", "", Notes(node).name or "") if Notes(node).placed else None
        if node.op == "get_attr":
            return _constant(operator.attrgetter(node.target)(module))
        if is_user_collective(node) or node.target in SIZE_QUERIES:
            return kind or value
        args = fx.node.map_arg((node.args, node.kwargs), lambda argument: f"%{number.get(argument)}")
        if node.target in (ops.constrain, ops.to_local, ops.from_local):
            placed: Placed = ops.placed_at(node.args[-2])
            args, kind = (args[0][:-2], placed.placements), None
        return getattr(node.target, "__name__", ""), _without_devices(args), kind

    return [line(node) for node in nodes]


def _without_devices(arguments: Any) -> str:
    """Each rank has a device of its own, and objects print their addresses."""
    return re.sub(r", index=\d+|0x[0-9a-f]+", "", repr(arguments))


def _constant(value: Any) -> Any:
    if isinstance(value, fx.GraphModule):
        return _lines(value, dict.fromkeys(value.graph.nodes))
    with _disable_current_modes():
        return host_checksum(value.cpu()) if type(value) is torch.Tensor else type(value).__name__
