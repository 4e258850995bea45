"""A report as terminal text, and the tables that the HTML page shares with it."""

import collections
import os
import re

from spmd_compiler.cost.records import GraphReport, Transfer

Table = tuple[list[str], list[list[str]]]

BARS, CHART_WIDTH = "_.-=*#", 48


def as_text(graph: GraphReport) -> str:
    lines = [
        graph.title,
        *(f"  {line}" for line in summary(graph)),
        f"  memory over the step: |{_memory_chart(graph)}|",
    ]
    lines += [f"  {line}" for line in schedule_chart(graph)]
    for table in (_inputs(graph), collectives(graph), fallbacks(graph)):
        lines += _aligned(*table)
    return "\n".join(lines)


def summary(graph: GraphReport) -> list[str]:
    count = sum(collective.repeats for collective in graph.collectives)
    parts = ", ".join(f"{size_text(size)} {kind}" for kind, size in graph.peak_usage.items() if size)
    return [
        f"{count} collectives, {size_text(graph.sent_bytes)} sent by each rank",
        f"predicted time: {time_text(graph.seconds)} ({time_text(graph.compute_seconds)} of compute; of "
        f"{time_text(graph.communication_seconds)} of communication, {time_text(graph.exposed_seconds)} is not hidden)",
        f"predicted peak: {size_text(graph.peak_bytes)} ({parts})",
    ]


def schedule_chart(graph: GraphReport) -> list[str]:
    """A row for each rank of a pipeline, with what it does at each moment."""
    if len(graph.schedule) < 2:
        return []
    step = max(slots[-1].end for slots in graph.schedule) / (2 * CHART_WIDTH)
    moments = [(column + 0.5) * step for column in range(2 * CHART_WIDTH)]
    rows = [
        "".join(next((x.kind for x in slots if x.start <= at < x.end), ".") for at in moments)
        for slots in graph.schedule
    ]
    legend = "schedule (F forward, B or I backward, W the weights' gradients, O once for the batch):"
    return [legend, *(f"  rank {rank:<2} |{row}|" for rank, row in enumerate(rows))]


def collectives(graph: GraphReport) -> Table:
    alike: dict[Transfer, list[Transfer]] = collections.defaultdict(list)
    for transfer in graph.transfers:
        alike[transfer._replace(sent_bytes=0, seconds=0, repeats=0)].append(transfer)
    return ["line", "collective", "of", "for", "count", "sent", "time"], [
        [
            *(short(t.line), f"{t.kind} over {t.axis}", t.tensor, t.cause, str(sum(each.repeats for each in group))),
            *(size_text(sum(each.sent_bytes for each in group)), time_text(sum(each.seconds for each in group))),
        ]
        for t, group in alike.items()
    ]


def fallbacks(graph: GraphReport) -> Table:
    return ["no rule, so gathered", "line"], [[op, short(line)] for op, line in graph.fallbacks]


def short(line: str) -> str:
    return os.path.basename(line) or "-"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def time_text(seconds: float) -> str:
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
        if seconds >= 1e-4
        else f"{seconds * 1e6:.3g} us"
    )


def _inputs(graph: GraphReport) -> Table:
    alike = collections.defaultdict(list)
    for name, layout in graph.inputs.items():
        alike[re.sub(r"\d+", "*", name), layout].append(name)
    return ["input", "layout"], [
        [names[0] if len(names) == 1 else f"{pattern} (x{len(names)})", layout]
        for (pattern, layout), names in alike.items()
    ]


def _memory_chart(graph: GraphReport) -> str:
    """The highest use in each slice of the step's time, from nothing to the peak."""
    highest, scale = [0] * CHART_WIDTH, (CHART_WIDTH - 1) / (graph.seconds or 1)
    for start, end, usage in graph.memory_over_time():
        for column in range(int(start * scale), min(round(end * scale), CHART_WIDTH - 1) + 1):
            highest[column] = max(highest[column], sum(usage.values()))
    return "".join(BARS[size * (len(BARS) - 1) // max(*highest, 1)] for size in highest)


def _aligned(header: list[str], rows: list[list[str]]) -> list[str]:
    rows = [[repr(cell)[1:-1] if not cell.isprintable() else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in (header, *rows)]
    return ["", *lines] if rows else []
