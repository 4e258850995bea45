"""What a plan does: its layouts, collectives and memory, by source line."""

import dataclasses
import os

from spmd_compiler.base import stored
from spmd_compiler.cost.records import GraphReport
from spmd_compiler.report.page import as_html
from spmd_compiler.report.text import as_text


@dataclasses.dataclass
class Report:
    graphs: list[GraphReport]

    @property
    def sent_bytes(self) -> int:
        return sum(graph.sent_bytes for graph in self.graphs)

    def html(self) -> str:
        return as_html(self.graphs)

    def save_html(self, path: str | os.PathLike) -> None:
        stored.write_text(path, self.html())

    def __str__(self) -> str:
        return "\n\n".join(map(as_text, self.graphs)) or "No graph has a DTensor."

    __repr__ = __str__
