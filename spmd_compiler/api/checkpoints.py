"""The folder that `save` writes: a torch distributed checkpoint that one rename replaces.

    .metadata                 torch's table of the tensors, which points into one of the folders below
    shards-<id>/*.distcp      the data of one save
    shards-<id>/format.json   the format's version, and a checksum of the table

A save fills a new folder of shards, and only then replaces `.metadata`. Nothing that the old table names is touched
before that, and whatever the present table does not name can go.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import re
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.api.tensors import cut
from spmd_compiler.base import stored
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.sharding.mesh import Placed, gathered

METADATA = ".metadata"
_FORMAT = "format.json"
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.*(metadata|format\.json)(\.tmp|\.\d+)?")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Whatever the block raises becomes an SpmdError. Torch wraps the ranks' errors in one that is no Exception."""
    try:
        yield
    except SpmdError:
        raise
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise SpmdError(f"cannot {action}: {_describe(cause)}, on rank {rank}") from cause
    except Exception as error:
        raise SpmdError(f"cannot {action}: {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    if "unexpected pos" in str(error):  # all that torch.save says when its stream refuses a write
        return "a file could not be written to its end; is the disk full?"
    return str(error) if isinstance(error, SpmdError) else f"{type(error).__name__}: {error}"


class Checkpoint:
    """Reads any distributed checkpoint, without communication. `shards` is None unless `save` wrote it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.action = f"read the checkpoint in {folder}, which may be damaged"
        if not (folder / METADATA).is_file():
            raise SpmdError(f"there is no checkpoint in {folder}")
        with explained(self.action):
            table = (folder / METADATA).read_bytes()
            self.metadata = pickle.loads(table)
            self.shards = _shards_of(self.metadata)
        if self.shards:
            with stored.reading(folder / self.shards / _FORMAT, "checkpoint") as content:
                if content["metadata_crc32"] != zlib.crc32(table):
                    raise ValueError(f"{METADATA} has changed since it was written")
        self.tensors: dict[str, Tensor] = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in self.metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def read(self, targets: Mapping[str, Tensor]) -> None:
        self._load({key: x for key, x in targets.items() if _is_one_block(x)})
        for key, x in targets.items():
            if not _is_one_block(x):
                whole = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                self._load({key: whole})
                x.to_local().copy_(cut(whole, Placed.of(x)).to_local())

    def read_objects(self, keys: list[str]) -> list[Any]:
        objects: dict[str, Any] = dict.fromkeys(keys)
        self._load(objects)
        return [objects[key] for key in keys]

    def _load(self, state: dict[str, Any]) -> None:
        reader = _Reader(self.folder, self.metadata, verifies=bool(self.shards))
        with explained(self.action), _without_a_group():
            dcp.load(state, storage_reader=reader, no_dist=True)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, metadata: dcp.Metadata, verifies: bool) -> None:
        super().__init__(folder)
        self.metadata = metadata
        self.verifies = verifies

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def _slice_file(self, file: IO[bytes], place: Any) -> IO[bytes]:
        """Each item is a zip archive with checksums, which `torch.load` does not look at."""
        if not self.verifies:
            return super()._slice_file(file, place)
        item = io.BytesIO(super()._slice_file(file, place).read())
        if not zipfile.is_zipfile(item) or zipfile.ZipFile(item).testzip():
            raise SpmdError(f"{place.relative_path} is cut short or has changed since it was written")
        item.seek(0)
        return item


def begin(folder: Path) -> Path:
    """Makes room for a save, and returns the folder for its shards."""
    if (folder / METADATA).exists() and not _shard_folders(folder):
        raise SpmdError(f"{folder} holds a checkpoint that save did not write. Save to another folder.")
    sweep(folder)
    shards = folder / f"shards-{uuid.uuid4().hex}"
    shards.mkdir(parents=True)
    return shards


def write(shards: Path, entries: dict[str, Any]) -> None:
    """Every rank calls this. Of an entry that several have, the first rank's is written."""
    blocks = {key: x if _is_one_block(x) else _in_blocks(x) for key, x in entries.items()}
    computed_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with _without_a_group():
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(blocks, storage_writer=dcp.FileSystemWriter(shards), planner=planner)
    finally:
        torch.serialization.set_crc32_options(computed_checksums)


def commit(shards: Path) -> None:
    metadata = dcp.FileSystemReader(shards).read_metadata()
    for name in {place.relative_path for place in metadata.storage_data.values()}:
        if not (shards / name).is_file():
            raise SpmdError(f"the first rank cannot see what the others wrote. All must reach {shards.parent}.")
    metadata.storage_data = {
        index: dataclasses.replace(place, relative_path=f"{shards.name}/{place.relative_path}")
        for index, place in metadata.storage_data.items()
    }
    metadata.storage_meta.checkpoint_id = None  # the folder may be moved
    table = pickle.dumps(metadata)
    stored.write(shards / _FORMAT, "checkpoint", {"metadata_crc32": zlib.crc32(table)})
    stored.write_bytes(shards / METADATA, table)
    flush(shards)
    (shards / METADATA).replace(shards.parent / METADATA)
    flush(shards.parent)


def sweep(folder: Path) -> None:
    """Deletes what earlier, failed and killed saves wrote, as far as it can."""
    with contextlib.suppress(SpmdError, OSError):
        current = Checkpoint(folder).shards if (folder / METADATA).exists() else None
        for shards in _shard_folders(folder):
            if shards.name != current:
                for file in shards.iterdir():
                    if _OWN_FILE.fullmatch(file.name):
                        file.unlink()
                if not any(shards.iterdir()):
                    shards.rmdir()


def _shard_folders(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if _SHARDS.fullmatch(each.name) and not each.is_symlink()]


def _shards_of(metadata: dcp.Metadata) -> str | None:
    names = (place.relative_path.partition("/")[0] for place in metadata.storage_data.values())
    return next(filter(_SHARDS.fullmatch, names), None)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(*[OSError] if path.is_dir() else []):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_one_block(x: Any) -> bool:
    """Torch's checkpoints take a shard for one block of the values, which a strided or partial one is not."""
    return not isinstance(x, DTensor) or all(type(p) in (Shard, Replicate) for p in x.placements)


def _in_blocks(x: DTensor) -> DTensor:
    placements = tuple(Shard(p.dim) if hasattr(p, "dim") else Replicate() for p in x.placements)
    return cut(gathered(x), Placed(x.device_mesh, placements)).clone()


def _without_a_group() -> warnings.catch_warnings:
    """Torch warns whenever a checkpoint is used by one process, which is meant here."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)
