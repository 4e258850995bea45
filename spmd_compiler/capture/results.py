"""To autograd a compiled graph is one node. This makes its results behave like those of the many that it replaces."""

import collections
import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.ir.nodes import is_tensor

_STOCK_SAVED = torch._C._FunctionBase.saved_tensors


@dataclasses.dataclass
class Dependencies:
    """Results are numbered as the node's outputs are."""

    where: str
    sources: list[frozenset[int]]  # for each tensor input: the results that its gradient comes from
    entangled: dict[int, frozenset[int]]  # for each result: those whose backward needs a saved value that its own does
    feeds: dict[int, frozenset[int]]  # for each result: the others that are computed from it

    @staticmethod
    def of(joint: fx.Graph, tangents: Mapping[fx.Node, int], results: Sequence, gradients: Sequence, where: str) -> Any:
        reached: dict[Any, frozenset[int]] = collections.defaultdict(frozenset)
        upstream: dict[Any, frozenset[int]] = collections.defaultdict(frozenset)
        numbers = {results[index]: index for index in tangents.values()}
        entangled = {index: frozenset([index]) for index in tangents.values()}
        for node in joint.nodes:
            arguments = [each for each in node.all_input_nodes if is_tensor(each) or each.op == "call_function"]
            own = frozenset([tangents[node]] if node in tangents else [])
            reached[node] = own.union(*map(reached.__getitem__, arguments))
            own = frozenset(numbers[each] for each in arguments if each in numbers)
            upstream[node] = own.union(*map(upstream.__getitem__, arguments))
            if node.op != "output" and any(is_tensor(each) and not reached[each] for each in arguments):
                entangled |= {index: entangled[index] | reached[node] for index in reached[node]}
        feeds = {i: frozenset(j for j in entangled if i in upstream[results[j]]) for i in entangled}
        return Dependencies(where, [reached[gradient] for gradient in gradients], entangled, feeds)

    def attach(self, results: Sequence[Any], first_node: int) -> None:
        """`first_node` is autograd's sequence number before the call."""
        node = next(filter(None, (_compiled_node(x, first_node) for x in results)), None)
        if node is None or torch._dynamo.compiled_autograd.compiled_autograd_enabled:
            return
        unfinished = set(self.entangled)
        node.kept = kept = list[tuple]()
        if any(len(others) < len(self.entangled) for others in self.entangled.values()):
            type(node).saved_tensors = property(_saved_until_finished)
        inner = [weakref.ref(x) for x in results if getattr(x, "grad_fn", None) is node and self.feeds.get(x.output_nr)]

        def after_backward(gradients: tuple, incoming: tuple) -> tuple:
            """Autograd gave zeros for the results that were not used, and so would their inputs get, not None."""
            used = {index for index in self.entangled if incoming[index] is not None}
            for reference in inner:
                if (x := reference()) is not None and self.feeds[x.output_nr] & used and _is_observed(x):
                    raise _unseen_gradient(self.where)
            unfinished.difference_update(*(self.entangled[index] for index in used))
            if not unfinished:
                kept.clear()
            return tuple(None if s and used.isdisjoint(s) else x for x, s in zip(gradients, self.sources, strict=True))

        node.register_hook(after_backward)


def _compiled_node(x: Any, first_node: int) -> Any:
    """AOTAutograd takes some views after it."""
    node = x.grad_fn if isinstance(x, Tensor) else None
    while node is not None and node.next_functions and node._sequence_nr() >= first_node:
        if hasattr(type(node), "_forward_cls"):
            return node
        node = node.next_functions[0][0]
    return None


def _saved_until_finished(node: Any) -> tuple[Tensor, ...]:
    """Autograd frees them after the first backward, though a result that shares none of them may yet have its own."""
    kept = getattr(node, "kept", [])
    if not kept:
        saved = _STOCK_SAVED.__get__(node)
        kept.append(tuple(x if x is None or x.grad_fn is None else x.detach() for x in saved))
        return saved
    return kept[0]


def _is_observed(x: Tensor) -> bool:
    """torch's own hooks, such as FSDP's, only want to know when backward begins."""
    modules = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in (x._backward_hooks or {}).values()]
    return x.retains_grad or not all(str(module).startswith("torch.distributed") for module in modules)


def _unseen_gradient(where: str) -> SpmdError:
    return SpmdError(
        f"A result of {where} has a hook or retain_grad(), but another result was computed from it inside that graph, "
        "and the gradient along that way cannot be seen. Register the hook where the tensor is made."
    )
