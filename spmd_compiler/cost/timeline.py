"""The course of a scheduled graph in time. The scheduler, the planner and the report all go by it."""

from collections.abc import Iterator

from torch import fx

from spmd_compiler.base.errors import source_line
from spmd_compiler.cost.collectives import CostModel, cost_model
from spmd_compiler.cost.compute import exchanged_bytes, node_time
from spmd_compiler.cost.course import report_on_course
from spmd_compiler.cost.memory import usage_by_node
from spmd_compiler.cost.records import Collective, Event, GraphReport, Transfer
from spmd_compiler.ir.nodes import (
    communicates,
    has_no_rule,
    is_input_write,
    is_tensor,
    is_view,
    operands,
    sent_value,
    start_bucket,
    travels,
    wait_for,
    waits_of,
)
from spmd_compiler.ir.notes import PACKING, Notes, bucket_of, step_of, strategy_of
from spmd_compiler.ir.printing import describe_node
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import cuts
from spmd_compiler.sharding.routes import Move


class Timeline:
    """A lane for compute, and one for each mesh axis, which carries one collective at a time."""

    def __init__(self, cost: CostModel) -> None:
        self.interference = cost.profile.interference
        self.now = 0.0
        self.free_at = [0.0] * len(cost.ranks)

    def compute(self, seconds: float) -> None:
        self.now += seconds

    def send(self, axis: int, seconds: float, head_start: float = 0.0) -> tuple[float, float]:
        """When the collective begins, and when it has arrived."""
        start = max(self.now - head_start, self.free_at[axis])
        self.free_at[axis] = start + seconds
        self.now += self.interference * seconds
        return start, start + seconds

    def wait(self, arrival: float) -> None:
        self.now = max(self.now, arrival)

    def is_idle(self, axis: int) -> bool:
        return self.free_at[axis] <= self.now


class _RepeatedLayer:
    """In a plan one layer stands for many. The collectives between those overlap with the others' compute."""

    def __init__(self) -> None:
        self.worked = 0.0  # since the layers began
        self.last_arrivals: dict[fx.Node, float] = {}  # by bucket: that of the last layer's weights
        self.needed_until = 0.0

    def send(self, timeline: Timeline, bucket: fx.Node, seconds: float) -> tuple[float, float, float]:
        """The start, the end, and how long a wait for it lasts."""
        axis, waits = bucket_of(bucket).channel.axis, waits_of(bucket)
        count = max(Notes(wait).repeats for wait in waits)
        others = (count - 1) / count
        if not others or not travels(waits[0]):
            start, end = timeline.send(axis, seconds)
            return start, end, end
        if any(Notes(sent_value(wait)).piece.stage == PACKING for wait in waits):  # type: ignore[union-attr]
            start, self.last_arrivals[bucket] = timeline.send(axis, seconds)
            return start, start + seconds, start + seconds / count
        last = timeline.now + seconds / count
        start, end = timeline.send(axis, seconds, head_start=others * self.worked)
        timeline.free_at[axis] = end = max(end, last)
        return start, end, end

    def note_wait(self, node: fx.Node) -> None:
        if node.target is wait_for:
            self.needed_until = max(self.needed_until, self.last_arrivals.get(node.args[0], 0.0))
            if Notes(node).repeats == 1:
                self.worked = 0.0

    def note_op(self, timeline: Timeline, node: fx.Node, seconds: float) -> None:
        if node.target is ops.seam and node.args[-1]:
            self.worked = 0.0
        elif node.target is ops.seam:
            timeline.wait(self.needed_until)
        elif Notes(node).repeats > 1:
            self.worked += seconds


def report_on(program: Program, title: str) -> GraphReport:
    if program.course:
        return report_on_course(program, title, report_on)
    cost, names = cost_model(program), program.mesh.names
    timeline, layer = Timeline(cost), _RepeatedLayer()
    collectives, events, arrivals = [], [], dict[fx.Node, float]()

    def add(collective: Collective, start: float, end: float) -> None:
        first = collective.transfers[0]
        name = " + ".join(dict.fromkeys(transfer.kind for transfer in collective.transfers))
        collectives.append(collective)
        events.append(Event(name, first.axis, first.line, start, end - start, usage))

    for node, usage in zip(program.graph.nodes, usage_by_node(program), strict=True):
        if node.target is start_bucket:
            collective, copying = _bucket(program, node)
            events.append(Event("pack", None, "", timeline.now, 0.0, usage))
            timeline.compute(copying)
            start, end, arrivals[node] = layer.send(timeline, node, collective.seconds - copying)
            add(collective, start, end)
        elif node.target is wait_for or node.op == "output":
            timeline.wait(arrivals[node.args[0]] if node.target is wait_for else max(timeline.free_at))
            layer.note_wait(node)
            events.append(Event("wait", None, "", timeline.now, 0.0, usage))
        elif node.op == "call_function" and Notes(node).strategy:
            for collective in _exchanges(program, node):
                start, end = timeline.send(names.index(collective.transfers[0].axis), collective.seconds)
                add(collective, start, end)
                timeline.wait(end)
            seconds = node_time(program, node) * Notes(node).repeats
            layer.note_op(timeline, node, seconds)
            events.append(Event(_op_name(node), None, source_line(node), timeline.now, seconds, usage))
            timeline.compute(seconds)
    return GraphReport(
        f"{title} on {program.mesh}",
        {key: describe_node(program, x) for x in program.inputs if Notes(x).placed and (key := Notes(x).name)},
        collectives,
        list(dict.fromkeys((_op_name(node), source_line(node)) for node in program.graph.nodes if _falls_back(node))),
        events,
        timeline.now,
    )


def _falls_back(node: fx.Node) -> bool:
    return (
        has_no_rule(node)
        and getattr(node.target, "namespace", "spmd") != "spmd"
        and not is_input_write(node)
        and any(communicates(operand) and step_of(operand).move is Move.ALL_GATHER for operand in operands(node))
    )


def _bucket(program: Program, start: fx.Node) -> tuple[Collective, float]:
    """And how much of its time is spent in copies."""
    cost, axis, members = cost_model(program), bucket_of(start).channel.axis, waits_of(start)
    latency = cost.links[axis].latency * max(Notes(member).repeats for member in members) / len(members)
    transfers, copying = [], 0.0
    for member in members:
        step, source, tensor = step_of(member), sent_value(member), program.type_of(member)
        what = step.move.value, program.mesh.names[axis], describe_node(program, source), _cause(member)
        line, count = source_line(member) or source_line(source), Notes(member).repeats
        copies = cost.copy_time(tensor, step) * count
        seconds = latency + cost.wire_time(tensor, step) * count + copies
        transfers.append(Transfer(*what, line, cost.sent_bytes(tensor, step) * count, seconds, count))
        copying += copies
    return Collective(transfers), copying


def _exchanges(program: Program, node: fx.Node) -> Iterator[Collective]:
    """Those within an op."""
    cost, count = cost_model(program), Notes(node).repeats
    for axis, sent in exchanged_bytes(cost, strategy_of(node)).items():
        source = next(x for x in (*operands(node), *node.users, node) if is_tensor(x) and cuts(program.layout_of(x)))
        what = "exchange", program.mesh.names[axis], describe_node(program, source), _op_name(node), source_line(node)
        yield Collective([Transfer(*what, sent * count, cost.message_time(axis, sent) * count, count)])


def _cause(node: fx.Node) -> str:
    """The first op that does more with the value than look at it."""
    while node.users and (node.target in (ops.reshard, start_bucket, wait_for) or is_view(node)):
        node = next(iter(node.users))
    return "a result" if node.op == "output" else _op_name(node)


def _op_name(node: fx.Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__
