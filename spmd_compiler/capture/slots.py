"""A size that has changed in one of a list's batches becomes symbolic in all. Dynamo would recompile for each."""

import contextlib
import dataclasses
from typing import Any

from torch import Tensor
from torch._dynamo import pgo
from torch._dynamo.source import GetItemSource
from torch._guards import ChainedSource, Source

from spmd_compiler.capture.naming import evaluator, rerooter
from spmd_compiler.capture.recordings import ledger_of


def share_changes(tx: Any, source: Source, x: Tensor) -> None:
    known = pgo.get_code_state()[pgo.CodeId.make(tx.f_code, tx.closure)].automatic_dynamic
    sizes = known[source.name].size if source.name in known else None
    if not isinstance(sizes, tuple) or not (slot := _slot_of(source)):
        return
    first = rerooter(slot, dataclasses.replace(slot, index=0))(source)
    found = ledger_of(tx.output).known
    if (key := (first, x.ndim, x.dtype)) not in found:
        found[key] = [dim for other in _siblings(tx, source, slot) for dim in _changed(known, *other, x)]
    known[source.name].size = tuple(pgo.auto_dynamic if d in found[key] else size for d, size in enumerate(sizes))


def _slot_of(source: Source) -> GetItemSource | None:
    """The outermost place in a list or tuple that leads to `source`."""
    outer = _slot_of(source.base) if isinstance(source, ChainedSource) and source.base else None
    return outer or (source if type(source) is GetItemSource and type(source.index) is int else None)


def _siblings(tx: Any, source: Source, slot: GetItemSource) -> list[tuple[str, Any]]:
    found, value = [], evaluator(tx)
    with contextlib.suppress(AttributeError, LookupError, NameError, TypeError):  # the items are not alike
        for index in range(len(value(slot.base))):
            other: Any = rerooter(slot, dataclasses.replace(slot, index=index))(source)
            found.append((other.name, value(other)))
    return found


def _changed(known: dict[str, Any], name: str, other: Any, x: Tensor) -> list[int]:
    before = known[name].size if name in known else None
    if not (isinstance(other, Tensor) and isinstance(before, tuple) and (other.ndim, other.dtype) == (x.ndim, x.dtype)):
        return []
    return [dim for dim, (old, new) in enumerate(zip(before, other.shape, strict=False)) if old != new]
