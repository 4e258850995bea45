"""Matches a module's tensors with stored ones, for `weights=`. Neither side may have any left over unnoticed."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm

from spmd_compiler.api.tensor_files import DistributedTensors, TensorFiles, open_tensors
from spmd_compiler.api.tensors import empty, have_equal_shards
from spmd_compiler.base.errors import LIBRARIES, SpmdError
from spmd_compiler.base.options import suggestion
from spmd_compiler.modules import adapters
from spmd_compiler.modules.names import is_hugging_face, names_by_tensor, owner_of, uncompiled
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.stages import is_elsewhere
lazy from spmd_compiler.api import conversions, hub

# Constants that older releases of Hugging Face's models stored, and that are now computed.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"(attn|attention)\.(masked_)?bias$", r"\.causal_mask$")
_ADDED = ("", "model.")  # `save` puts a part's name before its keys


class Weights:
    """`keys` says under which names each of a module's tensors is stored. Opening reads no data."""

    def __init__(self, path: str | os.PathLike, module: nn.Module) -> None:
        self.path = Path(path).expanduser()
        module = getattr(module, "_orig_mod", module)
        self.module = adapters.base_model(module)
        if isinstance(path, str) and is_hugging_face(self.module) and not self.path.exists() and hub.is_name(path):
            self.path = hub.download(path)
        self.source: Any = open_tensors(self.path)
        self.places = names_by_tensor(self.module)
        self.names = adapters.names_without_adapters(self.module)
        if self.names != (own := names_by_tensor(module)) and self._holds_adapters(own):
            self.module, self.places, self.names = module, own, own
        elif is_hugging_face(self.module) and isinstance(self.source, TensorFiles):
            self.source = conversions.Converted(self.source, self.module, self.names)
        base = getattr(self.module, "base_model_prefix", "") + "."  # a model is saved with or without its head
        self.base = base if hasattr(self.module, base[:-1]) else ""
        spellings = [(added, dropped) for added in (*_ADDED, base, "model." + base) for dropped in ("", self.base)]
        self.added, self.dropped = max(spellings, key=lambda spelling: len(self._match(*spelling)))
        self.keys = self._match(self.added, self.dropped)
        if not self.keys:
            raise SpmdError(f"{self.path} holds none of this model's tensors")
        for x, keys in self.keys.items():
            for key in keys:
                self._check_entry(key, x)
        self._check_missing()
        self._check_unused()

    def read(self, shards: Mapping[Tensor, DTensor]) -> None:
        total = sum(x.numel() for x in shards)
        with tqdm(desc="Loading weights", total=total, unit="", unit_scale=True, disable=dist.get_rank() > 0) as bar:
            for x, shard in shards.items():
                if not is_elsewhere(shard.device_mesh):
                    self._read(self.keys[x], shard)
                bar.update(x.numel())

    def _read(self, keys: list[str], shard: DTensor) -> None:
        first, *others = keys
        self.source.read({first: shard})
        for key in others:
            twin = empty(shard.shape, shard.dtype, Placed.of(shard))
            self.source.read({key: twin})
            if not have_equal_shards(shard, twin):
                raise SpmdError(f"{first} and {key} differ in {self.path}, but are tied in the model. Untie them.")

    def _holds_adapters(self, names: Mapping[Tensor, list[str]]) -> bool:
        """Whether the weights are those of the model as it is, and not those of the model that it adapts."""
        spellings = (
            added + uncompiled(each[0]) for x, each in names.items() if x not in self.names for added in _ADDED
        )
        return any(key in self.source.entries for key in spellings)

    def _match(self, added: str, dropped: str) -> dict[Tensor, list[str]]:
        matches = {}
        for x, names in self.names.items():
            spelled = (added + uncompiled(name).removeprefix(dropped) for name in names)
            if keys := [key for key in spelled if key in self.source.entries]:
                matches[x] = keys
        return matches

    def _check_entry(self, key: str, x: Tensor) -> None:
        entry = self.source.entries[key]
        if entry.is_integer and isinstance(x, nn.Parameter) and x.is_floating_point():
            raise SpmdError(f"{key} is quantised to integers in {self.path}. Use weights that are not, or float8 ones.")
        if entry.shape != list(x.shape):
            raise SpmdError(f"{key} has the shape {entry.shape} in {self.path}, but {list(x.shape)} in the model")

    def _check_missing(self) -> None:
        on_meta = any(x.is_meta for x in self.module.parameters())
        heads = []
        for x, names in self.names.items():
            is_new_layer = on_meta and not x.is_meta
            if x in self.keys or is_new_layer or self._is_optional(x):
                continue
            if x.is_meta or not self._may_be_new_head(x):
                nearest = suggestion(names[0], list(self.source.entries)) or "."
                raise SpmdError(
                    f"{self.path} has no tensor for {names[0]}{nearest} (To add a new layer, build the "
                    "model on the meta device and that layer off it. Register a computed buffer as not persistent.)"
                )
            heads.append(names[0])
        if heads:
            _warn(f"{self.path} has no tensors for these, which keep their initial values", heads)

    def _is_optional(self, x: Tensor) -> bool:
        name = self.names[x][0]
        attribute = name.rpartition(".")[2]
        is_computed = attribute in owner_of(self.module, self.places[x][0])._non_persistent_buffers_set
        is_waived = _matches(name, getattr(self.module, "_keys_to_ignore_on_load_missing", None))
        if isinstance(x, nn.Parameter):
            return is_waived and not x.is_meta
        return is_computed or is_waived or attribute == "num_batches_tracked"

    def _may_be_new_head(self, x: Tensor) -> bool:
        """The head of a language model is new only beside a checkpoint that has no head at all."""
        if self.names[x][0].startswith(self.base):
            return False
        head = self.module.get_output_embeddings()
        return bool(self.dropped) or head is None or x not in set(head.parameters())

    def _check_unused(self) -> None:
        used = {key for keys in self.keys.values() for key in keys}
        waived = [*_OBSOLETE, *(getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or ())]
        unused = [key for key in self.source.entries if key not in used and not _matches(key, waived)]
        if isinstance(self.source, DistributedTensors):  # the others are an optimizer's, say
            unused = [key for key in unused if key.startswith(self.added)]
        for key in unused:
            if key.startswith(self.added) and self._would_change_the_model(self.dropped + key.removeprefix(self.added)):
                raise SpmdError(
                    f"{self.path} holds {key}, for which the model has no place. "
                    "Build the model with the configuration that the weights were saved with."
                )
        if unused:
            _warn(f"the model has no use for these tensors in {self.path}", unused)

    def _would_change_the_model(self, name: str) -> bool:
        """It belongs to a layer that the model has, or to the inside of its trunk. A whole head may be left out."""
        modules = {uncompiled(path + "."): each for path, each in self.module.named_modules(remove_duplicate=False)}
        path = max((path for path in modules if name.startswith(path)), key=len, default="")
        owner = modules[path] if path else self.module
        is_inside_trunk = path.startswith(self.base) and path != self.base
        return "." not in name.removeprefix(path) or is_inside_trunk or isinstance(owner, nn.Sequential | nn.ModuleList)


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _warn(message: str, names: list[str]) -> None:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    warnings.warn(f"{message}: {', '.join(names[:4])}{more}", skip_file_prefixes=LIBRARIES, stacklevel=2)
