"""Divides a graph that runs in micro-batches or on stages into sections, and orders them for each rank.

Phases are counted from the end. Each is a pass over the micro-batches, and then what runs once, in hops between which
the stages exchange values. All is done as late as it can be. A pass makes anew what an earlier one has made.
"""

import collections
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import SymInt, fx

from spmd_compiler.ir.course import Begin, Collect, Course, Event, Finish, Meet, Message, Post, Run, Section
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
from spmd_compiler.ir.rewriting import ancestors
from spmd_compiler.passes.assign_stages import copy_what_leaves, runs_on_all_stages
from spmd_compiler.passes.extract import extract
from spmd_compiler.passes.pieces import is_remade
from spmd_compiler.passes.turns import Turns
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.schedules import Action
from spmd_compiler.sharding.stages import stage_of


class _When(NamedTuple):
    """Both count from the end."""

    phase: int
    hop: int


class _Part(NamedTuple):
    """Of a pass."""

    kind: str
    stage: int


def divide(program: Program) -> None:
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
                (ends[self.when[node].phase] if _ends_a_pass(node) else once[self.when[node]]).append(node)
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
        return None if stage is None or not self.schedule else self.schedule.rank_of(stage)

    def _ranks_of(self, node: fx.Node) -> Collection[int]:
        """Where it runs."""
        if (rank := self._rank_of(node)) is not None:
            return [rank]
        if _ends_a_pass(node):
            return [0]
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
            home = self._rank_of(source) if not _ends_a_pass(source) else self._rank_of(source) or 0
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
                or (is_effect and node not in self.turns.by_turn and not _ends_a_pass(node))
            ):
                self.when.setdefault(node, last)
                self.needed_by[node].update(self.ranks if self._rank_of(node) is None else ())
            if is_ordered(node):
                self.when[node], later_draw = max(self.when[node], self.when.get(later_draw, last)), node
            if node in passes or (_ends_a_pass(node) and node in self.when):
                phase = self.when[node].phase if _ends_a_pass(node) else passes[node]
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
            if self._rank_of(node) is not None or _ends_a_pass(node):
                (home,) = self._ranks_of(node)
                for rank in sorted(self.needed_by[node] - {home}):
                    posts[home].sends.append(Message(node, None, rank))
                    posts[rank].receives.append(Message(node, None, home))
        for events, post in zip(self.events, posts, strict=True):
            events += [post, Finish(post)] if post.sends or post.receives else []

    def _add_pass(self, ends: list[fx.Node]) -> None:
        count = self.program.mesh.ranks[-1]
        parts, sent = self._parts(ends)
        actions = self.schedule.actions(count) if self.schedule else [[Action("F", 0, turn) for turn in range(count)]]
        for rank, events in enumerate(self.events):
            own = [node for node in ends if rank in self._ranks_of(node)]
            events += [Begin(node) for node in own if node.target is accumulate]
            events += self._follow(actions[rank], parts, sent)
            events += [Collect(node) for node in own if node.target is collect]

    def _follow(
        self, actions: list[Action], parts: dict[_Part, Section], sent: dict[_Part, list[fx.Node]]
    ) -> Iterator[Event]:
        posts: dict[Action, Post] = {}
        for kind, stage, turn in actions:
            verb, _, way = kind.rpartition("_")
            part, onward = _Part("I" if way == "B" else way, stage), 1 if way == "F" else -1
            if verb in ("SEND", "RECV"):
                assert self.schedule
                peer = stage + (onward if verb == "SEND" else -onward)
                values = sent.get(part if verb == "SEND" else part._replace(stage=peer), [])
                if messages := [Message(value, turn, self.schedule.rank_of(peer)) for value in values]:
                    post = Post(messages, []) if verb == "SEND" else Post([], messages)
                    yield posts.setdefault(Action(f"{verb}_{part.kind}", stage, turn), post)
                continue
            if post_ := posts.pop(Action(f"{'SEND' if verb else 'RECV'}_{part.kind}", stage, turn), None):
                yield Finish(post_)
            for each in () if verb else [part, *[part._replace(kind="W")] * (kind == "B")]:
                if each in parts:
                    yield Run(parts[each], turn)

    def _parts(self, ends: list[fx.Node]) -> tuple[dict[_Part, Section], dict[_Part, list[fx.Node]]]:
        """The sections of one pass, and what each hands to the next stage on its way."""
        by_turn = self.turns.by_turn
        body = ancestors(ends, by_turn.__contains__)
        free = {x for x in body if is_remade(x) or (self.schedule and Notes(x).stage is None and not _ends_a_pass(x))}
        free |= self.turns.sunk

        def sources(node: fx.Node) -> Iterator[fx.Node]:
            for source in node.all_input_nodes:
                yield from (
                    sources(source)
                    if source in free and is_remade(source)
                    else [source] * (source in body and source not in free)
                )

        nodes = sorted(body - free, key=self.position.__getitem__)
        part = {x: _Part("I" if Notes(x).flows_back else "F", Notes(x).stage or 0) for x in nodes}
        for node in filter(_ends_a_pass, nodes):  # it may follow a view
            part[node] = next((part[x] for x in sources(node)), part[node])
        sent: dict[_Part, dict[fx.Node, None]] = collections.defaultdict(dict)
        for node in nodes:
            for source in sources(node):
                start, stop = part[source], part[node]
                kind = "F" if start.stage < stop.stage else "I"
                for stage in range(start.stage, stop.stage, 1 if kind == "F" else -1):
                    sent[_Part(kind, stage)][source] = None
        if self.schedule and self.schedule.defers_weight_gradients:
            urgent = ancestors(
                (x for each, values in sent.items() if each.kind == "I" for x in values), body.__contains__
            )
            for node in nodes:
                if part[node].kind == "I" and (node.args[0] if is_getitem(node) else node) not in urgent:
                    part[node] = part[node]._replace(kind="W")
        read = {source for node in nodes for source in sources(node) if part[source] != part[node]}
        read.update(node.args[0] for node in ends if node.target is collect)
        sections = {}
        for each, group in itertools.groupby(sorted(nodes, key=part.__getitem__), part.__getitem__):
            members = list(group)
            makes = [x for x in members if x in read] + [x.args[0] for x in members if x.target is collect]
            kind = each.kind if self.schedule else "M"
            members = [node for node in members if node.target is not collect]
            sections[each] = extract(self.program, kind, members, list(dict.fromkeys(makes)), free)
        return sections, {each: list(values) for each, values in sent.items()}


def _ends_a_pass(node: fx.Node) -> bool:
    return node.target is accumulate or node.target is collect


def _has_data(node: fx.Node) -> bool:
    """A size is made from the symbols, and not from the tensor that it was read off."""
    return not isinstance(node.meta.get("val"), SymInt)
