"""Puts collectives into buckets and orders the graph around them.

Heavy ops keep their order. A collective waits in a bucket until one of them needs it or the bucket is full, and the
ops behind it wait with it. Collectives on weights are taken from ahead, one bucket before they are needed. A small
bucket that needs only the inputs, such as a count of labels, starts before all else, which hides its latency.
"""

import collections
import heapq

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.ir.nodes import (
    communicates,
    is_backward,
    is_heavy,
    is_input_write,
    is_random,
    is_user_collective,
    start_bucket,
    wait_for,
)
from spmd_compiler.ir.notes import Bucket, Channel, Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import awaited_by, free_of
from spmd_compiler.local.collectives import NATIVE_DTYPES
from spmd_compiler.sharding.layout import SUM
from spmd_compiler.sharding.routes import Move

SMALLEST_STORED = 1 << 18  # bytes
ALIGNMENT = 128  # bytes; other sizes go last in a bucket, so that a scalar does not misalign all that follows it


def schedule(program: Program) -> None:
    output = program.graph.output_node()
    for node in _Scheduler(program).run():
        output.prepend(node)


def channel_of(program: Program, node: fx.Node) -> Channel:
    step, tensor, cost = step_of(node), program.type_of(node), cost_model(program)
    ranks, link = program.mesh.ranks[step.axis], cost.links[step.axis]
    has_native = (
        (step.move is Move.ALL_GATHER or step.source[step.axis] == SUM)
        and tensor.dtype in NATIVE_DTYPES
        and program.mesh.group_ranks(step.axis) == list(range(ranks))
    )
    # Sending a whole term to every rank takes one round where a ring takes many, but more bytes beyond two ranks.
    surplus = cost.local_bytes(tensor, step.source) * (ranks - 1) - cost.sent_bytes(tensor, step)
    ring_wins = step.move is Move.ALL_REDUCE and surplus > 0.02 * link.latency * link.bandwidth
    native = has_native and (program.options.profile.native_collectives or ring_wins)
    return Channel(step.axis, step.move if native else None, tensor.dtype)


class _Scheduler:
    def __init__(self, program: Program) -> None:
        self.program, self.limit = program, program.options.profile.bucket_bytes
        self.nodes = [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.channel = {node: channel_of(program, node) for node in self.nodes if communicates(node)}
        self.size = {node: self._bytes(node) for node in self.channel}
        self.order: list[fx.Node] = []
        self.done = set(program.inputs)
        self.reached = 0  # the nodes before this position run as soon as they can
        self.runnable: list[int] = []
        self.open: dict[Channel, dict[fx.Node, None]] = collections.defaultdict(dict)
        self.open_bytes: dict[Channel, int] = collections.Counter()
        self.in_flight: dict[fx.Node, list[fx.Node]] = {}
        self.last_full: dict[Channel, list[fx.Node]] = {}
        self.last_ahead: dict[Channel, list[fx.Node] | None] = {}
        self.urgent = awaited_by(program.graph)
        self.has_backward = any(map(is_backward, self.nodes))
        self.ahead: dict[Channel, collections.deque[fx.Node]] = collections.defaultdict(collections.deque)
        self.prefetchable = dict.fromkeys(self._prefetchable())
        self.early: set[fx.Node] = set()
        for node in self.prefetchable:
            self.ahead[self.channel[node]].append(node)

    def run(self) -> list[fx.Node]:
        writes = [node for node in self.nodes if is_input_write(node)]
        self.position = {node: index for node, index in self.position.items() if not is_input_write(node)}
        for node, index in self.position.items():
            self.reached = index + 1
            heapq.heappush(self.runnable, index)
            if is_heavy(node) or _is_ordered(node):
                self._force(node)
            self._drain()
            if is_heavy(node):
                self._overlap()
        for node in self.position:
            self._force(node)
        for node in reversed(self.order):
            if node in self.early:
                self.early.update(node.all_input_nodes)
        self.order.sort(key=lambda node: node not in self.early)
        return self.order + writes  # inputs change last, after everything that reads them

    def _bytes(self, node: fx.Node) -> int:
        tensor, step = self.program.type_of(node), step_of(node)
        return max(cost_model(self.program).local_bytes(tensor, layout) for layout in (step.source, step.target))

    def _prefetchable(self) -> list[fx.Node]:
        """The collectives that need nothing but light ops on the inputs, in the order of their use."""
        free = free_of(self.program.graph, lambda node: node in self.channel or is_heavy(node) or _is_ordered(node))
        return [node for node in self.channel if free.issuperset(node.all_input_nodes)]

    def _is_ready(self, node: fx.Node) -> bool:
        return all(argument in self.done for argument in node.all_input_nodes)

    def _emit(self, node: fx.Node) -> None:
        self.order.append(node)
        self.done.add(node)
        self.in_flight.pop(node, None)
        for user in node.users:
            if self.position.get(user, self.reached) < self.reached:
                heapq.heappush(self.runnable, self.position[user])

    def _drain(self) -> None:
        """Runs what has been reached and is ready. A ready collective joins its bucket."""
        while self.runnable:
            node = self.nodes[heapq.heappop(self.runnable)]
            if node in self.done or node in self.in_flight or not self._is_ready(node):
                continue
            if node not in self.channel:
                self._emit(node)
            elif self._join(node) >= self.limit:
                self._start_full(self.channel[node])

    def _join(self, node: fx.Node) -> int:
        channel = self.channel[node]
        if node not in self.open[channel]:
            self.open[channel][node] = None
            self.open_bytes[channel] += self.size[node]
        return self.open_bytes[channel]

    def _start_full(self, channel: Channel) -> None:
        """At most two full buckets are in flight, so that their memory is bounded."""
        previous, self.last_full[channel] = self.last_full.get(channel, []), self._start(channel)
        self._finish(previous)

    def _overlap(self) -> None:
        """Starts the buckets that a heavy op will wait for, if the work until then can hide more than a latency."""
        for channel, members in self.open.items():
            link = cost_model(self.program).links[channel.axis]
            if self.program.options.profile.overlaps and any(
                self.size[node] > 4 * link.latency * link.bandwidth and node in self.urgent for node in members
            ):
                self._start(channel)

    def _start(self, channel: Channel) -> list[fx.Node]:
        members = sorted(self.open[channel], key=lambda node: self.size[node] % ALIGNMENT != 0)
        link = cost_model(self.program).links[channel.axis]
        is_small = self.open_bytes.pop(channel) < min(link.latency * link.bandwidth, self.limit)
        self.open[channel].clear()
        values = [member.args[0] for member in members]
        start = self.program.graph.create_node("call_function", start_bucket, (values,), name="bucket")
        Notes(start).bucket = Bucket(channel, tuple(map(step_of, members)))
        if is_small and self.prefetchable.keys() >= set(members):
            self.early.add(start)
        self.order.append(start)
        self.done.add(start)
        for index, member in enumerate(members):
            member.target, member.args = wait_for, (start, index)
            Notes(member).stored = self._is_kept_long(member)
            self.in_flight[member] = members
        return members

    def _is_kept_long(self, node: fx.Node) -> bool:
        """A large sum that the update or backward reads. Fused into that, it would keep all its terms alive."""
        reduces = step_of(node).move in (Move.REDUCE_SCATTER, Move.ALL_REDUCE)
        is_read_late = node not in self.urgent or (self.has_backward and not is_backward(node))
        return reduces and is_read_late and self.size[node] > SMALLEST_STORED

    def _finish(self, members: list[fx.Node]) -> None:
        for member in members:
            if member not in self.done and self.position[member] < self.reached:
                self._emit(member)

    def _take_from_ahead(self, channel: Channel) -> None:
        ahead = self.ahead[channel]
        while ahead and self.open_bytes[channel] < self.limit:
            node = ahead.popleft()
            if node not in self.done and node not in self.in_flight:
                self._force(node.args[0], drain=False)
                self._join(node)

    def _force(self, target: fx.Node, drain: bool = True) -> None:
        """Runs `target` now, with whatever it needs."""
        stack = [target]
        while stack:
            if drain:
                self._drain()
            node = stack[-1]
            if node in self.done:
                stack.pop()
            elif waiting := [argument for argument in node.all_input_nodes if argument not in self.done]:
                stack += reversed(waiting)
            elif node not in self.channel:
                self._emit(node)
            else:
                self._wait_for(node)

    def _wait_for(self, node: fx.Node) -> None:
        channel = self.channel[node]
        if node not in self.in_flight:
            self._join(node)
            self._take_from_ahead(channel)
            self._start(channel)
        members = self.in_flight[node]
        self._emit(node)
        self._finish(members)
        last_ahead = self.last_ahead.get(channel)
        if self.ahead[channel] and (last_ahead is None or last_ahead is members):
            self._take_from_ahead(channel)
            self.last_ahead[channel] = self._start(channel) if self.open[channel] else None


def _is_ordered(node: fx.Node) -> bool:
    """Ops whose order matters beyond their data: draws from a generator, and the user's own collectives."""
    return is_random(node) or is_user_collective(node)
