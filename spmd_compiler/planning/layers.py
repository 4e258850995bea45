"""Finds a model's repeated layers, so that one can be traced for all."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from torch import nn

Layers = dict[str, list[str]]  # the name of a layer that is traced, and those of all the layers that it stands for


def find_layers(module: nn.Module, pins: Mapping[str, Any]) -> Layers:
    """The outermost members of lists that have the same structure, the same pins and no parameter in common."""
    uses = collections.Counter(x for _, x in module.named_parameters(remove_duplicate=False))

    def signature(name: str, layer: nn.Module) -> Any:
        tensors = tuple(
            (key, x.shape, x.dtype, x.requires_grad, pins.get(f"{name}.{key}"), uses[x] > 1 and name)
            for key, x in layer.named_parameters()
        )
        return tensors, tuple(type(each) for each in layer.modules())

    def search(prefix: str, parent: nn.Module) -> Iterator[list[str]]:
        alike = collections.defaultdict(list)
        for key, child in parent.named_children():
            is_layer = (
                isinstance(parent, nn.ModuleList | nn.Sequential) and [*child.children()] and [*child.parameters()]
            )
            alike[signature(prefix + key, child) if is_layer else key].append(prefix + key)
        for names in alike.values():
            yield from [names] if len(names) > 1 else search(f"{names[0]}.", module.get_submodule(names[0]))

    return {names[0]: names for names in search("", module)}


def unfolded(layers: Layers, shortest_folded: float) -> Layers:
    """Each layer of a group that is shorter than this stands for itself."""
    groups = [[names] if len(names) >= shortest_folded else [[name] for name in names] for names in layers.values()]
    return {names[0]: names for each in groups for names in each}


@contextlib.contextmanager
def folded(module: nn.Module, layers: Layers) -> Iterator[None]:
    """Within the block, the module lacks the layers that another stands for."""
    dropped = collections.defaultdict(set)
    for names in layers.values():
        for name in names[1:]:
            parent, _, key = name.rpartition(".")
            dropped[module.get_submodule(parent)].add(key)
    with contextlib.ExitStack() as stack:
        for owner, keys in dropped.items():
            kept = {key: child for key, child in owner._modules.items() if key not in keys}
            stack.enter_context(mock.patch.dict(vars(owner), _modules=kept))
        yield
