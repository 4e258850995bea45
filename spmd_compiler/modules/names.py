"""A module's tensors, which tying can give several names each."""

import itertools

from torch import Tensor, nn


def names_by_tensor(module: nn.Module) -> dict[Tensor, list[str]]:
    """Parameters, then buffers."""
    names: dict[Tensor, list[str]] = {}
    for name, x in itertools.chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    ):
        names.setdefault(x, []).append(name)
    return names


def assign(module: nn.Module, names: list[str], x: Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, x)
