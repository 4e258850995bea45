"""Keeps Python's garbage collector out of the way."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Tracing and solving make millions of objects that live to their end."""
    before = gc.get_threshold()
    gc.set_threshold(300_000, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
