"""Gives long attention the formula of its mask in place of the mask, which grows with the square of the length."""

import operator
from typing import Any

import torch
from torch import fx

from spmd_compiler.ir.nodes import is_getitem, is_pointwise, is_random, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import insert
from spmd_compiler.rules.attention import NEVER_DRAW, arguments_by_name, bias_of
from spmd_compiler.rules.masked import encoded, masked_attention, masked_attention_backward

aten, prims = torch.ops.aten, torch.ops.prims

SHORTEST = 2048  # queries and keys. A shorter mask is small, and one call of the kernel is faster.

_MAY_BROADCAST = {aten.expand.default, aten.view.default, aten.unsqueeze.default, aten.slice.Tensor, aten.clone.default}


def fold_masks(program: Program) -> None:
    kernels = [node for op in NEVER_DRAW for node in program.graph.find_nodes(op="call_function", target=op)]
    forwards = sorted(node for node in kernels if Notes(node).distributed and "backward" not in node.target.name())
    if any([_fold(program, node) for node in forwards]):
        program.graph.eliminate_dead_code()


def _fold(program: Program, node: fx.Node) -> bool:
    given = arguments_by_name(node.target, node.args, node.kwargs)
    q, k, v = (given[name] for name in ("query", "key", "value"))
    shapes = [program.type_of(x).shape for x in (q, k)]
    is_long = all(program.symbols.estimate(shape[2]) >= SHORTEST for shape in shapes)
    has_kernel = (q.meta["val"].is_cpu and "cpu" in node.target.name()) or shapes[0][1] == shapes[1][1]
    if (
        not (bias_of(given) and is_long and has_kernel)
        or given.get("is_causal")
        or not all(map(is_getitem, node.users))
    ):
        return False
    gradients = sorted({user for each in node.users if each.args[1] for user in each.users})
    are_plain = all(x.target in NEVER_DRAW and all(each.args[1] < 3 for each in x.users) for x in gradients)
    formula = _Formula(program)
    if not are_plain or not formula.take(bias_of(given)) or not formula.calls:
        return False
    mask = formula.vectors, formula.text(), given.get("scale")
    forward = insert(program, node, masked_attention, q, k, v, *mask)
    out, logsumexp = (insert(program, node, operator.getitem, forward, index) for index in range(2))
    for each in gradients:
        backward = insert(program, each, masked_attention_backward, *each.args[:4], out, logsumexp, *mask)
        for old in list(each.users):
            old.replace_all_uses_with(insert(program, old, operator.getitem, backward, old.args[1]))
    for old in [each for each in node.users if not each.args[1]]:
        old.replace_all_uses_with(out)
    for dead in (*gradients, node):  # they are tagged as random, and so would stay
        for each in [*list(dead.users), dead]:
            program.graph.erase_node(each)
    return True


class _Formula:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.vectors: list[fx.Node] = []
        self.calls: list[fx.Node] = []
        self.same: dict[fx.Node, fx.Node] = {}  # what each node is, but for broadcasting

    def take(self, node: Any) -> bool:
        """Whether it is a vector or a constant, or is made from such by elementwise ops."""
        if not isinstance(node, fx.Node):
            return isinstance(node, int | float | torch.dtype)
        if node in self.same or not is_tensor(node):
            return node in self.same
        shape, self.same[node] = self.program.type_of(node).shape, node
        if 1 in (1, 1, *shape)[-2:]:
            self.vectors.append(node)
        elif node.target in _MAY_BROADCAST and self._only_broadcasts(node) and self.take(node.args[0]):
            self.same[node] = self.same[node.args[0]]
        elif (is_pointwise(node) or node.target is prims.convert_element_type.default) and not (
            node.kwargs or is_random(node)
        ):
            self.calls += [node] if (is_made := all(map(self.take, node.args))) else []
            return is_made
        else:
            return False
        return True

    def _only_broadcasts(self, node: fx.Node) -> bool:
        before, after = (self.program.type_of(x).shape for x in (node.args[0], node))
        return node.target is aten.expand.default or (1,) * (len(after) - len(before)) + before == after

    def text(self) -> str:
        number = {node: [index] for index, node in enumerate([*self.vectors, *self.calls])}
        return encoded([(x.target, fx.node.map_arg(x.args, lambda each: number[self.same[each]])) for x in self.calls])
