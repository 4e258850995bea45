"""The kinds of thing that `save` and `load` take: how each gives its state, and how it takes a stored one."""

import copy
import enum
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import _pytree as pytree

from spmd_compiler.api.optimizers import parameters_of, place_of_state
from spmd_compiler.api.tensors import empty, have_equal_shards, local
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import names_by_tensor, uncompiled
from spmd_compiler.sharding.mesh import Placed


def as_parts(things: Mapping[str, Any]) -> list[Part]:
    """Modules first, since their errors explain the others'."""
    modules = [each for each in things.values() if isinstance(each, nn.Module)]
    names = {x: uncompiled(name) for each in reversed(modules) for name, x in each.named_parameters()}
    parts: list[Part] = []
    for name, thing in sorted(things.items()):
        if isinstance(thing, nn.Module):
            parts.append(ModulePart(name, thing))
        elif isinstance(thing, Optimizer):
            parts.append(OptimizerPart(name, thing, names))
        elif isinstance(thing, torch.Generator):
            parts.append(GeneratorPart(name, thing))
        elif hasattr(thing, "state_dict"):
            parts.append(Part(name, thing))
        else:
            parts.append(ValuePart(name, thing))
    return sorted(parts, key=lambda part: not isinstance(part, ModulePart))


class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, thing: Any) -> None:
        self.name = name
        self.thing = thing

    def state(self) -> Any:
        return self.thing.state_dict()

    def restore(self, state: Any) -> None:
        self.thing.load_state_dict(state)

    def can_fail(self) -> bool:
        """Whether `restore` may raise on a state that has passed the checks."""
        return True

    def backup(self) -> Any:
        return pytree.tree_map(lambda x: x.detach().clone() if isinstance(x, Tensor) else copy.copy(x), self.state())

    def description(self) -> Any:
        """Stored beside the state, for `check`."""
        return type(self.thing).__name__ if isinstance(self.thing, LRScheduler) else None

    def check(self, description: Any) -> None:
        if description != self.description():
            raise self.mismatch("its class", description, self.description())

    def check_state(self, state: Any) -> None:
        """`state` has been read, and nothing has been changed yet."""

    def is_shared(self, key: str, x: Tensor) -> bool:
        """Whether all ranks have this tensor in common. Any other is stored for each rank."""
        return isinstance(x, DTensor)

    def tensors(self, state: Any) -> dict[str, Tensor]:
        """By their keys in the checkpoint."""
        leaves, _ = pytree.tree_flatten_with_path(state)
        return {self._key(path): x for path, x in leaves if isinstance(x, Tensor)}

    def target(self, key: str, saved: Tensor, present: Tensor | None) -> Tensor:
        """A new tensor to read `saved` into, placed like the one that the part has there now."""
        if present is None or present.shape != saved.shape:
            if isinstance(present, DTensor):
                raise self.mismatch(key, list(saved.shape), list(present.shape))
            return torch.empty_like(saved, device="cpu")
        if isinstance(present, DTensor):
            return empty(saved.shape, saved.dtype, Placed.of(present).settled())
        return torch.empty_like(saved, device=present.device)

    def mismatch(self, what: str, saved: Any, present: Any) -> SpmdError:
        return SpmdError(
            f"the checkpoint is of another {self.name}: {what} is {saved} in it, and {present} here. "
            "Build it as it was when it was saved, or leave it out."
        )

    def _key(self, path: tuple) -> str:
        return ".".join([self.name, *(str(getattr(step, "key", getattr(step, "idx", step))) for step in path)])


class ModulePart(Part):
    def state(self) -> dict[str, Any]:
        state = {uncompiled(name): x for name, x in self.thing.state_dict().items()}
        if name := next((name for name, x in state.items() if isinstance(x, Tensor) and x.is_meta), None):
            raise SpmdError(f"{self.name}.{name} is on the meta device. Call distribute first.")
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        own = self.thing.state_dict()  # it carries the layers' versions
        own.update({name: state[uncompiled(name)] for name in own})
        self.thing.load_state_dict(own)

    def can_fail(self) -> bool:
        """Copying tensors that were checked cannot. Hooks and state of other kinds run the user's code."""
        modules = self.thing.modules()
        has_hooks = any(each._load_state_dict_pre_hooks or each._load_state_dict_post_hooks for each in modules)
        return has_hooks or not all(isinstance(x, Tensor) for x in self.state().values())

    def description(self) -> dict[str, Any]:
        return {name: list(x.shape) if isinstance(x, Tensor) else "present" for name, x in self.state().items()}

    def check(self, description: Any) -> None:
        own = self.description()
        if not isinstance(description, dict):
            raise self.mismatch("its class", "no module", "a module")
        for name in own | description:
            if own.get(name) != description.get(name):
                raise self.mismatch(name, description.get(name, "absent"), own.get(name, "absent"))

    def check_state(self, state: Mapping[str, Any]) -> None:
        for names in names_by_tensor(self.thing).values():
            tied = [name for name in map(uncompiled, names) if name in state]
            for name in tied[1:]:
                if not have_equal_shards(state[tied[0]], state[name]):
                    raise self.mismatch(name, f"apart from {tied[0]}", "tied to it")

    def is_shared(self, key: str, x: Tensor) -> bool:
        return x.layout == torch.strided


class OptimizerPart(Part):
    def __init__(self, name: str, thing: Optimizer, names: Mapping[Tensor, str]) -> None:
        super().__init__(name, thing)
        self.names = names
        self.parameters = parameters_of(thing)
        self.keeps_dtypes = True

    def restore(self, state: Any) -> None:
        with torch.optim.preserve_state_dtype_on_load(self.keeps_dtypes):
            super().restore(state)

    def backup(self) -> Any:
        """Loading replaces an optimizer's tensors, and does not write to them."""
        return self.state()

    def description(self) -> dict[str, Any]:
        return {
            "class": type(self.thing).__name__,
            "groups": [len(group["params"]) for group in self.thing.param_groups],
            "parameters": [(self.names.get(x), list(x.shape), str(x.dtype)) for x in self.parameters],
        }

    def check(self, description: Any) -> None:
        own = self.description()
        saved = description if isinstance(description, dict) else {}
        for entry, what in (("class", "its class"), ("groups", "the size of its groups")):
            if saved.get(entry) != own[entry]:
                raise self.mismatch(what, saved.get(entry), own[entry])
        for index, (then, now) in enumerate(zip(saved["parameters"], own["parameters"], strict=True)):
            (old_name, old_shape, old_dtype), (name, shape, dtype) = then, now
            if old_shape != shape or (old_name and name and old_name != name):  # a name needs the module as a part
                raise self.mismatch(f"parameter {index}", f"{old_name or ''}{old_shape}", f"{name or ''}{shape}")
            self.keeps_dtypes &= old_dtype == dtype

    def is_shared(self, key: str, x: Tensor) -> bool:
        return isinstance(x, DTensor) or (key.startswith(f"{self.name}.state.") and x.layout == torch.strided)

    def target(self, key: str, saved: Tensor, present: Tensor | None) -> Tensor:
        """State that does not exist yet is placed by its parameter."""
        entry = re.match(r"state\.(\d+)\.([^.]+)", key.removeprefix(f"{self.name}."))
        if present is not None or not entry:
            return super().target(key, saved, present)
        placed = place_of_state(entry[2], saved.shape, self.parameters[int(entry[1])])
        return empty(saved.shape, saved.dtype, placed) if placed else super().target(key, saved, None)


class GeneratorPart(Part):
    def state(self) -> Tensor:
        return self.thing.get_state()

    def restore(self, state: Tensor) -> None:
        self.thing.set_state(state)


class ValuePart(Part):
    """A number, a tensor or a nest of them. What can be changed in place is, and `thing` is the result."""

    def state(self) -> Any:
        return self.thing

    def restore(self, state: Any) -> None:
        self.thing = _updated(self.thing, state)


def _updated(present: Any, saved: Any) -> Any:
    if isinstance(present, Tensor) and isinstance(saved, Tensor) and local(present).shape == local(saved).shape:
        if isinstance(present, DTensor) and isinstance(saved, DTensor) and present.placements != saved.placements:
            return saved
        local(present.detach()).copy_(local(saved))
    elif isinstance(present, MutableMapping) and isinstance(saved, Mapping):
        entries = {key: _updated(present.get(key), value) for key, value in saved.items()}
        present.clear()
        present.update(entries)
    elif isinstance(present, list) and isinstance(saved, list):
        present[:] = [_updated(present[i] if i < len(present) else None, value) for i, value in enumerate(saved)]
    elif type(present) is type(saved) and _is_record(present):
        _updated(vars(present), dict(vars(saved)))
    else:
        return saved
    return present


def _is_record(x: Any) -> bool:
    """A dataclass or a namespace, say, and not something that all of its users share."""
    return hasattr(x, "__dict__") and not callable(x) and not isinstance(x, Tensor | enum.Enum)
