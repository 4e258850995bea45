"""The time and the memory of a step that runs in sections. Each section has a timeline of its own."""

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from spmd_compiler.base.errors import source_line
from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.memory import ACTIVATIONS, KINDS, STATE, TEMPORARIES, WEIGHTS, Usage, copies_kept, local_bytes
from spmd_compiler.cost.records import Collective, Event, GraphReport, Slot, Transfer
from spmd_compiler.ir import course
from spmd_compiler.ir.course import Begin, Collect, Finish, Key, Post, Run, Section
from spmd_compiler.ir.nodes import is_backward
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.printing import describe_node
from spmd_compiler.ir.program import Program


class Job(NamedTuple):
    seconds: float = 0.0
    kind: str = ""  # for the chart of the schedule
    needs: Sequence[Hashable] = ()
    gives: Mapping[Hashable, float] = {}  # and how long after its end each arrives


def play(lanes: Sequence[Sequence[Job]]) -> list[list[Slot]]:
    """Each lane does its jobs in order, and each as soon as what it needs has arrived."""
    arrivals: dict[Hashable, float] = {}
    slots: list[list[Slot]] = [[] for _ in lanes]
    while any(len(done) < len(jobs) for done, jobs in zip(slots, lanes, strict=True)):
        before = sum(map(len, slots))
        for done, jobs in zip(slots, lanes, strict=True):
            while len(done) < len(jobs) and all(key in arrivals for key in jobs[len(done)].needs):
                job = jobs[len(done)]
                start = max([done[-1].end if done else 0.0, *map(arrivals.__getitem__, job.needs)])
                done.append(Slot(job.kind, start, start + job.seconds))
                arrivals |= {key: done[-1].end + delay for key, delay in job.gives.items()}
        assert sum(map(len, slots)) > before, "the stages wait for each other"
    return slots


def report_on_course(program: Program, title: str, report_on: Callable[[Program, str], GraphReport]) -> GraphReport:
    """Of the rank that needs the most memory."""
    assert program.course
    reports = {section: report_on(section.program, title) for section in program.course.sections}
    lanes = play([list(_jobs(program, rank, reports)) for rank in range(len(program.course.by_rank))])
    by_rank = [_report(program, title, rank, reports, lanes) for rank in range(len(lanes))]
    return max(by_rank, key=lambda report: report.peak_bytes)


def _events(program: Program, rank: int) -> list[course.Event]:
    assert program.course
    return program.course.by_rank[rank]


def _message_seconds(program: Program, size: int) -> float:
    assert program.mesh.pipeline
    return cost_model(program).message_time(program.mesh.pipeline.axis, size)


def _jobs(program: Program, rank: int, reports: dict[Section, GraphReport]) -> Iterator[Job]:
    counts: collections.Counter[Hashable] = collections.Counter()  # a later pass may send the same value again

    def numbered(*key: Hashable) -> Hashable:
        counts[key] += 1
        return key, counts[key]

    for event in _events(program, rank):
        match event:
            case Run(section):
                yield Job(reports[section].seconds, section.kind)
            case Post() if event.sends:
                seconds = _message_seconds(program, sum(local_bytes(program, each.value) for each in event.sends))
                yield Job(gives={numbered(value, turn, rank, peer): seconds for value, turn, peer in event.sends})
            case Finish(post):
                yield Job(needs=[numbered(value, turn, peer, rank) for value, turn, peer in post.receives])
            case _:
                yield Job()


def _report(
    program: Program, title: str, rank: int, reports: dict[Section, GraphReport], lanes: list[list[Slot]]
) -> GraphReport:
    """Only a section's first run has an event for each op."""
    events, runs, messages = list[Event](), collections.Counter[Section](), collections.Counter[fx.Node]()
    for event, slot, held in zip(_events(program, rank), lanes[rank], _held(program, rank), strict=True):
        if isinstance(event, Run):
            report = reports[event.section]
            whole = Event(event.section.title, None, "", 0.0, report.compute_seconds, report.peak_usage)
            for each in [whole] if runs[event.section] else report.events:
                usage = {kind: size + held[kind] for kind, size in each.usage.items()}
                events.append(each._replace(start=slot.start + each.start, usage=usage, turn=event.turn))
            runs[event.section] += 1
        elif isinstance(event, Post):
            messages.update(each.value for each in event.sends)

    def repeated(x: Transfer, count: int) -> Transfer:
        return x._replace(sent_bytes=x.sent_bytes * count, seconds=x.seconds * count, repeats=x.repeats * count)

    def message(value: fx.Node) -> Transfer:
        size, axis = (
            local_bytes(program, value),
            program.mesh.pipeline and program.mesh.names[program.mesh.pipeline.axis],
        )
        return Transfer(
            "send",
            str(axis),
            describe_node(program, value),
            "another stage",
            source_line(value),
            size,
            _message_seconds(program, size),
        )

    collectives = [
        Collective([repeated(x, count) for x in each.transfers])
        for section, count in runs.items()
        for each in reports[section].collectives
    ]
    collectives += [Collective([repeated(message(value), count)]) for value, count in messages.items()]
    return GraphReport(
        f"{title} on {program.mesh}",
        {key: describe_node(program, x) for x in program.inputs if Notes(x).placed and (key := Notes(x).name)},
        collectives,
        list(dict.fromkeys(each for report in reports.values() for each in report.fallbacks)),
        events,
        max(slots[-1].end for slots in lanes),
        lanes,
    )


def _held(program: Program, rank: int) -> Iterator[Usage]:
    """Before each event: the inputs, and what sections have handed on."""
    assert program.course
    events, key, pipeline = _events(program, rank), program.course.key, program.mesh.pipeline

    def uses(event: course.Event) -> tuple[list[Key], list[Key]]:
        """What it reads and what it makes."""
        match event:
            case Run(section, turn):
                return [key(x, turn) for x in (*section.reads, *section.sums)], [(x, turn) for x in section.makes]
            case Begin(total):
                return [], [(total, None)]
            case Collect(parts):
                return [(parts.args[0], turn) for turn in range(program.mesh.ranks[-1])], [(parts, None)]
            case Post():
                return [], [each[:2] for each in event.receives]
            case Finish(post):
                return [each[:2] for each in post.sends], []
        return [], []

    def kind(node: fx.Node) -> str:
        if node.op == "placeholder":
            return WEIGHTS if Notes(node).is_weight else STATE
        return TEMPORARIES if is_backward(node) else ACTIVATIONS

    def size(node: fx.Node) -> int:
        return local_bytes(program, node) * (Notes(node).repeats if node.op == "placeholder" else copies_kept(node))

    usage, alive = dict.fromkeys(KINDS, 0), set[Key]()
    for node in program.inputs:
        if (stage := Notes(node).stage) is None or (pipeline and pipeline.schedule.rank_of(stage) == rank):
            usage[kind(node)] += size(node)
    last = {each: at for at, event in enumerate(events) for each in uses(event)[0]}
    for at, event in enumerate(events):
        yield dict(usage)
        read, made = uses(event)
        for each in {*made} - alive:
            alive.add(each)
            usage[kind(each[0])] += size(each[0])
        for each in [x for x in alive.intersection([*read, *made]) if last.get(x, at) <= at]:
            alive.remove(each)
            usage[kind(each[0])] -= size(each[0])
