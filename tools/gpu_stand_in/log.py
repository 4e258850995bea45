"""What one rank asks of its device, in order."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from tools.gpu_stand_in import cuda_graphs, runtime


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    source: str | None = None  # the file of a generated one


@dataclasses.dataclass(frozen=True)
class Start:
    """Of a collective. Ranks of one group must have equal ones."""

    op: str
    group: str
    dtype: torch.dtype
    size: int = dataclasses.field(compare=False)  # bytes, of the larger buffer. An all-to-all's may differ by rank.


@dataclasses.dataclass(frozen=True)
class Wait:
    start: Start


@dataclasses.dataclass(frozen=True)
class Stall:
    """The host waits until the device has nothing left to do."""

    where: str


type Entry = Kernel | Start | Wait | Stall


class Log(list[Entry]):
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        super().__init__(entries)
        self.replayed: list[Entry] = []  # those that a CUDA graph has repeated

    def only[Kind](self, kind: type[Kind]) -> list[Kind]:
        return [entry for entry in self if isinstance(entry, kind)]

    def sources(self) -> list[str]:
        return sorted({kernel.source for kernel in self.only(Kernel) if kernel.source})

    def exposed(self) -> list[Start]:
        """The collectives that are waited for with no kernel since their start."""
        found, kernels, kernels_at_start = [], 0, {}
        for entry in self:
            if isinstance(entry, Kernel):
                kernels += 1
            elif isinstance(entry, Start):
                kernels_at_start[id(entry)] = kernels
            elif isinstance(entry, Wait) and kernels_at_start.get(id(entry.start)) == kernels:
                found.append(entry.start)
        return found


_open_logs: list[Log] = []
_fresh_events: set[int | None] = set()  # with no graph queued behind them


@contextlib.contextmanager
def recording() -> Iterator[Log]:
    _open_logs.append(Log())
    try:
        yield _open_logs[-1]
    finally:
        _open_logs.pop()


def add(entry: Entry) -> None:
    _append(entry)
    cuda_graphs.remember(lambda: _append(entry, is_replayed=True))


def _append(entry: Entry, is_replayed: bool = False) -> None:
    if isinstance(entry, Start) or (isinstance(entry, Kernel) and entry.source):  # these are a graph's
        _fresh_events.clear()
    for log in _open_logs:
        log.append(entry)
        if is_replayed:
            log.replayed.append(entry)


def stall() -> None:
    outside = (str(Path(__file__).parent), torch.__path__[0])
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(outside)]
    add(Stall(" from ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames[-3:]))))


def install() -> None:
    runtime.listen("on_record", _fresh_events.add)
    runtime.listen("on_host_wait", torch.compiler.disable(_note_host_wait))


def _note_host_wait(event: int | None) -> None:
    """Waiting for an event costs nothing if a compiled graph is queued behind it, to keep the device busy."""
    if event is None or event in _fresh_events:
        stall()
