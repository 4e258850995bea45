"""Traces only the first of alike layers.

Layers are alike if the guards that tracing has put on the first hold for the others too. Those guards are built once,
and then asked of each layer: while tracing, and on every later call.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import LocalSource
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.nn_module import record_nn_module_stack
from torch._guards import ChainedSource, Guard, Source

from spmd_compiler.capture import guards
from spmd_compiler.capture.naming import evaluator, rerooter
from spmd_compiler.capture.recordings import (
    Arguments,
    Recorder,
    Recording,
    Variable,
    changed_objects,
    kind_of,
    ledger_of,
    may_repeat,
)

FEWEST_OPS = 16  # tracing fewer is quicker than finding that they repeat
MOST_RECORDINGS = 8  # of one class, failures included


def call_module(stock: Callable[..., Any], module: Variable, tx: Any, args: list, kwargs: dict) -> Variable:
    if not (module.source and _is_in_a_list(module.source) and may_repeat(tx)):
        return stock(module, tx, args, kwargs)
    given, known = (list(args), dict(kwargs)), ledger_of(tx.output).known.setdefault(type(module.value), [])
    known[:] = [layer for layer in known if not layer or layer.recording.is_current(tx)]
    arguments = Arguments(tx, given)
    for layer in filter(None, known):
        if layer.recording.arguments.key == arguments.key and (result := layer.repeat(tx, module, arguments)):
            return result[0]
    if len(known) >= MOST_RECORDINGS:
        return stock(module, tx, args, kwargs)
    recorder = Recorder(tx)
    result = stock(module, tx, args, kwargs)
    known.append(_Layer.of(tx, module, recorder, given, result))
    return result


def _is_in_a_list(source: Source) -> bool:
    """As in a ModuleList, ModuleDict or Sequential, whose members are numbered."""
    while isinstance(source, ChainedSource) and source.base.name == source.name:
        source = source.base
    index = getattr(source, "index", "")
    return isinstance(index, Source | int) or str(index).rpartition("_")[2].isdigit()


@dataclasses.dataclass
class _Layer:
    source: Source
    recording: Recording
    tensors: dict[Source, Variable]
    aliases: dict[Source, Source]  # objects that were first found by another way, and are guarded there
    guarded: list[Guard]
    ordered: list[Source]  # dicts whose order was read

    @staticmethod
    def of(tx: Any, module: Variable, recorder: Recorder, given: Any, result: Variable) -> _Layer | None:
        output, name = tx.output, module.source.name
        is_inside = rerooter(module.source, module.source)
        built = {s: x.unwrap() for s, x in ledger_of(output).built.items() if name in s.name and is_inside(s)}
        built = {s: x for s, x in built.items() if not isinstance(x, torch._dynamo.variables.LazyVariableTracker)}
        on_tensors = tuple(source.name for source, x in built.items() if x.is_tensor())

        def is_on_a_tensor(source: Any) -> bool:
            return source.name in on_tensors or (isinstance(source, ChainedSource) and is_on_a_tensor(source.base))

        tensors = {s: x for s, x in built.items() if x.is_tensor() and not is_on_a_tensor(s.base)}
        if not (recording := recorder.finish(given, result, list(tensors.values()), FEWEST_OPS)):
            return None
        # The function's own argument may also have been read as a global, and a number of the layer's may be symbolic.
        if any(x.source and _has_other_sources(tx, x) for x in recording.arguments.tensors):
            return None
        if any(x.source and is_inside(x.source) for x in output.side_effects.store_attr_mutations if not x.is_tensor()):
            return None  # even what it sets to the value that it had
        known = {x.as_proxy().node for x in tensors.values()}
        sources = [getattr(node.meta.get("grapharg"), "source", None) for node in recording.inputs if node not in known]
        if any(source and is_inside(source) for source in sources):
            return None
        aliases = {s: x.source for s, x in built.items() if x.source and x.source.name != s.name and s not in tensors}
        guarded = [
            guard
            for guard in output.guards
            if name in guard.name and is_inside(guard.originating_source)
            if guard.create_fn_name() != "DUPLICATE_INPUT" and not is_on_a_tensor(guard.originating_source)
        ]
        ordered = list(filter(is_inside, output.guard_on_key_order))
        aliases = {source: other for source, other in aliases.items() if not is_on_a_tensor(source)}
        return _Layer(module.source, recording, tensors, aliases, guarded, ordered)

    def repeat(self, tx: Any, module: Variable, arguments: Arguments) -> tuple[Variable] | None:
        reroot: Any = rerooter(self.source, module.source)
        value = evaluator(tx)
        if "holds" not in vars(self):
            self.holds = self._guard(tx.output.root_tx.f_globals, value)
        if not self.holds(module.value):
            return None
        aliases = {reroot(source): reroot(other) or other for source, other in self.aliases.items()}
        sources = {reroot(source): x for source, x in self.tensors.items()}
        try:
            if any(value(source) is not value(other) for source, other in aliases.items()):
                return None
            tensors = [VariableTracker.build(tx, value(source), source).realize() for source in sources]
            if pending := _changed_objects(tx):  # the guards have seen them as they were
                read = [guard.originating_source for guard in self.guarded]
                if any(id(value(source)) in pending for source in (*read, *map(reroot, read))):
                    return None
        except AttributeError, LookupError, NameError, TypeError:
            return None
        pairs = list(zip(sources.values(), tensors, strict=True))
        if not all(new.is_tensor() and kind_of(new) == kind_of(old) for old, new in pairs):
            return None
        pairs += zip(self.recording.arguments.tensors, arguments.tensors, strict=True)
        with record_nn_module_stack(str(id(module.value)), module.get_nn_module_stack_source(), tx, module.value):
            if (result := self.recording.repeat(tx, pairs)) is None:
                return None
        guards.require(module.source, self.holds, f"is like {self.source.name}")
        for source, other in aliases.items():
            is_same = functools.partial(dynamo_guards.GuardBuilder.DUPLICATE_INPUT, source_b=other)
            dynamo_guards.install_guard(source.make_guard(is_same))
        return (result,)

    def _guard(self, global_scope: dict[str, Any], value: Callable[[Source], Any]) -> Callable[[Any], bool]:
        reroot: Any = rerooter(self.source, LocalSource("layer"))
        manager, kept = dynamo_guards.GuardManagerWrapper(), []

        def identity(x: Any, _: str) -> int:
            kept.append(x)  # so that nothing else gets its address
            return id(x)

        graph = types.SimpleNamespace(guard_on_key_order=list(map(reroot, self.ordered)), export=False)
        owner = types.SimpleNamespace(output_graph=graph, used_builtin_vars=set())
        code = (lambda layer: None).__code__
        try:
            scope = {"layer": value(self.source)}
            builder = dynamo_guards.GuardBuilder(
                code, identity, lambda x: x.name, lambda _: None, scope, global_scope, manager, owner
            )
            for guard in sorted(self.guarded, key=Guard.sort_key):
                guard.create_fn(builder, Guard(reroot(guard.originating_source), guard.create_fn))
        except Exception:  # a kind of guard that needs more of its frame
            return lambda _: False
        return lambda layer, _kept=kept: manager.root.check({"layer": layer})  # type: ignore[misc]


def _has_other_sources(tx: Any, x: Variable) -> bool:
    return sum(other is x for other in ledger_of(tx.output).built.values()) > 1


def _changed_objects(tx: Any) -> set[int]:
    changed = set(map(id, changed_objects(tx)))
    tracked = tx.output.side_effects.id_to_variable.items() if changed else ()
    return {address for address, x in tracked if id(x) in changed}
