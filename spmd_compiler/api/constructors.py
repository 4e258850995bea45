"""Notices initialisation that was lost on the meta device, and that `reset_parameters` would not repeat.

A meta tensor keeps no values, but it counts the writes to it. That count is compared with a rehearsal's. The few kinds
of write that are not counted are looked for in the constructor's code.
"""

import contextlib
import copy
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from spmd_compiler.api.initialization import reset_parameters
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import is_hugging_face, names_by_tensor, owner_of, substituted

_REPEATED = ("reset_parameters", "_reset_parameters", "_init_weights")
_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "sparse_", "dirac_"}
_WRITES = {"zero_", "fill_", "normal_", "uniform_", "copy_", "mul_", "div_", "add_", "sub_", "clamp_"}
_WRITES |= {name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")}

_REMEDY = (
    "The meta device kept no values, and distribute cannot repeat that. Move the initialisation into a method "
    "reset_parameters(), which runs after those of the module's children, or pass distribute an `initialize` function."
)


def require_repeatable(module: nn.Module, blank: Collection[Tensor]) -> None:
    """`blank` are the tensors that are about to get the default initialisation."""
    expected = _expected_writes(module)
    for x, (name, *_) in names_by_tensor(module).items():
        if x in blank and name in expected:
            if x._version > expected[name]:
                raise SpmdError(f"{name} was written to outside any reset_parameters(). {_REMEDY}")
            if x._version == 0 and expected[name] and _has_untouched_sibling(module, name, expected):
                raise SpmdError(f"{name} or its neighbour was changed after its layer was made. {_REMEDY}")
    for each in module.modules():
        if (method := _uncounted_writer(type(each))) and any(x in blank for x in each.parameters()):
            raise SpmdError(f"{type(each).__name__}.{method} initialises tensors. {_REMEDY}")


def _has_untouched_sibling(module: nn.Module, name: str, expected: dict[str, int]) -> bool:
    """Copying or moving one of torch's layers clears all of its counts. Replacing a parameter clears only one."""
    owner = owner_of(module, name)
    siblings = owner.named_parameters(name.rpartition(".")[0], recurse=False)
    return type(owner).__module__.startswith("torch.") and any(0 < x._version == expected.get(n) for n, x in siblings)


def _expected_writes(module: nn.Module) -> dict[str, int]:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        expected = _rehearsed_writes(module, "")
        for prefix, model in _hugging_face_models(module, ""):
            for path, layer in model.named_modules():  # for those that were added later, such as adapters
                if hasattr(layer, "reset_parameters") and not any(layer.children()):
                    expected |= _rehearsed_writes(layer, f"{prefix}{path}.")
            expected |= {prefix + name: count for name, count in _writes_of_a_twin(model)}
    return expected


def _rehearsed_writes(module: nn.Module, prefix: str) -> dict[str, int]:
    with substituted(module, lambda x: torch.empty(x.shape, dtype=x.dtype)), torch.no_grad():
        try:
            reset_parameters(module)
        except Exception:  # it needs values, so no constructor ran it on the meta device, and counts say nothing
            return {}
        return {prefix + name: x._version for x, names in names_by_tensor(module).items() for name in names}


def _hugging_face_models(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones whose constructors left out `_init_weights`, as they do under `torch.device("meta")`."""
    if not is_hugging_face(module):
        for name, child in module.named_children():
            yield from _hugging_face_models(child, f"{prefix}{name}.")
    elif not getattr(module, "_is_hf_initialized", False):
        yield prefix, module


def _writes_of_a_twin(model: Any) -> Iterator[tuple[str, int]]:
    own = model.state_dict()
    with contextlib.suppress(Exception):  # a subclass may take more than a configuration
        for name, x in type(model)(copy.deepcopy(model.config)).state_dict(keep_vars=True).items():
            if name in own and own[name].shape == x.shape:
                yield name, x._version


def _uncounted_writer(cls: type) -> str | None:
    """The constructor, or a method that it names, if it writes through `.data` or with what skips meta tensors."""
    if cls.__module__.startswith(("torch.", "transformers.")) or any(hasattr(cls, name) for name in _REPEATED):
        return None
    methods = ["__init__"]
    for method in methods:
        functions = [vars(base).get(method) for base in cls.__mro__ if not base.__module__.startswith("torch.")]
        used = {name for each in functions if inspect.isfunction(each) for name in each.__code__.co_names}
        if used & _SKIPPED_ON_META or ("data" in used and used & _WRITES):
            return method
        methods += sorted(used.difference(methods))
    return None
