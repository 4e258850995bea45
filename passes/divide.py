"""Divides a graph that runs in micro-batches or on stages into sections, and orders them for each rank.

Phases are counted from the end. Each is a pass over the micro-batches, and then what runs once, in hops between which
the stages exchange values. All is done as late as it can be. A pass makes anew what an earlier one has made.
"""

import collections
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import SymInt, fx

from spmd_compiler.ir.course import Begin, Collect, Course, Event, Finish, Meet, Message, Post, Run
from spmd_compiler.ir.nodes import (
    accumulate,
    collect,
    communicates,
    is_getitem,
    is_input_write,
    is_ordered,
)
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.passes.assign_stages import copy_what_leaves, runs_on_all_stages
from spmd_compiler.passes.extract import extract
from spmd_compiler.passes.parts import Parts, ends_a_pass
from spmd_compiler.passes.pieces import is_remade
from spmd_compiler.passes.remake import remake_light_values
from spmd_compiler.passes.turns import Turns
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.stages import stage_of


class _When(NamedTuple):
    """Both count from the end."""

    phase: int
    hop: int


def divide(program: Program) -> None:
    if program.mesh.pipeline or (program.mesh.time is not None and not program.has_micro_batches):
        remake_light_values(program)
    if program.mesh.pipeline:
        copy_what_leaves(program)
    if program.mesh.pipeline or program.mesh.time is not None:
        program.course = _Divider(program).course()


class _Divider:
    def __init__(self, program: Program) -> None:
        self.program, self.turns = program, Turns(program)
        self.schedule = program.mesh.pipeline.schedule if program.mesh.pipeline else None
        self.ranks = range(self.schedule.ranks if self.schedule else 1)
        self.position = {node: index for index, node in enumerate(program.graph.nodes)}
        self.events: list[list[Event]] = [[] for _ in self.ranks]
        self.when: dict[fx.Node, _When] = {}  # of what runs once, and of the ends of passes
        self.needed_by: dict[fx.Node, set[int]] = collections.defaultdict(set)  # ranks

    def course(self) -> Course:
        self._count_back()
        once: dict[_When, list[fx.Node]] = collections.defaultdict(list)
        ends: dict[int, list[fx.Node]] = collections.defaultdict(list)
        for node in sorted(self.when, key=self.position.__getitem__):
            if node.op == "call_function":
                (ends[self.when[node].phase] if ends_a_pass(node) else once[self.when[node]]).append(node)
        for phase in range(max(when.phase for when in self.when.values()), -1, -1):
            if ends[phase]:
                self._add_pass(ends[phase])
                self._exchange(ends[phase])
            for when in sorted({each for each in [*once, _When(0, 0)] if each.phase == phase}, reverse=True):
                self._add_once(once[when], when)
                self._exchange(once[when])
        return Course(self.events, self.turns.by_turn)

    def _rank_of(self, node: fx.Node) -> int | None:
        stage = Notes(node).stage
        if stage is None or not self.schedule:
            return 0 if ends_a_pass(node) else None
        return self.schedule.rank_of(stage)

    def _ranks_of(self, node: fx.Node) -> Collection[int]:
        """Where it runs."""
        if (rank := self._rank_of(node)) is not None:
            return [rank]
        is_everywhere = is_input_write(node) or (self.schedule and runs_on_all_stages(self.program, node))
        return self.ranks if is_everywhere else self.needed_by[node]

    def _crosses_stages(self, node: fx.Node) -> bool:
        pipeline = self.program.mesh.pipeline
        return bool(pipeline and communicates(node) and step_of(node).axis == pipeline.axis)

    def _sources(self, node: fx.Node, in_pass: bool = False) -> Iterator[fx.Node]:
        """Beyond what its section makes for itself."""
        for source in node.all_input_nodes:
            if is_remade(source) or (in_pass and source in self.turns.sunk):
                yield from self._sources(source, in_pass) if _has_data(source) else ()
            else:
                yield source

    def _count_back(self) -> None:
        """From the results to the inputs: when, and on which ranks, each value is first needed."""
        program, last = self.program, _When(0, 0)
        passes: dict[fx.Node, int] = {}  # the earliest that needs it

        def need(source: fx.Node, when: _When, ranks: Collection[int], is_apart: bool = False) -> None:
            home = self._rank_of(source)
            is_sent = home is not None and any(rank != home for rank in ranks)
            hop = when.hop + (is_sent or is_apart or self._crosses_stages(source))
            self.when[source] = max(self.when.get(source, last), _When(when.phase, hop))
            self.needed_by[source].update(ranks)

        for node, ranks in self._results():
            for source in self._sources(node) if is_remade(node) else [node]:
                need(source, last, ranks)
        later_draw = None
        for node in reversed(program.graph.nodes):
            is_effect = node.op == "call_function" and not (node.users or is_getitem(node) or is_remade(node))
            if (
                is_input_write(node)
                or is_ordered(node)
                or (is_effect and node not in self.turns.by_turn and not ends_a_pass(node))
            ):
                self.when.setdefault(node, last)
                self.needed_by[node].update(self.ranks if self._rank_of(node) is None else ())
            if is_ordered(node):
                self.when[node], later_draw = max(self.when[node], self.when.get(later_draw, last)), node
            if node in passes or (ends_a_pass(node) and node in self.when):
                phase = self.when[node].phase if ends_a_pass(node) else passes[node]
                for source in self._sources(node, in_pass=True):
                    if source in self.turns.by_turn:
                        passes[source] = max(passes.get(source, 0), phase)
                        self.needed_by[source].update(self._ranks_of(node))
                    else:
                        need(source, _When(phase + 1, 0), self._ranks_of(node))
            elif node in self.when:
                for source in self._sources(node):
                    need(source, self.when[node], self._ranks_of(node), self._crosses_stages(node))
        for node in [each for each in self.when if is_getitem(each)]:
            self.when[node] = self.when[node.args[0]]
        self.when.setdefault(program.graph.output_node(), last)

    def _results(self) -> Iterator[tuple[fx.Node, Collection[int]]]:
        """With the ranks that return each."""
        program = self.program
        for index, node in enumerate(program.outputs):
            if isinstance(node, fx.Node):
                is_saved = index >= len(program.demands)
                placed = program.demands[index] if not is_saved else None
                stage = stage_of(placed.mesh) if isinstance(placed, Placed) else None
                home = self._rank_of(node) if is_saved else stage and stage.position
                yield node, self.ranks if home is None else [home]

    def _add_once(self, nodes: list[fx.Node], when: _When) -> None:
        """Collectives along the pipeline have a section to themselves, so that all stages bucket them alike."""
        across = [node for node in nodes if self._crosses_stages(node)]
        is_last = when == _When(0, 0)
        for rank, events in enumerate(self.events):
            own = [node for node in nodes if rank in self._ranks_of(node) and not self._crosses_stages(node)]
            for members in filter(None, [across, [] if is_last else own]):
                inside = set(members)
                makes = [node for node in members if self._is_read_beyond(node, inside, rank)]
                events.append(Run(extract(self.program, "O", members, makes), None))
            if is_last:
                if self.schedule and any(map(is_input_write, nodes)):
                    events.append(Meet())
                present = {node for node, ranks in self._results() if rank in ranks}
                events.append(Run(extract(self.program, "O", own, present=present), None))

    def _is_read_beyond(self, node: fx.Node, inside: set[fx.Node], rank: int) -> bool:
        def is_beyond(user: fx.Node) -> bool:
            if is_remade(user) or user in self.turns.sunk:
                return user in self.turns.sunk or (_has_data(user) and any(map(is_beyond, user.users)))
            is_ours = self._rank_of(node) is not None or user.op == "output" or rank in self._ranks_of(user)
            return user not in inside and is_ours

        return any(map(is_beyond, node.users))

    def _exchange(self, nodes: list[fx.Node]) -> None:
        posts = [Post([], []) for _ in self.ranks]
        for node in nodes:
            if (home := self._rank_of(node)) is not None:
                for rank in sorted(self.needed_by[node] - {home}):
                    posts[home].sends.append(Message(node, None, rank))
                    posts[rank].receives.append(Message(node, None, home))
        for events, post in zip(self.events, posts, strict=True):
            events += [post, Finish(post)] if post.sends or post.receives else []

    def _add_pass(self, ends: list[fx.Node]) -> None:
        parts = Parts(self.program, self.turns, ends)
        for rank, events in enumerate(self.events):
            own = [node for node in ends if rank in self._ranks_of(node)]
            events += [Begin(node) for node in own if node.target is accumulate]
            events += parts.events(rank)
            events += [Collect(node) for node in own if node.target is collect]


def _has_data(node: fx.Node) -> bool:
    """A size is made from the symbols, and not from the tensor that it was read off."""
    return not isinstance(node.meta.get("val"), SymInt)
