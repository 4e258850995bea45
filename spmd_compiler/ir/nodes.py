"""The kinds of node, and their parts."""

import collections
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from spmd_compiler.ir.notes import Notes, Piece, step_of
from spmd_compiler.rules.attention import NEVER_DRAW
from spmd_compiler.sharding import ops

aten = torch.ops.aten

_PARTIAL_WRITES = {aten.index_put, aten.index_copy, aten.scatter, aten.slice_scatter, aten.select_scatter}
_PRODUCT = re.compile(r"mm\b|mm_fallback|attention|convolution")
SIZE_QUERIES = {aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default}


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def unknown_sizes(node: fx.Node) -> set[sympy.Symbol]:
    """The symbols in its value that depend on data."""
    is_static = is_tensor(node) and not node.meta["val"]._has_symbolic_sizes_strides  # far quicker to ask
    return set() if is_static else set(free_unbacked_symbols(node.meta["val"]))


def operands(node: fx.Node) -> list[fx.Node]:
    """The tensor arguments whose data `node` reads, in order, repeats included."""
    found: list[fx.Node] = []
    if node.target not in SIZE_QUERIES:
        fx.node.map_arg((node.args, node.kwargs), found.append)
    return [argument for argument in found if is_tensor(argument)]


def replace_operands(node: fx.Node, replacements: list[fx.Node]) -> None:
    remaining = iter(replacements)
    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: next(remaining) if is_tensor(n) else n)


def results(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    return (
        is_getitem(node)
        or node.target in (ops.seam, depart, chunk_of, summed)
        or getattr(node.target, "is_view", False)
    )


def is_pointwise(node: fx.Node) -> bool:
    return is_tensor(node) and torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_backward(node: fx.Node) -> bool:
    notes = Notes(node)
    return notes.autograd_backward or notes.partitioner_tag == "is_backward"


def is_product(node: fx.Node) -> bool:
    """By its name, so also before there are strategies."""
    return bool(_PRODUCT.search(getattr(node.target, "__name__", "")))


def is_input_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def updates_in_place(write: fx.Node) -> bool:
    """Whether it changes a part of the input, as of a cache. Inductor does that where the part is made."""
    return getattr(write.args[1].target, "overloadpacket", None) in _PARTIAL_WRITES


def changes_layout(node: fx.Node) -> bool:
    return node.target is ops.reshard or node.target is wait_for or node.target is ops.send_rows


def communicates(node: fx.Node) -> bool:
    return changes_layout(node) and step_of(node).move.communicates


def is_random(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(is_random(inner) for body in bodies(node) for inner in body.graph.nodes)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and node.target not in NEVER_DRAW


def bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The branches of a `cond`, say."""
    found = [
        operator.attrgetter(each.target)(node.graph.owning_module)
        for each in node.all_input_nodes
        if each.op == "get_attr"
    ]
    return [each for each in found if isinstance(each, fx.GraphModule)]


def is_heavy(node: fx.Node) -> bool:
    """Matrix products, convolutions and attention: the ops that communication is arranged around."""
    strategy = Notes(node).strategy
    return node.op == "call_function" and strategy is not None and strategy.is_heavy


def is_user_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "").startswith("_c10d_functional")


def is_ordered(node: fx.Node) -> bool:
    """Ops whose order matters beyond their data: draws from a generator, and the user's own collectives."""
    return is_random(node) or is_user_collective(node)


def symbolic_size() -> None:
    """The target of a node whose value is the size that it was traced with."""


def depart(x: torch.Tensor) -> None:
    """The target of a node that packs a value for a collective which runs between pieces."""


def accumulate(x: torch.Tensor) -> None:
    """The target of a node that adds up the terms which the micro-batches give."""


def summed(total: torch.Tensor) -> None:
    """The target of a node that marks such a sum as no longer pending."""


def collect(x: torch.Tensor) -> None:
    """The target of a node that stacks the parts which the micro-batches give."""


def collected(parts: torch.Tensor) -> None:
    """The target of a node that joins such parts."""


def absent() -> None:
    """The target of a node for a result that only another stage has."""


def start_bucket(values: list[torch.Tensor], routes: Sequence[Any] = ()) -> None:
    """The target of a node that starts a collective."""


def wait_for(bucket: Any, index: int) -> None:
    """The target of a node that gives what has become of one of a bucket's values."""


def sent_value(wait: fx.Node) -> fx.Node:
    start, index = wait.args
    return start.args[0][index]


def waits_of(start: fx.Node) -> list[fx.Node]:
    return sorted(start.users, key=lambda wait: wait.args[1])


def travels(node: fx.Node) -> bool:
    """Whether it is a collective, or the wait for one, that runs between pieces."""
    return changes_layout(node) and (sent_value(node) if node.target is wait_for else node.args[0]).target is depart


def by_piece(nodes: Iterable[fx.Node]) -> dict[Piece | None, list[fx.Node]]:
    members = collections.defaultdict(list)
    for node in nodes:
        members[Notes(node).piece].append(node)
    return members


def regroup(x: torch.Tensor, groups: list[int]) -> torch.Tensor:
    """Flattens each group of consecutive dims. In a forward graph, the node with this target does the reverse."""
    for dim, count in enumerate(groups):
        x = x.flatten(dim, dim + count - 1)
    return x


def chunk_of(x: torch.Tensor, dim: int, runs: int, count: int, index: int) -> torch.Tensor:
    """One of `count` parts of each of the `runs` into which a shard's dim falls."""
    return x.unflatten(dim, (runs, count, -1)).select(dim + 1, index).flatten(dim, dim + 1)


def join_chunks(chunks: list[torch.Tensor], dim: int, runs: int) -> torch.Tensor:
    if runs == 1:  # Inductor then has each chunk made in its place
        return torch.cat(chunks, dim)
    return torch.cat([x.unflatten(dim, (runs, -1)) for x in chunks], dim + 1).flatten(dim, dim + 1)


def exchanges(node: fx.Node) -> bool:
    """Whether the op communicates by itself, as a halo exchange does."""
    strategy = Notes(node).strategy
    return node.op == "call_function" and strategy is not None and bool(strategy.exchanging_axes)


def has_no_rule(node: fx.Node) -> bool:
    strategy = Notes(node).strategy
    return node.op == "call_function" and strategy is not None and strategy.factoring is None
