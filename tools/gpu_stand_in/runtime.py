"""Builds `runtime.c`, and hears from it. This file must not import torch, which is to find the library loaded."""

import ctypes
import importlib.metadata
import subprocess
from collections.abc import Callable
from pathlib import Path

LIBRARY = "libcuda.so.1"

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_listeners = []  # C holds only their addresses


def build(folder: Path) -> Path:
    """The headers must be those of torch's runtime. Triton has the few that its wheel leaves out."""
    headers = [
        importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"),
        importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/include"),
    ]
    source, library = Path(__file__).with_suffix(".c"), folder / LIBRARY
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{each}" for each in headers)]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


def listen(name: str, listener: Callable[[int | None], None]) -> None:
    """`name` is one of the library's function pointers. The listener gets an event's handle."""
    _listeners.append(_Listener(listener))
    ctypes.c_void_p.in_dll(ctypes.CDLL(LIBRARY), name).value = ctypes.cast(_listeners[-1], ctypes.c_void_p).value
