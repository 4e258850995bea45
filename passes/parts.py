"""One pass over the micro-batches: its sections, which are the stages' parts, and each rank's order of them."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from spmd_compiler.ir.course import Event, Finish, Message, Post, Run, Section
from spmd_compiler.ir.nodes import accumulate, collect, is_getitem
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors
from spmd_compiler.passes.extract import extract
from spmd_compiler.passes.pieces import is_remade
from spmd_compiler.passes.turns import Turns
from spmd_compiler.sharding.schedules import Action


class _Part(NamedTuple):
    kind: str  # F, I or W
    stage: int


def ends_a_pass(node: fx.Node) -> bool:
    return node.target is accumulate or node.target is collect


class Parts:
    def __init__(self, program: Program, turns: Turns, ends: list[fx.Node]) -> None:
        self.program, self.schedule = program, program.mesh.pipeline.schedule if program.mesh.pipeline else None
        self.body = ancestors(ends, turns.by_turn.__contains__)
        common = {x for x in self.body if self.schedule and Notes(x).stage is None and not ends_a_pass(x)}
        self.free = turns.sunk | common | set(filter(is_remade, self.body))  # each part makes its own
        self.part_of = {x: self._first_part(x) for x in sorted(self.body - self.free)}
        self.sent = self._sent()
        if self.schedule and self.schedule.defers_weight_gradients:
            self._defer_weight_gradients()
        self.sections = self._sections()

    def _sources(self, node: fx.Node) -> Iterator[fx.Node]:
        for source in self.body.intersection(node.all_input_nodes):
            if is_remade(source):
                yield from self._sources(source)
            elif source not in self.free:
                yield source

    def _first_part(self, node: fx.Node) -> _Part:
        notes = Notes(next(self._sources(node), node) if ends_a_pass(node) else node)
        return _Part("I" if notes.flows_back else "F", notes.stage or 0)

    def _sent(self) -> dict[_Part, list[fx.Node]]:
        """What each part hands to the next stage on its way. A stage also passes on what is for later ones."""
        sent: dict[_Part, set[fx.Node]] = collections.defaultdict(set)
        for node, (_, stop) in self.part_of.items():
            for source in self._sources(node):
                start = self.part_of[source].stage
                for stage in range(start, stop, 1 if start < stop else -1):
                    sent[_Part("F" if start < stop else "I", stage)].add(source)
        return {part: sorted(values) for part, values in sent.items()}

    def _defer_weight_gradients(self) -> None:
        awaited = (x for part, values in self.sent.items() if part.kind == "I" for x in values)
        urgent = ancestors(awaited, self.body.__contains__)
        for node, part in self.part_of.items():
            if part.kind == "I" and (node.args[0] if is_getitem(node) else node) not in urgent:
                self.part_of[node] = part._replace(kind="W")

    def _sections(self) -> dict[_Part, Section]:
        members = collections.defaultdict(list)
        for node, part in self.part_of.items():
            members[part].append(node)
        read = {x for node, part in self.part_of.items() for x in self._sources(node) if self.part_of[x] != part}

        def section(part: _Part, nodes: list[fx.Node]) -> Section:
            makes = [x for x in nodes if x in read] + [x.args[0] for x in nodes if x.target is collect]
            own, kind = [x for x in nodes if x.target is not collect], part.kind if self.schedule else "M"
            return extract(self.program, kind, own, list(dict.fromkeys(makes)), self.free)

        return {part: section(part, nodes) for part, nodes in members.items()}

    def events(self, rank: int) -> Iterator[Event]:
        turns, posts = self.program.mesh.ranks[-1], dict[Action, Post]()
        actions = self.schedule.actions(turns)[rank] if self.schedule else [Action("F", 0, x) for x in range(turns)]
        for kind, stage, turn in actions:
            verb, _, way = kind.rpartition("_")
            part = _Part("I" if way == "B" else way, stage)
            if verb in ("SEND", "RECV"):
                if post := self._post(verb == "SEND", part, turn):
                    yield posts.setdefault(Action(f"{verb}_{part.kind}", stage, turn), post)
                continue
            if post := posts.pop(Action(f"{'SEND' if verb else 'RECV'}_{part.kind}", stage, turn), None):
                yield Finish(post)
            if not verb:
                parts = [part, part._replace(kind="W")] if kind == "B" else [part]
                yield from (Run(self.sections[each], turn) for each in parts if each in self.sections)

    def _post(self, sends: bool, part: _Part, turn: int) -> Post | None:
        assert self.schedule
        peer = part.stage + (1 if sends == (part.kind == "F") else -1)
        values = self.sent.get(part if sends else part._replace(stage=peer), [])
        if not (messages := [Message(value, turn, self.schedule.rank_of(peer)) for value in values]):
            return None
        return Post(messages, []) if sends else Post([], messages)
