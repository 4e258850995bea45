"""Lets a caller watch the graphs that get compiled."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from spmd_compiler.compiler import LocalProgram


class Compiled(NamedTuple):
    where: str  # the user's function
    phase: str  # inference, forward or backward
    local: LocalProgram


_watchers: list[list[Compiled]] = []


@contextlib.contextmanager
def watching() -> Iterator[list[Compiled]]:
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def record(where: str, phase: str, local: LocalProgram) -> None:
    for watcher in _watchers:
        watcher.append(Compiled(where, phase, local))
