"""The course of a scheduled graph in time. The planner and the report both read it."""

from collections.abc import Iterator

from torch import fx

from spmd_compiler.base.errors import source_line
from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import compute_time, exchanged_bytes
from spmd_compiler.cost.memory import usage_by_node
from spmd_compiler.cost.records import Collective, Event, GraphReport, Transfer
from spmd_compiler.ir.nodes import (
    communicates,
    exchanges,
    has_no_rule,
    is_input_write,
    is_tensor,
    is_view,
    operands,
    sent_value,
    start_bucket,
    wait_for,
    waits_of,
)
from spmd_compiler.ir.notes import Notes, bucket_of, step_of, strategy_of
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import cuts, describe
from spmd_compiler.sharding.routes import Move


def report_on(program: Program, title: str) -> GraphReport:
    collectives, events = [], []
    for node, usage in zip(program.graph.nodes, usage_by_node(program), strict=True):
        for collective in _collectives(program, node):
            first = collective.transfers[0]
            name = " + ".join(dict.fromkeys(transfer.kind for transfer in collective.transfers))
            collectives.append(collective)
            events.append(Event(name, first.axis, first.line, collective.seconds, usage))
        if node.op == "call_function" and Notes(node).strategy:
            seconds = compute_time(cost_model(program), strategy_of(node), is_view(node)) * Notes(node).repeats
            events.append(Event(_op_name(node), None, source_line(node), seconds, usage))
        elif node.op == "output" or communicates(node):
            events.append(Event("wait", None, "", 0.0, usage))
    return GraphReport(
        f"{title} on {program.mesh}",
        {key: _describe(program, x) for x in program.inputs if Notes(x).placed and (key := Notes(x).name)},
        collectives,
        list(dict.fromkeys((_op_name(node), source_line(node)) for node in program.graph.nodes if _falls_back(node))),
        events,
    )


def _falls_back(node: fx.Node) -> bool:
    return (
        has_no_rule(node)
        and getattr(node.target, "namespace", "") != "spmd"
        and not is_input_write(node)
        and any(communicates(operand) and step_of(operand).move is Move.ALL_GATHER for operand in operands(node))
    )


def _collectives(program: Program, node: fx.Node) -> Iterator[Collective]:
    cost, names = cost_model(program), program.mesh.names
    if node.target is start_bucket:
        axis, members = bucket_of(node).channel.axis, waits_of(node)
        latency, transfers = (
            cost.links[axis].latency * max(Notes(member).repeats for member in members) / len(members),
            [],
        )
        for member in members:
            step, source, tensor = step_of(member), sent_value(member), program.type_of(member)
            what = step.move.value, names[axis], _describe(program, source), _cause(member)
            line, count = source_line(member) or source_line(source), Notes(member).repeats
            sent, seconds = cost.sent_bytes(tensor, step) * count, cost.transfer_time(tensor, step) * count + latency
            transfers.append(Transfer(*what, line, sent, seconds, count))
        yield Collective(transfers)
    elif exchanges(node):
        for axis, sent in exchanged_bytes(cost, strategy_of(node)).items():
            source = next(
                x for x in (*operands(node), *node.users, node) if is_tensor(x) and cuts(program.layout_of(x))
            )
            what, count = ("exchange", names[axis], _describe(program, source), _op_name(node)), Notes(node).repeats
            yield Collective(
                [Transfer(*what, source_line(node), sent * count, cost.message_time(axis, sent) * count, count)]
            )


def _cause(node: fx.Node) -> str:
    """The first op that does more with the value than look at it."""
    while node.users and (node.target in (ops.reshard, start_bucket, wait_for) or is_view(node)):
        node = next(iter(node.users))
    return "a result" if node.op == "output" else _op_name(node)


def _describe(program: Program, node: fx.Node) -> str:
    return describe(program.type_of(node), program.layout_of(node), program.mesh.names, program.mesh.ranks)


def _op_name(node: fx.Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__
