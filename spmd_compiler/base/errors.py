"""The one error type, and the user's line that it names."""

import re
import traceback

import torch
from torch import fx

LIBRARIES = (torch.__path__[0], __file__.removesuffix("base/errors.py"))  # frames in these are not the user's

_FRAME = re.compile(r'File "(.+?)", line (\d+)')


class SpmdError(RuntimeError):
    """A program, layout or option that cannot be run as given."""


def source_line(node: fx.Node) -> str:
    """The innermost `file:line` outside torch and this package that made `node`, or an empty string."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(LIBRARIES)] or frames
    return ":".join(users[-1]) if users else ""


def calling_line() -> str:
    """The same for the code that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((f"{file}:{line}" for file, line in frames if not file.startswith(LIBRARIES)), "")
