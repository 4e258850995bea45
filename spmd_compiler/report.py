"""What a plan does: its layouts, collectives and memory, by source line."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from spmd_compiler import ops
from spmd_compiler.errors import source_line
from spmd_compiler.layout import cuts, describe
from spmd_compiler.program import (
    BUCKET,
    NAME,
    PLACED,
    STEP,
    STRATEGY,
    Program,
    communicates,
    exchanges,
    is_input_write,
    is_tensor,
    operands,
    start_bucket,
)
from spmd_compiler.routes import Move
from spmd_compiler.solver.pricing import compute_time, exchanged_bytes


class Transfer(NamedTuple):
    kind: str
    axis: str
    tensor: str  # with its layout before the transfer
    cause: str  # the op that needs it
    line: str
    sent_bytes: int


class Collective(NamedTuple):
    transfers: list[Transfer]
    seconds: float


@dataclasses.dataclass
class GraphReport:
    title: str
    inputs: dict[str, str]
    collectives: list[Collective]
    fallbacks: list[tuple[str, str]]  # ops without a rule that ran on gathered operands, and their lines
    compute_seconds: float
    input_bytes: int
    peak_bytes: int

    @property
    def transfers(self) -> list[Transfer]:
        return [transfer for collective in self.collectives for transfer in collective.transfers]

    @property
    def sent_bytes(self) -> int:
        return sum(transfer.sent_bytes for transfer in self.transfers)

    @property
    def communication_seconds(self) -> float:
        return sum(collective.seconds for collective in self.collectives)

    def __str__(self) -> str:
        lines = [
            self.title,
            f"  {len(self.collectives)} collectives, {size_text(self.sent_bytes)} sent by each rank",
            f"  predicted: {self.compute_seconds * 1e3:.2f} ms of compute, "
            f"{self.communication_seconds * 1e3:.2f} ms of communication, "
            f"at most {size_text(self.peak_bytes)} of memory ({size_text(self.input_bytes)} of it inputs)",
        ]
        alike = collections.defaultdict(list)
        for name, layout in self.inputs.items():
            alike[re.sub(r"\d+", "*", name), layout].append(name)
        lines += _table(
            ["input", "layout"],
            [
                [names[0] if len(names) == 1 else f"{pattern} (x{len(names)})", layout]
                for (pattern, layout), names in alike.items()
            ],
        )
        totals: dict[Transfer, list[int]] = collections.defaultdict(list)
        for transfer in self.transfers:
            totals[transfer._replace(sent_bytes=0)].append(transfer.sent_bytes)
        lines += _table(
            ["line", "collective", "of", "for", "count", "sent"],
            [
                [_short(t.line), f"{t.kind} over {t.axis}", t.tensor, t.cause, str(len(sent)), size_text(sum(sent))]
                for t, sent in totals.items()
            ],
        )
        lines += _table(["no rule, so gathered", "line"], [[op, _short(line)] for op, line in self.fallbacks])
        return "\n".join(lines)


@dataclasses.dataclass
class Report:
    graphs: list[GraphReport]

    @property
    def sent_bytes(self) -> int:
        return sum(graph.sent_bytes for graph in self.graphs)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.graphs)) or "No graph has a DTensor."

    __repr__ = __str__


def report_on(program: Program, title: str) -> GraphReport:
    """`program` has been scheduled."""
    mesh, nodes = program.mesh, [node for node in program.graph.nodes if node.op == "call_function"]
    placeholders = [node for node in program.graph.find_nodes(op="placeholder") if is_tensor(node)]
    strategies = [(node.meta[STRATEGY], _is_view(node)) for node in nodes if STRATEGY in node.meta]
    gathered = [
        node
        for node in nodes
        if STRATEGY in node.meta
        and node.meta[STRATEGY].factoring is None
        and getattr(node.target, "namespace", "") != "spmd"
        and not is_input_write(node)
        and any(communicates(operand) and operand.meta[STEP].move is Move.ALL_GATHER for operand in operands(node))
    ]
    return GraphReport(
        f"{title} on {', '.join(f'{name}={ranks}' for name, ranks in zip(mesh.names, mesh.ranks, strict=True))}",
        {
            node.meta[NAME]: _describe(program, node)
            for node in placeholders
            if node.meta.get(PLACED) and NAME in node.meta
        },
        list(_collectives(program, nodes)),
        list(dict.fromkeys((_op_name(node), source_line(node)) for node in gathered)),
        sum(compute_time(program.cost, strategy, is_view) for strategy, is_view in strategies if strategy.factoring),
        sum(_bytes(program, node) for node in placeholders),
        _peak_bytes(program),
    )


def _collectives(program: Program, nodes: list[fx.Node]) -> Iterator[Collective]:
    cost, names = program.cost, program.mesh.names
    for node in nodes:
        if node.target is start_bucket:
            transfers = []
            for member in sorted(node.users, key=lambda member: member.args[1]):
                step, source = member.meta[STEP], node.args[0][member.args[1]]
                sent, line = cost.sent_bytes(program.type_of(member), step), source_line(member) or source_line(source)
                transfers.append(
                    Transfer(step.move.value, names[step.axis], _describe(program, source), _cause(member), line, sent)
                )
            yield Collective(
                transfers, cost.message_time(node.meta[BUCKET][0].axis, sum(t.sent_bytes for t in transfers))
            )
        elif exchanges(node):
            for axis, sent in exchanged_bytes(cost, node.meta[STRATEGY]).items():
                source = next(x for x in (*operands(node), node) if is_tensor(x) and cuts(program.layout_of(x)))
                transfer = Transfer(
                    "exchange", names[axis], _describe(program, source), _op_name(node), source_line(node), sent
                )
                yield Collective([transfer], cost.message_time(axis, sent))


def _cause(node: fx.Node) -> str:
    """The first op that does more with the value than look at it."""
    while node.users and (node.target in (ops.reshard, start_bucket) or _is_view(node)):
        node = next(iter(node.users))
    return "a result" if node.op == "output" else _op_name(node)


def _peak_bytes(program: Program) -> int:
    """Counts every value, and so overestimates by what fusion never stores."""
    base: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        base[node] = base[node.args[0]] if _is_view(node) or is_input_write(node) else node
        last_use.update(
            {base[argument]: node for argument in node.all_input_nodes if base[argument].op != "placeholder"}
        )
    freed = collections.defaultdict(list)
    for value, node in last_use.items():
        freed[node].append(value)
    live = peak = 0
    for node in program.graph.nodes:
        live += _bytes(program, node) if base[node] is node else 0
        peak = max(peak, live)
        live -= sum(_bytes(program, value) for value in freed[node])
    return peak


def _bytes(program: Program, node: fx.Node) -> int:
    if node.target is start_bucket:
        return 2 * sum(_bytes(program, source) for source in node.args[0])
    return program.cost.local_bytes(program.type_of(node), program.layout_of(node)) if is_tensor(node) else 0


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _describe(program: Program, node: fx.Node) -> str:
    return describe(program.type_of(node), program.layout_of(node), program.mesh.names, program.mesh.ranks)


def _op_name(node: fx.Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__


def _short(line: str) -> str:
    return os.path.basename(line) or "-"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    return ["", *lines] if rows else []
