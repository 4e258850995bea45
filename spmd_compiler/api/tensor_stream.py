"""Writes a safetensors file one tensor at a time. The library's own writer needs all of them in memory."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from spmd_compiler.api.tensors import as_bytes
from spmd_compiler.base.errors import SpmdError

_WORD = 8  # bytes: the size of the header's length, and the alignment of the data


class TensorStream:
    """`blanks` give the shapes and dtypes. The tensors may then come in any order."""

    def __init__(self, path: Path, blanks: Mapping[str, Tensor]) -> None:
        self.path = path
        self.awaited: dict[str, tuple[Tensor, int]] = {}
        entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
        end = 0
        for key, x in sorted(blanks.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
            self.awaited[key] = x, end
            entries[key] = {"dtype": _name_of(x.dtype), "shape": list(x.shape), "data_offsets": [end, end + x.nbytes]}
            end += x.nbytes
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % _WORD)
        self.start = path.write_bytes(len(header).to_bytes(_WORD, "little") + header)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        with self.path.open("r+b") as file:
            for key, x in tensors.items():
                blank, offset = self.awaited.pop(key, (None, 0))
                if blank is None or (blank.shape, blank.dtype) != (x.shape, x.dtype):
                    raise SpmdError(f"{key} does not convert to its stored form apart from the other tensors")
                file.seek(self.start + offset)
                file.write(as_bytes(x.cpu()).numpy())

    def finish(self) -> None:
        if self.awaited:
            raise SpmdError(f"{min(self.awaited)} does not convert to its stored form apart from the other tensors")


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"x": torch.empty(1, dtype=dtype, device="cpu")}))
    return entry["dtype"]
