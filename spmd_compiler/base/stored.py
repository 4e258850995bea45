"""The versioned JSON files that describe plans, profiles and checkpoints."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spmd_compiler.base.errors import SpmdError

VERSIONS = {"plan": 4, "profile": 3, "checkpoint": 1}  # that are written. All earlier ones are read too.


def write_text(path: str | os.PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: str | os.PathLike, data: bytes) -> None:
    """A write that fails leaves the old file."""
    target = Path(path).expanduser().resolve()
    temporary = target.with_name(f".{target.name}.{os.getpid()}")  # every rank may save to one path
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise SpmdError(f"cannot write {path}: {error.strerror}") from None


def write(path: str | os.PathLike, kind: str, content: dict[str, Any]) -> None:
    header = {"format": f"spmd-compiler {kind}", "version": VERSIONS[kind]}
    write_text(path, json.dumps(header | content, indent=1) + "\n")


@contextlib.contextmanager
def reading(path: str | os.PathLike, kind: str) -> Iterator[dict[str, Any]]:
    """The block takes the content apart. What it trips over is reported as damage."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())  # from bytes, it accepts a BOM and UTF-16
        if not isinstance(content, dict) or content.pop("format", None) != f"spmd-compiler {kind}":
            raise SpmdError(f"{path} is not a {kind} file")
        if type(version := content.pop("version")) not in (int, float):
            raise ValueError(f"its version is {version!r}, which is not a number")
        if version not in range(1, (latest := VERSIONS[kind]) + 1):
            raise SpmdError(f"{path} has format version {version!r}, and this release reads up to {latest}; upgrade it")
        yield content
    except OSError as error:
        raise SpmdError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the entry {error} is missing" if isinstance(error, KeyError) else error
        raise SpmdError(f"the {kind} {path} is damaged: {cause}") from None
