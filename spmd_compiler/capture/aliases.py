"""Results that share storage with an input or with each other.

The graph returns their base, in a layout in which eager DTensor can take the views, and they are taken afterwards.
A view that an input's layout does not allow is returned as a read-only copy.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler.capture.advice import shares_storage
from spmd_compiler.capture.origins import example, origin_of
from spmd_compiler.errors import source_line
from spmd_compiler.mesh import Placed
from spmd_compiler.program import Demand, Unpinned
from spmd_compiler.runtime.views import read_only, with_placed_gradient

_DISJOINT = {"split", "chunk", "unbind", "split_with_sizes", "tensor_split"}


def separate_views(module: fx.GraphModule, demands: list[Demand]) -> Callable[..., Any] | None:
    """Changes the graph's results and their `demands`. Returns what turns them back into the program's results."""
    graph, output = module.graph, module.graph.output_node()
    results = list(output.args[0])
    first_with: dict[int, fx.Node] = {}
    for node in graph.nodes:
        if _has_storage(example(node)):
            first_with.setdefault(_storage(example(node)), node)
    groups = collections.defaultdict(list)
    for index, node in enumerate(results):
        if demands[index] and _has_storage(example(node)):
            groups[_storage(example(node))].append(index)

    epilogue = _Epilogue(results, demands)
    for storage, indices in groups.items():
        chains = {index: _chain(results[index], storage) for index in indices}
        if len({id(example(results[index])) for index in indices}) == 1 and not _is_input(first_with[storage]):
            continue
        apart = not _is_input(first_with[storage]) and _are_disjoint([chain for _, chain in chains.values()])
        for index, (base, chain) in chains.items():
            if example(results[index]) is example(first_with[storage]):
                continue
            if not apart and example(base) is example(first_with[storage]) and epilogue.allow(base, chain):
                epilogue.replay(index, base, chain)
            else:
                made_at = source_line(results[index])
                with graph.inserting_before(output):
                    results[index] = graph.call_method("clone", (results[index],))
                if not apart:
                    epilogue.protect(index, made_at)
    output.args = (tuple(results),)
    module.recompile()
    return epilogue.finish()


def _has_storage(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and torch._C._has_storage(x)


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def _is_input(node: fx.Node) -> bool:
    """Compiled autograd passes its inputs in a list."""
    return node.op in ("placeholder", "get_attr") or (
        node.target is operator.getitem and node.args[0].op == "placeholder" and isinstance(example(node.args[0]), list)
    )


def _chain(node: fx.Node, storage: int) -> tuple[fx.Node, list[fx.Node]]:
    """The base of a view, and the ops that lead from it to the view. In-place ops on the way are left out."""
    chain: list[fx.Node] = []
    while not _is_input(node):
        source: Any = node.args[0] if node.args else None
        listed = isinstance(source, fx.Node) and isinstance(example(source), list | tuple)
        parent = source.args[0] if listed and source.args else source
        if not _has_storage(example(parent)) or _storage(example(parent)) != storage:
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
        self.changed: dict[int, fx.Node] = {}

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
        view = self.graph.call_function(with_placed_gradient, (self._fetch(self._position(base)),))
        if example(base).requires_grad and not example(chain[-1]).requires_grad:
            view = self.graph.call_method("detach", (view,))
        for node in chain:
            args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), self._argument)
            view = self.graph.create_node(node.op, node.target, (view, *args), kwargs)
        self.changed[index] = view
        self.results[index] = self.demands[index] = None

    def protect(self, index: int, made_at: str) -> None:
        self.changed[index] = self.graph.call_function(read_only, (self._fetch(index), made_at))

    def finish(self) -> Callable[..., Any] | None:
        if not self.changed:
            return None
        self.graph.output(tuple(self.changed.get(index) or self._fetch(index) for index in range(self.count)))
        return fx.GraphModule({}, self.graph).forward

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
        for index, result in enumerate(self.results):
            if result is not None and example(result) is example(node):
                return index
        origin = origin_of(example(node))
        self.results.append(node)
        self.demands.append((origin.placed or Unpinned(origin.mesh)) if origin else None)
        return len(self.results) - 1

    def _fetch(self, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (self.returned, index))


def _shares(base: torch.Tensor, placed: Placed, chain: list[fx.Node]) -> bool:
    """A symbolic size may be cut unevenly on a later call, so the view must leave such a dim as it is."""
    kept = {str(size) for size in example(chain[-1]).shape}
    symbolic = [
        base.shape[p.dim] for p in placed.placements if p.is_shard() and isinstance(base.shape[p.dim], torch.SymInt)
    ]
    return kept.issuperset(map(str, symbolic)) and shares_storage(base, placed, chain)
