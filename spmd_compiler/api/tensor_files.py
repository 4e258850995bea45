"""Reads only this rank's shards from files of weights or a distributed checkpoint. Opening reads no data."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd_compiler.api.checkpoints import METADATA, Checkpoint, explained
from spmd_compiler.api.tensors import Positions, block_at, positions_of
from spmd_compiler.base.errors import SpmdError

_INDEX = ".safetensors.index.json"
SINGLE = "model.safetensors"
USUAL_FILES = (SINGLE, f"model{_INDEX}", "pytorch_model.bin", "pytorch_model.bin.index.json")  # the best first
_SCALES = ("_scale_inv", "_scale")  # after the key of a float8 weight. Despite the names, both multiply it.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale")  # of no use to weights in full precision


@dataclasses.dataclass(frozen=True)
class Entry:
    shape: list[int]
    is_integer: bool


def open_tensors(path: Path) -> TensorFiles | DistributedTensors:
    return DistributedTensors(path) if (path / METADATA).is_file() else TensorFiles(path)


class DistributedTensors:
    def __init__(self, path: Path) -> None:
        self.checkpoint = Checkpoint(path)
        self.entries = {
            key: Entry(list(x.shape), not (x.is_floating_point() or x.is_complex()))
            for key, x in self.checkpoint.tensors.items()
        }

    def read(self, shards: Mapping[str, DTensor]) -> None:
        self.checkpoint.read(shards)


class TensorFiles:
    """Safetensors, or the pickles that came before them. A float8 weight and its scales count as one entry."""

    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent
        self.files: dict[str, Path] = {}
        self.entries: dict[str, Entry] = {}
        self._unpickled = functools.lru_cache(maxsize=1)(_unpickled)
        dtypes = {}
        for file, listed in _files(path).items():
            for key, (shape, dtype) in (self._pickle_header if _is_pickle(file) else _header)(file, listed).items():
                if key in self.files:
                    raise SpmdError(f"both {self.files[key]} and {file} hold {key}; name the file to read")
                self.files[key] = file
                self.entries[key] = Entry(shape, dtype.startswith(("I", "U", "BOOL")))
                dtypes[key] = dtype
        if not self.entries:
            raise SpmdError(f"there is no safetensors file and no distributed checkpoint at {path}")
        self.scales = {
            key: key + ending
            for key, dtype in dtypes.items()
            for ending in _SCALES
            if dtype.startswith("F8") and dtypes.get(key + ending) in ("F32", "F16", "BF16")
        }
        for key, scale in self.scales.items():
            for used in (scale, *(key.removesuffix("weight") + name for name in _ACTIVATION_SCALES)):
                self.entries.pop(used, None)

    def read(self, shards: Mapping[str, DTensor]) -> None:
        for key, shard in shards.items():
            if shard.to_local().numel():
                shard.to_local().copy_(self.block(key, shard.dtype, positions_of(shard)))

    def block(self, key: str, dtype: torch.dtype, positions: Positions | None = None) -> Tensor:
        """By default, the whole tensor."""
        positions = list(map(range, self.entries[key].shape)) if positions is None else positions
        with self._opened(key) as stored:
            block = block_at(stored, positions)
        if key not in self.scales:
            return block.to(dtype)
        if dtype.itemsize == 1:
            raise SpmdError(f"{key} has scales, which {dtype} cannot take in. Use a wider dtype.")
        return (block.float() * self._scales_at(key, positions)).to(dtype)

    @contextlib.contextmanager
    def _opened(self, key: str) -> Iterator[Any]:
        """Anew for each tensor, since the pages of a mapped file stay resident until it is closed."""
        if _is_pickle(self.files[key]):
            yield self._unpickled(self.files[key])[key]
        else:
            with safetensors.safe_open(self.files[key], "pt") as tensors:
                yield tensors.get_slice(key)

    def _pickle_header(self, file: Path, listed: Sequence[str] | None) -> dict[str, tuple[list[int], str]]:
        """It tells only integers from other numbers."""
        with explained(f"read {file}"):
            tensors = self._unpickled(file)
            found = {key: tensors[key] for key in listed or tensors}
            return {key: (list(x.shape), "F" if x.is_floating_point() else "I") for key, x in found.items()}

    def _scales_at(self, key: str, positions: Positions) -> Tensor:
        """There is one scale for the tensor, or one for each row, or one for each block."""
        with self._opened(self.scales[key]) as stored:
            scales = stored[...].float()
        if scales.numel() == 1:
            return scales.reshape(())
        shape = self.entries[key].shape
        block = self._block_size(shape) or [
            extent if count == 1 else 1 for extent, count in zip(shape, scales.shape, strict=False)
        ]
        counts = [math.ceil(extent / size) for extent, size in zip(shape, block, strict=False)]
        if scales.ndim != len(shape) or list(scales.shape) != counts:
            raise SpmdError(
                f"cannot tell how the {list(scales.shape)} scales of the quantised {key} cover its shape {shape}. "
                f"The config.json in {self.folder} must give the weight_block_size."
            )
        for dim, (held, size) in enumerate(zip(positions, block, strict=True)):
            scales = scales.index_select(dim, torch.tensor(held, device="cpu") // size)
        return scales

    def _block_size(self, shape: list[int]) -> list[int] | None:
        file = self.folder / "config.json"
        quantization = _json(file).get("quantization_config") if file.is_file() else None
        size = (quantization or {}).get("weight_block_size")
        return [1] * (len(shape) - len(size)) + size if size else None


def _files(path: Path) -> dict[Path, list[str] | None]:
    """Each file to read, with the keys that an index lists for it."""
    if not path.is_dir():
        return indexed_files(path) if path.name.endswith(".index.json") else {path: None} if path.exists() else {}
    single, usual = path / SINGLE, path / f"model{_INDEX}"
    indexes = [usual] if usual.is_file() else sorted(path.glob(f"[!.]*{_INDEX}"))
    if len(indexes) > 1:
        raise SpmdError(f"{path} has both {indexes[0].name} and {indexes[1].name}; name the one to read")
    if indexes:
        files = indexed_files(indexes[0])
        if single in files or not single.is_file():
            return files
        if all(file.exists() for file in files):
            raise SpmdError(f"{path} has both {single.name} and {indexes[0].name}; name the one to read")
    if single.is_file() and (indexes or (path / "config.json").is_file()):  # what Hugging Face reads
        return {single: None}
    found = sorted(path.glob("[!.]*.safetensors"))
    if not found and (older := next((path / name for name in USUAL_FILES if (path / name).is_file()), None)):
        return _files(older)
    for file in found:
        if numbered := re.fullmatch(r"(.*-)\d+(-of-(\d+)\.safetensors)", file.name):
            count = sum(each.name.startswith(numbered[1]) and each.name.endswith(numbered[2]) for each in found)
            if count < int(numbered[3]):
                raise SpmdError(f"{path} has only {count} of the {int(numbered[3])} files of {file.name}")
    return dict.fromkeys(found)


def indexed_files(index: Path) -> dict[Path, list[str] | None]:
    table = _json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(name, str) for name in table.values()):
        raise SpmdError(f"{index} is damaged: it has no weight_map from keys to files")
    files: dict[Path, Any] = {}
    for key, name in table.items():
        files.setdefault(index.parent / name, []).append(key)
    return files


def _is_pickle(file: Path) -> bool:
    return file.suffix == ".bin"


def _unpickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def _header(file: Path, listed: Sequence[str] | None) -> dict[str, tuple[list[int], str]]:
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            slices = {key: tensors.get_slice(key) for key in listed or tensors.keys()}
            return {key: (each.get_shape(), each.get_dtype()) for key, each in slices.items()}
    except FileNotFoundError:
        raise SpmdError(f"{file} is missing; fetch it again") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise SpmdError(f"{file} is damaged, or is not a safetensors file: {error}") from None


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SpmdError(f"cannot read {file}: {error}") from None
