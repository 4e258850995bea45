"""A report as one self-contained HTML page, with no script."""

import importlib.resources
import itertools
from html import escape

from spmd_compiler.cost.memory import KINDS
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.report import text

WIDTH, MARGIN, LANE, CHART = 960, 90, 26, 150  # pixels
FEW_CHILDREN = 12  # the children of a module with more start closed


def as_html(graphs: list[GraphReport]) -> str:
    style = importlib.resources.files("spmd_compiler.report").joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f"<title>Partitioning report</title><style>{style}</style>\n<h1>Partitioning report</h1>\n"
        + ("\n".join(map(_section, graphs)) or "<p>No graph has a DTensor.</p>")
        + "</html>\n"
    )


def _section(graph: GraphReport) -> str:
    summary = "".join(f"<li>{escape(line)}</li>" for line in text.summary(graph))
    chart = escape("\n".join(text.schedule_chart(graph)))
    is_folded = any(collective.repeats > 1 for collective in graph.collectives)
    folded = " A repeated layer is drawn once, with the time and the memory of all." * is_folded
    legend = "".join(f'<span><i class="kind{index}"></i>{kind}</span>' for index, kind in enumerate(KINDS))
    return (
        f"<section><h2>{escape(graph.title)}</h2><ul>{summary}</ul>"
        "<h3>Timeline</h3>"
        f'<p class="note">Predicted. Point at a bar for its op and line.{folded}</p>'
        f'{_timeline(graph)}<p class="legend">{legend}</p>'
        f"{chart and f'<h3>Schedule</h3><pre>{chart}</pre>'}"
        f"<h3>Layouts</h3>{_tree([(name.split('.'), layout) for name, layout in graph.inputs.items()])}"
        f"{_table('Collectives', *text.collectives(graph))}{_table('Fallbacks', *text.fallbacks(graph))}</section>"
    )


def _timeline(graph: GraphReport) -> str:
    lanes = [None, *dict.fromkeys(event.axis for event in graph.events if event.axis)]
    scale, top = (WIDTH - MARGIN) / (graph.seconds or 1), len(lanes) * LANE + 16
    spans = [(usage, (MARGIN + scale * start, MARGIN + scale * end)) for start, end, usage in graph.memory_over_time()]
    parts = [_label(MARGIN - 8, index * LANE + 16, lane or "compute") for index, lane in enumerate(lanes)]
    for event in graph.events:
        left, width = MARGIN + scale * event.start, scale * event.seconds
        if event.axis or width > 0.05:
            tip = escape(f"{event.name}, {text.time_text(event.seconds)}, {text.short(event.line)}")
            parts.append(
                f'<rect class="{"link" if event.axis else "compute"}" x="{left:.2f}"'
                f' y="{lanes.index(event.axis) * LANE}"'
                f' width="{max(width, 0.5):.2f}" height="{LANE - 4}"><title>{tip}</title></rect>'
            )
    bottom, peak = top + CHART, max(graph.peak_bytes, 1)
    for count in range(len(KINDS), 0, -1):  # stacked, by drawing the tallest first
        heights = [bottom - CHART * sum(usage[kind] for kind in KINDS[:count]) / peak for usage, _ in spans]
        points = " ".join(f"{x:.1f},{y:.1f}" for y, (_, span) in zip(heights, spans, strict=True) for x in span)
        parts.append(f'<polygon class="kind{count - 1}" points="{MARGIN},{bottom} {points} {WIDTH},{bottom}"/>')
    parts += [_label(MARGIN - 8, top + 10, text.size_text(peak)), _label(MARGIN - 8, top + CHART // 2, "memory")]
    parts += [_label(MARGIN - 8, bottom, "0"), _label(WIDTH, bottom + 18, text.time_text(graph.seconds))]
    return f'<svg role="img" aria-label="Timeline" viewBox="0 0 {WIDTH} {bottom + 24}">{"".join(parts)}</svg>'


def _label(x: int, y: int, words: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(words)}</text>'


def _tree(leaves: list[tuple[list[str], str]]) -> str:
    """Numbered neighbours with the same layouts share one entry."""
    children: dict[str, list[tuple[list[str], str]]] = {}
    for (first, *rest), layout in leaves:
        children.setdefault(first, []).append((rest, layout))
    runs = [
        list(run) for _, run in itertools.groupby(children, lambda name: children[name] if name.isdigit() else name)
    ]
    parts = []
    for first, *others in runs:
        name, below = f"{first} to {others[-1]}" if others else first, children[first]
        if len(below) == 1 or not all(rest for rest, _ in below):
            parts += [
                f'<div class="leaf"><span>{escape(".".join([name, *rest]))}</span><code>{escape(layout)}</code></div>'
                for rest, layout in below
            ]
        else:
            opened = " open" * (len(runs) <= FEW_CHILDREN)
            parts.append(f"<details{opened}><summary>{escape(name)}</summary>{_tree(below)}</details>")
    return "".join(parts)


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = row(header, "th") + "".join(row(cells, "td") for cells in rows)
    return f'<h3>{title}</h3><div class="scrolls"><table>{body}</table></div>' if rows else ""
