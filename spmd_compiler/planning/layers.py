"""Finds a model's repeated layers, so that one can be traced for all."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from unittest import mock

from torch import nn

from spmd_compiler.ir.nodes import is_backward, operands
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops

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


def parted(layers: Layers, chosen: Collection[str]) -> Layers:
    """No layer stands both for chosen ones and for others."""
    groups = [list(part) for names in layers.values() for _, part in itertools.groupby(names, chosen.__contains__)]
    return {names[0]: names for names in groups}


@contextlib.contextmanager
def folded(module: nn.Module, layers: Layers) -> Iterator[None]:
    """Within the block, the module lacks the layers that another stands for, and that one has seams."""
    dropped = collections.defaultdict(set)
    for names in layers.values():
        for name in names[1:]:
            parent, _, key = name.rpartition(".")
            dropped[module.get_submodule(parent)].add(key)
    with contextlib.ExitStack() as stack:
        for owner, keys in dropped.items():
            kept = {key: child for key, child in owner._modules.items() if key not in keys}
            stack.enter_context(mock.patch.dict(vars(owner), _modules=kept))
        for name in (name for name, names in layers.items() if len(names) > 1):
            layer = module.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(_enter, name)))
            stack.enter_context(layer.register_forward_hook(functools.partial(_leave, name)))
        yield


def _enter(name: str, layer: nn.Module, args: tuple) -> tuple:
    return ops.seam(args[0], name, True), *args[1:]


def _leave(name: str, layer: nn.Module, args: tuple, output: Any) -> Any:
    result, *others = output if isinstance(output, tuple) else (output,)
    if (result.shape, result.dtype) != (args[0].shape, args[0].dtype):
        raise ValueError("a layer that stands for others must be able to feed itself")
    result = ops.seam(result, name, False)
    return (result, *others) if isinstance(output, tuple) else result


def weigh(program: Program, layers: Layers) -> None:
    """Notes how many layers each node stands for: those between two seams, and the update of their weights."""
    inside, was_backward = None, False
    for node in program.graph.nodes:
        notes = Notes(node)
        if was_backward and not is_backward(node):  # the first layer's input may need no gradient, and so no seam
            inside = None
        was_backward = is_backward(node)
        if node.target is ops.seam:
            notes.layer, inside = node.args[1], node.args[1] if node.args[2] else None
            node.meta.pop("recompute", None)
        elif node.op == "placeholder":
            weight = notes.name if notes.is_weight else notes.owner
            notes.layer = next((name for name in layers if weight and weight.startswith(f"{name}.")), None)
        elif inside:
            notes.layer = inside
        elif node.op != "output":
            made = [x for x in operands(node) if x.meta["val"].ndim and x.target is not ops.seam]
            notes.layer = next(filter(None, (Notes(x).layer for x in made)), None)
        notes.repeats = len(layers[notes.layer]) if notes.layer else 1
    called = {node.args[1] for node in program.graph.find_nodes(op="call_function", target=ops.seam)}
    if any(len(names) > 1 and name not in called for name, names in layers.items()):
        raise ValueError("a layer that stands for others must be called")


def with_constant_input(program: Program) -> set[str]:
    """The trained layers whose input needs no gradient, unlike that of the layers which they stand for."""
    seams = [node.args for node in program.graph.find_nodes(op="call_function", target=ops.seam) if is_backward(node)]
    return {layer for _, layer, enters in seams if enters} - {layer for _, layer, enters in seams if not enters}
