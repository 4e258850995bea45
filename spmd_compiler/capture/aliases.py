"""Results that share storage with an input or with each other.

The graph returns their base, in a layout in which eager DTensor can take the views, and they are taken afterwards.
A view that the base's layout does not allow is returned as a copy that knows how it was made.
"""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.base.errors import source_line
from spmd_compiler.capture.advice import shares_storage
from spmd_compiler.capture.links import LINK
from spmd_compiler.capture.origins import example, origin_of, storage_of
from spmd_compiler.ir.notes import Demand, Unpinned
from spmd_compiler.runtime.views import copied_view, replay, with_placed_gradient
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed, redistributed

_DISJOINT = {"split", "chunk", "unbind", "split_with_sizes", "tensor_split"}


def separate_views(module: fx.GraphModule, demands: list[Demand]) -> Callable[..., Any] | None:
    """Changes the graph's results and their `demands`. Returns what turns them back into the program's results."""
    graph, output = module.graph, module.graph.output_node()
    results = list(output.args[0])
    first_with: dict[int | None, fx.Node] = {}
    for node in graph.nodes:
        first_with.setdefault(storage_of(example(node)), node)
    epilogue = _Epilogue(results, demands)
    _separate_links(epilogue, first_with)
    groups = collections.defaultdict(list)
    for index, node in enumerate(results):
        if demands[index] and (storage := storage_of(example(node))):
            groups[storage].append(index)

    for storage, indices in groups.items():
        first, chains = first_with[storage], {index: _chain(results[index]) for index in indices}
        if len({id(example(results[index])) for index in indices}) == 1 and not _is_input(first):
            continue
        apart = not _is_input(first) and _are_disjoint([chain for _, chain in chains.values()])
        for index, (base, chain) in chains.items():
            is_known = _is_input(base) or example(base) is example(first)
            if is_known and not chain:
                continue
            if not apart and is_known and epilogue.allow(base, chain):
                epilogue.replay(index, base, chain)
                continue
            made_at = source_line(results[index])
            with graph.inserting_before(output):
                results[index] = graph.call_method("clone", (results[index],))
            if not apart:
                epilogue.mark_copy(index, base if is_known else first, chain if is_known else None, made_at)
    output.args = (tuple(results),)
    module.recompile()
    return epilogue.finish()


def _separate_links(epilogue: _Epilogue, first_with: dict[int | None, fx.Node]) -> None:
    """A local tensor whose DTensor lives on, or the reverse, is made after the graph, so that they do share memory."""

    def owner(node: fx.Node) -> fx.Node:
        first = first_with[storage_of(example(node))]
        return owner(first.args[0]) if _is_link(first) else first

    tensors = [node for node in epilogue.results if storage_of(example(node))]
    holders = collections.Counter(owner(node) for node in {storage_of(example(n)): n for n in tensors}.values())
    for index, node in enumerate(epilogue.results):  # which grow by the sources of the links
        if storage_of(example(node)) and (_is_input(owner(node)) or holders[owner(node)] > 1):
            link, chain = _chain(node)
            if _is_link(link) and link.target is ops.from_local and chain and not epilogue.allow(link, chain):
                continue  # a copy, which `separate_views` ties to its base
            if _is_link(link):
                epilogue.relink(index, link, chain)


def _is_link(node: fx.Node) -> bool:
    return bool(node.meta.get(LINK)) and node.target is not ops.constrain


def _is_input(node: fx.Node) -> bool:
    """Compiled autograd passes its inputs in a list."""
    return node.op in ("placeholder", "get_attr") or (
        node.target is operator.getitem and node.args[0].op == "placeholder" and isinstance(example(node.args[0]), list)
    )


def _chain(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """The base of a view, and the ops that lead from it to the view. In-place ops on the way are left out."""
    chain: list[fx.Node] = []
    storage = storage_of(example(node))
    while not _is_input(node):
        source: Any = node.args[0] if node.args else None
        listed = isinstance(source, fx.Node) and isinstance(example(source), list | tuple)
        parent = source.args[0] if listed and source.args else source
        if storage_of(example(parent)) != storage:
            break
        if example(parent) is not example(node):
            chain[:0] = [source, node] if listed else [node]
        node = parent
    return node, chain


def _are_disjoint(chains: list[list[fx.Node]]) -> bool:
    """Whether the views lie in different parts of one split."""
    parts = []
    for chain in chains:
        splits = [node for node in chain if getattr(node.target, "__name__", node.target) in _DISJOINT]
        if not splits:
            return False
        parts.append((splits[0], chain[chain.index(splits[0]) + 1].args[1]))
    return len({split for split, _ in parts}) == 1 and len(set(parts)) == len(parts)


class _Epilogue:
    def __init__(self, results: list[Any], demands: list[Demand]) -> None:
        self.results, self.demands, self.count = results, demands, len(results)
        self.graph = fx.Graph()
        self.returned = self.graph.placeholder("results")
        self.makers: dict[int, Callable[[], fx.Node]] = {}  # one result may be made from another, so they run last
        self.replaced: dict[int, fx.Node] = {}  # the results that the graph no longer returns

    def allow(self, base: fx.Node, chain: list[fx.Node]) -> bool:
        """Narrows the layouts of `base` to those in which the view shares its storage. False if there are none."""
        fake, origin = example(base), origin_of(example(base))
        others = [n for node in chain for n in node.all_input_nodes[1:] if isinstance(example(n), torch.Tensor)]
        # Eager DTensor fails in the backward of a split with an unused part, and autograd forbids writes to one anyway.
        trained_split = fake.requires_grad and any(
            node.target is operator.getitem and isinstance(example(node.args[0]), list | tuple) for node in chain
        )
        if origin is None or others or trained_split or not chain:
            return False
        if origin.placed:
            return _shares(fake, origin.placed, chain)
        if not _shares(fake, Placed.replicated(origin.mesh), chain):
            return False

        def cutting(axis: int, dim: int) -> Placed:
            return Placed(origin.mesh, tuple(Shard(dim) if a == axis else Replicate() for a in range(origin.mesh.ndim)))

        pairs = [(axis, dim) for axis in range(origin.mesh.ndim) for dim in range(fake.ndim)]
        forbidden = {pair for pair in pairs if not _shares(fake, cutting(*pair), chain)}
        self._position(base)
        for index, node in enumerate(self.results):
            if example(node) is fake and isinstance(demand := self.demands[index], Unpinned):
                self.demands[index] = demand._replace(forbidden=demand.forbidden | forbidden)
        return True

    def replay(self, index: int, base: fx.Node, chain: list[fx.Node]) -> None:
        position, steps = self._position(base), self._steps(base, chain)
        self._replace(index, lambda: self._call(replay, self._call(with_placed_gradient, self._value(position)), steps))

    def relink(self, index: int, link: fx.Node, chain: list[fx.Node]) -> None:
        source, *arguments = link.args
        position, steps = self._position(source), self._steps(link, chain)
        arguments = fx.node.map_arg(arguments, self._argument)
        if link.target is ops.to_local and isinstance(self.demands[position], Unpinned):
            self.demands[position] = ops.placed_at(arguments[0])
        eager = _to_local if link.target is ops.to_local else _from_local
        self._replace(index, lambda: self._call(replay, self._call(eager, self._value(position), *arguments), steps))

    def mark_copy(self, index: int, base: fx.Node, chain: list[fx.Node] | None, made_at: str) -> None:
        position, steps = self._position(base), chain and self._steps(base, chain)
        self.makers[index] = lambda: self._call(copied_view, self._fetch(index), self._value(position), steps, made_at)

    def finish(self) -> Callable[..., Any] | None:
        if not self.makers:
            return None
        self.makers = {index: functools.cache(maker) for index, maker in self.makers.items()}
        self.graph.output(tuple(map(self._value, range(self.count))))
        return functools.partial(_interpret, self.graph)

    def _replace(self, index: int, maker: Callable[[], fx.Node]) -> None:
        self.makers[index] = maker
        self.replaced[index] = self.results[index]
        self.results[index] = self.demands[index] = None

    def _steps(self, base: fx.Node, chain: list[fx.Node]) -> tuple:
        steps: list[tuple] = []
        if chain and example(base).requires_grad and not example(chain[-1]).requires_grad:
            steps.append((torch.Tensor.detach, (), {}))
        for node in chain:
            function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
            steps.append((function, *fx.node.map_arg((node.args[1:], node.kwargs), self._argument)))
        return tuple(steps)

    def _value(self, index: int) -> fx.Node:
        return self.makers[index]() if index in self.makers else self._fetch(index)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def _argument(self, node: fx.Node) -> Any:
        """A graph cannot return a whole shape, only its sizes."""
        if not isinstance(shape := example(node), tuple | list):
            return self._fetch(self._position(node))
        sizes = list(shape)
        for dim, size in enumerate(shape):
            if isinstance(size, torch.SymInt):
                with node.graph.inserting_after(node):
                    part = node.graph.call_function(operator.getitem, (node, dim))
                part.meta["example_value"] = size
                sizes[dim] = self._argument(part)
        return sizes

    def _position(self, node: fx.Node) -> int:
        """Where the graph returns the value of `node`, which it is made to do."""
        for index, result in (*enumerate(self.results), *self.replaced.items()):
            if result is not None and example(result) is example(node):
                return index
        origin = origin_of(example(node))
        self.results.append(node)
        self.demands.append((origin.placed or Unpinned(origin.mesh)) if origin else None)
        return len(self.results) - 1

    def _fetch(self, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (self.returned, index))


def _interpret(graph: fx.Graph, results: Any) -> Any:
    """The steps hold functions, which generated code could not name."""
    returned, *calls, output = graph.nodes
    values = {returned: results}
    for node in calls:
        values[node] = node.target(*fx.node.map_arg(node.args, values.__getitem__))
    return fx.node.map_arg(output.args[0], values.__getitem__)


def _to_local(x: DTensor, placed: int, gradient: int) -> torch.Tensor:
    if x.placements != (target := ops.placed_at(placed)).placements:
        x = redistributed(x, target)
    return x.to_local(grad_placements=ops.placed_at(gradient).placements)


def _from_local(x: torch.Tensor, shape: Any, placed: int, gradient: int) -> DTensor:
    target, strides = ops.placed_at(placed), torch._prims_common.make_contiguous_strides_for(tuple(shape))
    settings = {"shape": torch.Size(shape), "stride": strides, "grad_placements": ops.placed_at(gradient).placements}
    return DTensor.from_local(x, target.mesh, target.placements, **settings)


def _shares(base: torch.Tensor, placed: Placed, chain: list[fx.Node]) -> bool:
    """A symbolic size may be cut unevenly on a later call, so the view must leave such a dim as it is."""
    kept = {str(size) for size in example(chain[-1]).shape}
    symbolic = [
        base.shape[p.dim] for p in placed.placements if p.is_shard() and isinstance(base.shape[p.dim], torch.SymInt)
    ]
    return kept.issuperset(map(str, symbolic)) and shares_storage(base, placed, chain)
