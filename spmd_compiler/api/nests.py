"""Walks the containers that batches come in. pytree does not know a BatchEncoding, or a dataclass."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[str, Tensor], Any], value: Any, name: str) -> Any:
    """A copy of `value` in the same types. `function` also gets each tensor's path, which starts with `name`."""

    def mapped(path: Any, leaf: Any) -> Any:
        here = name + pytree.keystr(path)
        if isinstance(leaf, Tensor):
            return function(here, leaf)
        if isinstance(leaf, MutableMapping):
            result = copy.copy(leaf)
            result.update(map_tensors(function, dict(leaf), here))
            return result
        if isinstance(leaf, SimpleNamespace) or (dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)):
            record: Any = copy.copy(leaf)
            for field in list(vars(record)) if hasattr(record, "__dict__") else record.__slots__:
                object.__setattr__(record, field, map_tensors(function, getattr(leaf, field), f"{here}.{field}"))
            return record
        return leaf

    return pytree.tree_map_with_path(mapped, value)


def tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    map_tensors(tensors.setdefault, value, name)
    return tensors


def key_of(path: str) -> str:
    """The last key or attribute."""
    return path.rpartition("['")[2].removesuffix("']") if path.endswith("']") else path.rpartition(".")[2]
