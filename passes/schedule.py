"""Puts collectives into buckets and orders the graph around them.

Heavy ops keep their order. A collective waits in a bucket until one of them needs it, the bucket is full, or the link
is idle on the timeline and enough work has gone by to pay for another latency. The ops behind it wait with it.
Collectives on weights are taken from ahead, one bucket before they are needed. A small bucket that needs only the
inputs, such as a count of labels, starts before all else, which hides its latency.

In an outlined graph each piece is scheduled by itself, and is then one op among the collectives that run between them.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Iterable

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.memory import bucketed_bytes
from spmd_compiler.cost.timeline import Timeline
from spmd_compiler.ir.nodes import (
    by_piece,
    communicates,
    is_backward,
    is_heavy,
    is_input_write,
    is_ordered,
    start_bucket,
    travels,
    wait_for,
)
from spmd_compiler.ir.notes import WRITING, Bucket, Channel, Notes, Piece, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import Roles
from spmd_compiler.local.collectives import NATIVE_DTYPES
from spmd_compiler.sharding.layout import SUM
from spmd_compiler.sharding.routes import Move

SMALLEST_STORED = 1 << 18  # bytes
ALIGNMENT = 128  # bytes; other sizes go last in a bucket, so that a scalar does not misalign all that follows it


@dataclasses.dataclass(eq=False)
class _Task:
    """An op, a collective, or a whole piece."""

    nodes: list[fx.Node]
    is_heavy: bool = False
    is_ordered: bool = False
    runs_last: bool = False
    channel: Channel | None = None
    size: int = 0  # in a bucket
    seconds: float = 0.0  # of compute
    wire_seconds: float = 0.0
    needs: list[_Task] = dataclasses.field(default_factory=list)
    users: list[_Task] = dataclasses.field(default_factory=list)


def schedule(program: Program) -> None:
    output, facts = program.graph.output_node(), _Facts(program)
    nodes = [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]
    tasks = facts.tasks_of_pieces(nodes) if any(Notes(node).piece for node in nodes) else facts.tasks_of(nodes)
    for node in _Scheduler(facts, tasks).run():
        output.prepend(node)


def channel_of(program: Program, node: fx.Node) -> Channel:
    step, tensor, cost = step_of(node), program.type_of(node), cost_model(program)
    ranks = program.mesh.ranks[step.axis]
    if step.move is Move.DISPATCH:
        return Channel(step.axis, step.move, tensor.dtype)
    has_native = (
        (step.move is Move.ALL_GATHER or step.source[step.axis] == SUM)
        and tensor.dtype in NATIVE_DTYPES
        and program.mesh.group_ranks(step.axis) == list(range(ranks))
    )
    # Sending a whole term to every rank takes one round where a ring takes many, but more bytes beyond two ranks.
    surplus = cost.local_bytes(tensor, step.source) * (ranks - 1) - cost.sent_bytes(tensor, step)
    ring_wins = step.move is Move.ALL_REDUCE and surplus > 0.02 * cost.worth_a_latency(step.axis)
    native = has_native and (program.options.profile.native_collectives or ring_wins)
    return Channel(step.axis, step.move if native else None, tensor.dtype)


class _Facts(Roles):
    """What holds of the whole graph, whichever part of it is scheduled."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.graph)
        self.program, self.cost = program, cost_model(program)
        self.has_backward = any(map(is_backward, program.graph.nodes))

    def task_of(self, node: fx.Node) -> _Task:
        if not communicates(node):
            seconds = node_time(self.program, node)
            return _Task([node], is_heavy(node), is_ordered(node), is_input_write(node), seconds=seconds)
        channel, size = channel_of(self.program, node), bucketed_bytes(self.program, node)
        wire_seconds = self.cost.wire_time(self.program.type_of(node), step_of(node))
        return _Task([node], channel=channel, size=size, wire_seconds=wire_seconds)

    def tasks_of(self, nodes: list[fx.Node]) -> list[_Task]:
        tasks = {node: self.task_of(node) for node in nodes}
        for node, task in tasks.items():
            _connect(task, (tasks.get(source) for source in node.all_input_nodes))
        return list(tasks.values())

    def tasks_of_pieces(self, nodes: list[fx.Node]) -> list[_Task]:
        tasks, pieces = [], dict[Piece | None, _Task]()
        for piece, own in by_piece(nodes).items():
            arrivals = {node: self.task_of(node) for node in own if travels(node)}
            for node, arrival in arrivals.items():
                _connect(arrival, [pieces[Notes(node.args[0]).piece]])
            inside = [node for node in own if node not in arrivals]
            sources = dict.fromkeys(Notes(source).piece for node in inside for source in node.all_input_nodes)
            runs_last = bool(piece and piece.stage == WRITING)
            task = _Task([], any(map(is_heavy, inside)), any(map(is_ordered, inside)), runs_last)
            _connect(task, [*map(pieces.get, sources), *arrivals.values()])
            parts = self.tasks_of(inside)
            task.nodes, task.seconds = _Scheduler(self, parts).run(), sum(part.seconds for part in parts)
            tasks += [*arrivals.values(), pieces.setdefault(piece, task)]
        return tasks

    def is_kept_long(self, node: fx.Node, bucket_size: int) -> bool:
        """A sum that the update or backward reads. Fused into that, it would keep its whole bucket alive."""
        reduces = step_of(node).move in (Move.REDUCE_SCATTER, Move.ALL_REDUCE)
        is_read_late = node not in self.urgent or (self.has_backward and not is_backward(node))
        return reduces and (travels(node) or (is_read_late and bucket_size > SMALLEST_STORED))


def _connect(task: _Task, needs: Iterable[_Task | None]) -> None:
    task.needs = list(filter(None, needs))
    for each in task.needs:
        each.users.append(task)


class _Scheduler:
    def __init__(self, facts: _Facts, tasks: list[_Task]) -> None:
        self.facts, self.tasks, self.profile = facts, tasks, facts.program.options.profile
        self.position = {task: index for index, task in enumerate(tasks) if not task.runs_last}
        self.clock = [0.0, *itertools.accumulate(task.seconds for task in tasks)]  # by position
        self.timeline = Timeline(facts.cost)
        self.arrival: dict[_Task, float] = {}
        self.last_start: dict[Channel, float] = collections.defaultdict(float)
        self.order: list[_Task] = []
        self.done: set[_Task] = set()
        self.reached = 0  # the tasks before this position run as soon as they can
        self.runnable: list[int] = []
        self.open: dict[Channel, dict[_Task, None]] = collections.defaultdict(dict)
        self.open_bytes: dict[Channel, int] = collections.Counter()
        self.in_flight: dict[_Task, list[_Task]] = {}
        self.unawaited: dict[Channel, collections.deque[list[_Task]]] = collections.defaultdict(collections.deque)
        self.last_ahead: dict[Channel, list[_Task] | None] = {}
        self.early: set[_Task] = set()
        self.ahead: dict[Channel, collections.deque[_Task]] = collections.defaultdict(collections.deque)
        for task in tasks:
            if task.channel and task.nodes[0] in facts.prefetchable:
                self.ahead[task.channel].append(task)

    def run(self) -> list[fx.Node]:
        for task, index in self.position.items():
            self.reached = index + 1
            heapq.heappush(self.runnable, index)
            if task.is_heavy:
                self._start_what_is_due(self.clock[index])
            if task.is_heavy or task.is_ordered:
                self._force(task)
            if task.channel and Notes(task.nodes[0]).is_covered:
                self._start_now(task, task.channel)
            self._drain()
        for task in self.position:
            self._force(task)
        for task in reversed(self.order):
            if task in self.early:
                self.early.update(task.needs)
        self.order.sort(key=lambda task: task not in self.early)
        writes = [task for task in self.tasks if task.runs_last]  # after everything that reads the inputs
        return [node for task in self.order + writes for node in task.nodes]

    def _emit(self, task: _Task) -> None:
        self.order.append(task)
        self.done.add(task)
        self.in_flight.pop(task, None)
        self.timeline.wait(self.arrival.pop(task, 0.0))
        self.timeline.compute(task.seconds)
        for user in task.users:
            if self.position.get(user, self.reached) < self.reached:
                heapq.heappush(self.runnable, self.position[user])

    def _drain(self) -> None:
        """Runs what has been reached and is ready. A ready collective joins its bucket."""
        while self.runnable:
            task = self.tasks[heapq.heappop(self.runnable)]
            if task in self.done or task in self.in_flight or not self.done.issuperset(task.needs):
                continue
            if not task.channel:
                self._emit(task)
            elif self._join(task, task.channel) >= self.profile.bucket_bytes:
                self._start_unawaited(task.channel)

    def _join(self, task: _Task, channel: Channel) -> int:
        """Those that go from one piece to one piece travel together, so that buckets do not drift against layers."""
        for each in task.needs[0].users if travels(task.nodes[0]) else [task]:
            is_alike = each is task or (each.channel == channel and each.users == task.users)
            if is_alike and each not in self.open[channel] and each not in self.in_flight and each not in self.done:
                self.open[channel][each] = None
                self.open_bytes[channel] += each.size
        return self.open_bytes[channel]

    def _start_unawaited(self, channel: Channel) -> None:
        """Earlier buckets are waited for once a full one's bytes are in flight, so that their memory is bounded."""
        buckets = self.unawaited[channel]
        buckets.append(self._start(channel))
        while len(buckets) > 1 and self._bytes_in_flight(buckets) > self.profile.bucket_bytes:
            self._finish(buckets.popleft())

    def _bytes_in_flight(self, buckets: Iterable[list[_Task]]) -> int:
        return sum(task.size for members in buckets for task in members if task in self.in_flight)

    def _start_now(self, task: _Task, channel: Channel) -> None:
        for source in task.needs:
            self._force(source)
        if task not in self.in_flight and task not in self.done:
            self._join(task, channel)
            self._start(channel)

    def _start_what_is_due(self, now: float) -> None:
        is_idle = self.timeline.is_idle  # behind a busy link, a bucket may as well grow
        for channel, members in self.open.items():
            if any(self._is_pressing(task, channel) for task in members):
                self._start(channel)
            elif members and self._is_due(channel, now - self.last_start[channel]) and is_idle(channel.axis):
                self._start_unawaited(channel)

    def _is_pressing(self, task: _Task, channel: Channel) -> bool:
        """A heavy op will wait for it, and it is too large to gain from company."""
        return task.nodes[0] in self.facts.blocking and task.size > 4 * self.facts.cost.worth_a_latency(channel.axis)

    def _is_due(self, channel: Channel, seconds: float) -> bool:
        """Whether so much work makes one more collective's latency negligible. The bucket then need not be full."""
        cost = self.facts.cost
        return self.open_bytes[channel] >= cost.worth_a_latency(channel.axis) and seconds >= cost.pace(channel.axis)

    def _start(self, channel: Channel) -> list[_Task]:
        members = sorted(self.open[channel], key=lambda task: task.size % ALIGNMENT != 0)
        nodes, cost = [task.nodes[0] for task in members], self.facts.cost
        size = self.open_bytes.pop(channel)
        is_small = size < min(cost.worth_a_latency(channel.axis), self.profile.bucket_bytes)
        self.open[channel].clear()
        self.last_start[channel] = self.clock[self.reached - 1]
        values = [node.args[0] for node in nodes]
        routes = [[list(node.args[1:5]) for node in nodes]] if channel.native is Move.DISPATCH else []
        start = self.facts.program.graph.create_node("call_function", start_bucket, (values, *routes), name="bucket")
        Notes(start).bucket = Bucket(channel, tuple(map(step_of, nodes)))
        Notes(start).piece = None if travels(nodes[0]) else Notes(nodes[0]).piece
        starting = _Task([start], needs=[each for task in members for each in task.needs])
        if is_small and self.facts.prefetchable.issuperset(nodes):
            self.early.add(starting)
        self.order.append(starting)
        seconds = cost.links[channel.axis].latency + sum(task.wire_seconds for task in members)
        self.arrival |= dict.fromkeys(members, self.timeline.send(channel.axis, seconds)[1])
        for index, (task, node) in enumerate(zip(members, nodes, strict=True)):
            Notes(node).stored = self.facts.is_kept_long(node, size)
            node.target, node.args = wait_for, (start, index)
            self.in_flight[task] = members
        return members

    def _finish(self, members: list[_Task]) -> None:
        for member in members:
            if member not in self.done and self.position[member] < self.reached:
                self._emit(member)

    def _take_from_ahead(self, channel: Channel) -> None:
        ahead, first_use = self.ahead[channel], None
        while ahead and self.open_bytes[channel] < self.profile.bucket_bytes:
            use = self.clock[self.position[ahead[0]]]
            if self._is_due(channel, use - (first_use := use if first_use is None else first_use)):
                break
            task = ahead.popleft()
            if task not in self.done and task not in self.in_flight:
                for source in task.needs:
                    self._force(source, drain=False)
                self._join(task, channel)

    def _force(self, target: _Task, drain: bool = True) -> None:
        """Runs `target` now, with whatever it needs."""
        stack = [target]
        while stack:
            if drain:
                self._drain()
            task = stack[-1]
            if task in self.done:
                stack.pop()
            elif waiting := [each for each in task.needs if each not in self.done]:
                stack += reversed(waiting)
            elif task.channel:
                self._wait_for(task, task.channel)
            else:
                self._emit(task)

    def _wait_for(self, task: _Task, channel: Channel) -> None:
        if task not in self.in_flight:
            self._join(task, channel)
            self._take_from_ahead(channel)
            self._start(channel)
        elif self.open[channel] and self.open_bytes[channel] >= self.facts.cost.worth_a_latency(channel.axis):
            self._start(channel)  # else the link would rest after this wait
        members = self.in_flight[task]
        self._emit(task)
        self._finish(members)
        last_ahead = self.last_ahead.get(channel)
        if self.ahead[channel] and (last_ahead is None or last_ahead is members):
            self._take_from_ahead(channel)
            self.last_ahead[channel] = self._start(channel) if self.open[channel] else None
