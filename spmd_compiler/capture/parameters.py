"""torch's loops over all parameters, done directly. Traced bytecode by bytecode, they would take most of a start."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, UnspecializedParamBufferSource
from torch._dynamo.variables.base import ValueMutationNew, VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._guards import Source

from spmd_compiler.capture.recordings import Variable, changed_objects

_WALK = ("parameters", "named_parameters", "_named_members", "named_modules", "__getattribute__", "__hash__", "__eq__")


def parameters_of(tx: Any, module: Variable) -> Variable | None:
    """`module.parameters()`. None if a module walks in its own way, or the trace may have changed one."""
    if not module.source or changed_objects(tx):
        return None
    modules = list(_walk(module.value, module.source, set()))
    if not all(_is_stock(each) for each, _ in modules if each is not None):
        return None
    found = {}
    for each, source in modules:
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
        if each is None:
            continue
        own = UnspecializedParamBufferSource(source, "_parameters")
        for table in (own, AttrSource(source, "_modules")):
            install_guard(table.make_guard(GuardBuilder.DICT_KEYS_MATCH))
            tx.output.guard_on_key_order.add(table)
        for name, x in each._parameters.items():
            variable = VariableTracker.build(tx, x, DictGetItemSource(own, name)).realize()
            found[id(x)] = variable
    return variables.ListIteratorVariable(
        [x for x in found.values() if x.is_tensor()], mutation_type=ValueMutationNew()
    )


def _walk(module: Any, source: Source, ancestors: set[int]) -> Iterator[tuple[Any, Source]]:
    """A shared module is guarded in each of its places."""
    yield module, source
    for name, child in () if module is None or id(module) in ancestors else module._modules.items():
        yield from _walk(child, DictGetItemSource(AttrSource(source, "_modules"), name), ancestors | {id(module)})


def _is_stock(module: nn.Module) -> bool:
    has_stock_methods = all(getattr(type(module), name) is getattr(nn.Module, name) for name in _WALK)
    has_plain_tables = type(module._parameters) is type(module._modules) is dict
    return has_stock_methods and has_plain_tables and vars(module).keys().isdisjoint(_WALK)


def grouped(tx: Any, lists: Variable) -> Variable | None:
    """`_group_tensors_by_device_and_dtype([tensors])`, as clipping calls it."""
    tensors, *others = (each.unpack_var_sequence(tx) for each in lists.unpack_var_sequence(tx))
    if others or not all(x.is_tensor() for x in tensors):
        return None
    groups: dict[Any, tuple[list[list], list]] = {}
    for x in tensors:
        groups.setdefault((x.device, x.dtype), ([[]], []))[0][0].append(x)
    return SourcelessBuilder.create(tx, groups)
