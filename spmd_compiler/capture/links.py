"""A DTensor and its local tensor are two values in a graph, but one memory. A write to either is carried to the other.

`constrain` links two values in the same way, since on one device it returns its argument.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler.capture.guards import memory_of, storage_address
from spmd_compiler.capture.origins import example, origin_of, storage_of
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed

LINK = "spmd_link"  # in the meta of a node whose result shares the memory of its first argument


def merge_inputs(module: fx.GraphModule, inputs: list[Any]) -> set[int]:
    """Derives an input that is only another name for a DTensor, or for its shard, from that DTensor.

    Returns the addresses of the storages for which it did.
    """
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    values = dict(zip(placeholders, inputs, strict=False))
    values |= {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    tensors = {node: x for node, x in values.items() if isinstance(x, Tensor) and x.layout is torch.strided}
    position = {node: index for index, node in enumerate(graph.nodes)}
    owners: dict[Any, fx.Node] = {}
    merged = set()
    for node, x in sorted(
        tensors.items(), key=lambda pair: (not pair[1].requires_grad, not origin_of(example(pair[0])))
    ):
        memory = memory_of(x)
        key = (storage_of(memory), memory.storage_offset(), memory.shape, memory.stride(), memory.dtype)
        owner = owners.setdefault(key, node) if isinstance(x, DTensor) else owners.get(key, node)
        if owner is node or x.requires_grad or example(node) is example(owner):
            continue
        alias_in_trace = storage_of(example(node)) == storage_of(example(owner))
        if alias_in_trace and (x._base is not None or tensors[owner]._base is not None or node.op != "placeholder"):
            continue  # AOTAutograd takes views from their base again
        placed = Placed.of(tensors[owner])
        if isinstance(x, DTensor) and (Placed.of(x), x.shape) != (placed, tensors[owner].shape):
            continue
        first_use = min((user for user in node.users if user in position), key=position.__getitem__, default=None)
        if first_use is not None:
            _derive(node, owner, placed, first_use)
            merged.add(storage_address(x))
        if alias_in_trace:  # as from detach(). AOTAutograd would rebuild both from a storage that a DTensor lacks.
            contexts = TracingContext.get().tensor_to_context
            inputs[index := placeholders.index(node)] = DTensor(x._local_tensor, x._spec, requires_grad=False)
            contexts[inputs[index]] = contexts[x]
    return merged


def _derive(node: fx.Node, owner: fx.Node, placed: Placed, first_use: fx.Node) -> None:
    graph, index = node.graph, ops.index_of(placed)
    if owner.op == "get_attr":
        next(each for each in graph.nodes if each.op != "placeholder").prepend(owner)
    with graph.inserting_before(first_use):
        derived = graph.call_method("detach", (owner,))
        derived.meta["example_value"] = example(owner).detach()
        derived = graph.call_function(
            ops.constrain if origin_of(example(node)) else ops.to_local, (derived, index, index)
        )
    derived.meta = {"example_value": example(node), LINK: True}
    node.replace_all_uses_with(derived)


def carry_writes(module: fx.GraphModule) -> None:
    """Only AOTAutograd knows which ops write. So each op on linked memory is followed by a call that asks it."""
    graph = module.graph
    links = [node for node in graph.nodes if node.meta.get(LINK)]
    if not links:
        return
    with graph.inserting_before(links[0]):
        pairs = graph.call_function(list)
    linked: set[int | None] = set()
    for node in list(graph.nodes):
        if node.meta.get(LINK):
            linked.update(storage_of(example(each)) for each in (node, node.args[0]))
            with graph.inserting_after(node):
                graph.call_function(link, (pairs, node.target, node.args[0], node, node.args[-2]))
        elif node.op != "output" and linked:
            operands = pytree.tree_leaves([example(each) for each in node.all_input_nodes])
            if not linked.isdisjoint(map(storage_of, operands)):
                with graph.inserting_after(node):
                    graph.call_function(carry, (pairs,))
    module.recompile()


@dataclasses.dataclass
class _Pair:
    whole: Tensor
    part: Tensor
    placed: int | None  # None: both are the global tensor
    writes: tuple[int, int] = (0, 0)

    def count_writes(self) -> tuple[int, int]:
        return _writes(self.whole), _writes(self.part)

    def carry(self) -> None:
        whole, part, placed = self.whole.data, self.part.data, self.placed
        if _writes(self.part) != self.writes[1]:
            whole.copy_(part if placed is None else ops.from_local(part, whole.shape, placed, placed))
        else:
            part.copy_(whole if placed is None else ops.to_local(whole, placed, placed))
        self.writes = self.count_writes()


def _writes(x: Any) -> int:
    return torch._functionalize_mutation_counter(x.elem)


@fx.node.has_side_effect
def link(pairs: list[_Pair], op: Any, source: Tensor, result: Tensor, placed: int) -> None:
    whole, part = (result, source) if op is ops.from_local else (source, result)
    pairs.append(pair := _Pair(whole, part, None if op is ops.constrain else placed))
    pair.writes = pair.count_writes()


@fx.node.has_side_effect
def carry(pairs: list[_Pair]) -> None:
    while pair := next((each for each in pairs if each.count_writes() != each.writes), None):
        pair.carry()
