"""Shows a long compilation on the first rank, and keeps the ranks that are done out of collectives until it ends.

There they would time out. Ranks may compile alone, so this cannot be a barrier: they say through c10d's store that
they are at work.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

BEAT = 1.0  # seconds
MOST_MISSED_BEATS = 60  # a rank that is silent for longer has died, which the next collective will report
BEATS_PER_MESSAGE = 15

_BUSY, _BEATS = "spmd-compiler/compiling", "spmd-compiler/beats"

log = logging.getLogger("spmd_compiler.progress")
_stage = ["tracing"]
_is_communicating = threading.Event()


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    """For a collective during a compilation. The other ranks must come to it, and not wait for this one to end."""
    _is_communicating.set()
    try:
        yield
    finally:
        _is_communicating.clear()


def note(stage: str) -> None:
    _stage[0] = stage


@contextlib.contextmanager
def compiling(where: str) -> Iterator[None]:
    is_job = dist.is_initialized() and dist.get_backend() != "fake"
    store, done = dist.distributed_c10d._get_default_store() if is_job else dist.HashStore(), threading.Event()
    thread = threading.Thread(target=_beat, args=(store, where, not is_job or dist.get_rank() == 0, done), daemon=True)
    note("tracing")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    with contextlib.suppress(dist.DistError):  # its host has died
        _wait_for_others(store)


def _beat(store: dist.Store, where: str, reports: bool, done: threading.Event) -> None:
    start, beats, busy = time.monotonic(), 0, 0
    with contextlib.suppress(dist.DistError):
        while not done.wait(BEAT):
            store.add(_BUSY, (now := int(not _is_communicating.is_set())) - busy)
            store.add(_BEATS, 1)
            beats, busy = beats + 1, now
            if beats % BEATS_PER_MESSAGE == 0 and reports:
                log.warning("Compiling %s for %.0f s so far: %s", where, time.monotonic() - start, _stage[0])
        if busy:
            store.add(_BUSY, -1)


def _wait_for_others(store: dist.Store) -> None:
    beats, pause = None, BEAT / 100
    while busy := store.add(_BUSY, 0):
        if beats != (beats := store.add(_BEATS, 0)):
            deadline = time.monotonic() + MOST_MISSED_BEATS * BEAT
        elif time.monotonic() > deadline:
            return
        time.sleep(pause := min(2 * pause, BEAT / 10 * busy**0.5))
