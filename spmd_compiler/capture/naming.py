"""What the user calls the values that Dynamo has read."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import source as sources
from torch._dynamo.guards import _get_closure_vars
from torch._guards import ChainedSource, Source

from spmd_compiler.base.errors import LIBRARIES

_HIDDEN = {"_modules", "_parameters", "_buffers", "__dict__"}  # their items are reached as attributes


def path_of(source: Source) -> tuple[str, ...]:
    """For example `("optimizer", ".param_groups", "[0]", "['lr']")`."""
    match source:
        case sources.LocalSource(local_name=name) | sources.GlobalSource(global_name=name):
            return (name,)
        case sources.AttrSource(base=base, member=member) | sources.GenericAttrSource(base=base, member=member):
            owner = path_of(base)
            return (member,) if owner == ("function",) else (*owner, f".{member}")  # as `fresh_caller` names a module
        case sources.GradSource(base=base):
            return (*path_of(base), ".grad")
        case sources.GetItemSource() | sources.DictGetItemSource() | sources.DictSubclassGetItemSource():
            *path, last = path_of(source.base)
            key = source.index.index if isinstance(source.index, sources.ConstDictKeySource) else source.index
            if last.removeprefix(".") in _HIDDEN:
                return (*path, f".{key}" if path else str(key))
            return (str(key),) if (path, last) == ([], "kwargs") else (*path, last, f"[{key!r}]")
        case ChainedSource(base=base):
            return path_of(base)
    return (source.name,)


def evaluator(tx: Any) -> Callable[[Source], Any]:
    """Gives the real value at a source, as a guard would find it."""
    scope, values = {"G": tx.output.root_tx.f_globals, "L": tx.output.root_tx.f_locals}, dict[Source, Any]()
    helpers = dict(_get_closure_vars())
    return lambda source: source.get_value(scope, helpers, values)


def rerooter(old: Source, new: Source) -> Callable[[Source], Source | None]:
    """Moves sources from `old` to `new`. Gives None for a source that does not lead through `old`."""
    while isinstance(new, ChainedSource) and new.base.name == new.name:
        new = new.base

    @functools.cache
    def reroot(source: Any) -> Source | None:
        base = reroot(source.base) if isinstance(source, ChainedSource) and source.base else None
        if base is None:
            return new if source.name == old.name else None
        others = {name: reroot(x) or x for name, x in vars(source).items() if isinstance(x, Source)}
        return dataclasses.replace(source, **others)

    return reroot


def place_of(code: types.CodeType) -> str:
    name = code.co_name.partition("#")[0]  # `with_own_cache` numbers its copies
    return name if code.co_filename.startswith(LIBRARIES) else f"{name} ({code.co_filename}:{code.co_firstlineno})"
