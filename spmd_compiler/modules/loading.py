"""Reads only this rank's shards from safetensors files or a distributed checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spmd_compiler.errors import SpmdError
from spmd_compiler.local.shards import held_positions
from spmd_compiler.mesh import Placed
from spmd_compiler.modules.names import names_by_tensor
from spmd_compiler.options import suggestion


class Checkpoint:
    """`keys` says under which name each of a module's tensors is stored. Opening reads no data."""

    def __init__(self, path: str | os.PathLike, module: nn.Module) -> None:
        self.path = Path(path).expanduser()
        self.files: dict[str, Path] = {}  # by key; empty for a distributed checkpoint
        shapes = self._distributed_shapes() if (self.path / ".metadata").is_file() else self._safetensors_shapes()
        base = getattr(module, "base_model_prefix", "") + "."  # Hugging Face saves a model with or without its head
        self.keys: dict[Tensor, str] = {}
        for x, names in names_by_tensor(module).items():
            spellings = (key for name in names for key in (name, "model." + name, base + name, name.removeprefix(base)))
            if key := next((key for key in spellings if key in shapes), None):
                if shapes[key] != list(x.shape):
                    raise SpmdError(
                        f"{key} has the shape {shapes[key]} in {self.path}, but {list(x.shape)} in the model"
                    )
                self.keys[x] = key
            elif x.is_meta and isinstance(x, nn.Parameter):
                raise SpmdError(f"{self.path} has no tensor for {names[0]}{suggestion(names[0], list(shapes))}")
        if not self.keys:
            raise SpmdError(f"{self.path} holds none of this model's tensors")

    def read(self, shards: Mapping[Tensor, DTensor]) -> None:
        if not self.files:
            state = {self.keys[x]: shard for x, shard in shards.items()}
            return dcp.load(state, checkpoint_id=self.path, no_dist=True)
        for x, shard in shards.items():
            if shard.to_local().numel():
                self._read_safetensor(self.keys[x], shard)

    def _distributed_shapes(self) -> dict[str, list[int]]:
        entries = dcp.FileSystemReader(self.path).read_metadata().state_dict_metadata
        return {key: list(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}

    def _safetensors_shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = {}
        for file in [self.path] if self.path.is_file() else sorted(self.path.glob("[!.]*.safetensors")):
            try:
                with safetensors.safe_open(file, "pt") as tensors:
                    found = {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
            except safetensors.SafetensorError as error:
                raise SpmdError(f"{file} is damaged, or is not a safetensors file: {error}") from None
            if twice := sorted(found.keys() & shapes.keys()):
                raise SpmdError(f"both {self.files[twice[0]]} and {file} hold {twice[0]}; name the file to read")
            shapes |= found
            self.files |= dict.fromkeys(found, file)
        if not shapes:
            raise SpmdError(f"there is no safetensors file and no distributed checkpoint at {self.path}")
        return shapes

    def _read_safetensor(self, key: str, shard: DTensor) -> None:
        positions = [held_positions(extent, dim, Placed.of(shard)) for dim, extent in enumerate(shard.shape)]
        # Opened anew for each tensor, since the pages of a mapped file stay resident until it is closed.
        with safetensors.safe_open(self.files[key], "pt") as tensors:
            block = tensors.get_slice(key)[(*(slice(held[0], held[-1] + 1) for held in positions), ...)]
            for dim, held in enumerate(positions):
                if len(held) < block.shape[dim]:
                    block = block.index_select(dim, torch.tensor(held) - held[0])
            shard.to_local().copy_(block)
