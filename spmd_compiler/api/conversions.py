"""Transformers renames, fuses and splits some tensors between a file and a model. This applies its own mapping.

Its conversions take whole tensors. They are first run on the meta device for the names and shapes, and later on the
data, one at a time.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from spmd_compiler.api.checkpoints import explained
from spmd_compiler.api.tensor_files import Entry, TensorFiles
from spmd_compiler.api.tensors import block_at, positions_of
from spmd_compiler.base.errors import SpmdError


@dataclasses.dataclass
class _Conversion:
    converter: Any
    first_name: str  # in the model, of the first tensor that it makes
    spelling: str  # the same with the file's prefix, which may have or lack the base model's
    keys: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # in the file, by the pattern that they match

    def run(self, model: Any, read: Callable[[str], Tensor], chosen: slice = slice(None)) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys[chosen]:
                converter.add_tensor(self.first_name, key, pattern, read(key))
        with explained(f"convert the stored tensors of {self.first_name}"):
            made = converter.convert(self.first_name, model=model, config=model.config)
        return {self._spelled(name): x[0] if isinstance(x, list) else x for name, x in made.items()}

    @property
    def stacks_experts(self) -> bool:
        """Whether each index of the result's first dim is made of stored tensors of its own."""
        first, *others = self.converter.operations
        joins_inside = all(type(op) is loading.Concatenate and op.dim > 0 for op in others)
        return type(first) is loading.MergeModulelist and first.dim == 0 and joins_inside

    def _spelled(self, name: str) -> str:
        if self.first_name.endswith(self.spelling):
            return name.removeprefix(self.first_name.removesuffix(self.spelling))
        return self.spelling.removesuffix(self.first_name) + name


class Converted:
    """Files, as if they held the tensors that `model` has. `names` are those tensors' names."""

    def __init__(self, files: TensorFiles, model: Any, names: Mapping[Tensor, list[str]]) -> None:
        self.files = files
        self.model = model
        self.entries: dict[str, Entry] = {}
        self.origins: dict[str, str | _Conversion] = {}
        state = {name: x for x, aliases in names.items() for name in aliases}
        for conversion in self._match(state):
            keys = [key for each in conversion.keys.values() for key in each]
            is_integer = any(files.entries[key].is_integer for key in keys)
            made = conversion.run(model, lambda key: torch.empty(files.entries[key].shape, device="meta"))
            for name, x in made.items():
                self._add(name, Entry(list(x.shape), is_integer), conversion)

    def read(self, shards: Mapping[str, DTensor]) -> None:
        for name, shard in shards.items():
            origin = self.origins[name]
            if isinstance(origin, str):
                self.files.read({origin: shard})
            elif shard.to_local().numel():
                self._convert(origin, name, shard)

    def _convert(self, conversion: _Conversion, name: str, shard: DTensor) -> None:
        run = functools.partial(conversion.run, self.model, functools.partial(self.files.block, dtype=shard.dtype))
        positions = positions_of(shard)
        if not conversion.stacks_experts:
            shard.to_local().copy_(block_at(run()[name], positions))
            return
        for expert, target in zip(positions[0], shard.to_local(), strict=True):
            target.copy_(block_at(run(slice(expert, expert + 1))[name][0], positions[1:]))

    def _match(self, state: Mapping[str, Tensor]) -> list[_Conversion]:
        """Enters the tensors that are at most renamed, and returns the conversions of the others."""
        mapping = get_model_conversion_mapping(self.model)
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        def in_model(spelling: str) -> str:
            return loading.rename_source_key(spelling, [], [], self.model.base_model_prefix, state)[0]

        conversions: dict[str, _Conversion] = {}
        for key in sorted(self.files.entries, key=loading.dot_natural_key):
            spelling, pattern = loading.rename_source_key(key, renamings, converters)
            if (name := in_model(spelling)) not in state:  # it is named as in the model already, or is left over
                self._add(key, self.files.entries[key], key)
            elif pattern is None:
                self._add(spelling, self.files.entries[key], key)
            else:
                conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, spelling))
                conversion.keys.setdefault(pattern, []).append(key)
        return list(conversions.values())

    def _add(self, name: str, entry: Entry, origin: str | _Conversion) -> None:
        if name in self.entries:
            raise SpmdError(f"{self.files.folder} holds {name} twice, under an old name and a new one")
        self.entries[name] = entry
        self.origins[name] = origin


type Group = tuple[list[str], Callable[[dict[str, Tensor]], dict[str, Tensor]]]


def stored_form(model: Any, blanks: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Group]]:
    """What is stored of `blanks`, which have no data. And groups of them, each with the function that converts it."""
    revert = functools.partial(loading.revert_weight_conversion, model)
    stored = revert(dict(blanks))
    renamed = {id(x): key for key, x in stored.items()}
    mapping = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    converters = [each.reverse_transform() for each in mapping[::-1] if isinstance(each, loading.WeightConverter)]
    groups: list[Group] = []
    converted: dict[str, list[str]] = {}
    for name, x in blanks.items():
        first_key, pattern = loading.apply_converters(name, converters)
        if pattern is None:
            groups.append(([name], functools.partial(_renamed, renamed[id(x)])))
        else:
            converted.setdefault(first_key, []).append(name)
    return stored, groups + [(names, revert) for names in converted.values()]


def _renamed(key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict.fromkeys([key], *tensors.values())
