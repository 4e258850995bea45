"""A module's tensors, which tying can give several names each."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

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
        setattr(owner_of(module, name), name.rpartition(".")[2], x)


def owner_of(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(name.rpartition(".")[0])


def is_hugging_face(module: nn.Module) -> bool:
    """Asked of the class, since wrappers pass on the attributes of what they wrap."""
    return hasattr(type(module), "base_model_prefix")


def uncompiled(name: str) -> str:
    """Without the level that `torch.compile(module)` adds."""
    return name.replace("_orig_mod.", "")


@contextlib.contextmanager
def substituted(module: nn.Module, substitute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within the block, the module holds a substitute for each tensor. It then gets its own back, and no others."""
    names = names_by_tensor(module)
    tables = [(table, dict(table)) for each in module.modules() for table in (each._parameters, each._buffers)]
    try:
        for x, aliases in names.items():
            other = substitute(x)
            assign(module, aliases, nn.Parameter(other, x.requires_grad) if isinstance(x, nn.Parameter) else other)
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for x, aliases in names.items():  # a recurrent layer also keeps a list of its weights
            assign(module, aliases, x)
