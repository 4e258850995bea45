"""Checks entries of PyTorch's operator database. Shared by the sample in CI and the full sweep in tools/."""

import contextlib
import functools
import itertools
import warnings

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils import _pytree as pytree

from spmd_compiler.ir.nodes import communicates, is_random
from spmd_compiler.ir.notes import step_of
from spmd_compiler.sharding.routes import Move
from tests.compare import check
from tests.simulated import Traced

MOST_RANKS = 6
TOLERANCE = 2e-3


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}


def samples(name, count):
    """(function of tensors, tensors) for the entry's samples with the most dims."""
    entry = entries()[name]
    torch.manual_seed(0)
    trains = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    found = []
    for sample in itertools.islice(entry.sample_inputs("cpu", torch.float32, requires_grad=trains), 40):
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in leaves if isinstance(x, torch.Tensor)]
        if all(x.layout is torch.strided and x.numel() < 1e5 for x in tensors):
            found.append((_function(entry, leaves, spec), tensors))
    found.sort(key=lambda each: -sum(size > 1 for x in each[1] for size in x.shape) * all(x.numel() for x in each[1]))
    return found[:count]


def _function(entry, leaves, spec):
    constants = [None if isinstance(x, torch.Tensor) else x for x in leaves]
    slots = [index for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    op = entry.op

    def function(*tensors):
        arguments = list(constants)
        for slot, x in zip(slots, tensors, strict=True):
            arguments[slot] = x
        first, args, kwargs = pytree.tree_unflatten(arguments, spec)
        results = op(first, *args, **kwargs)
        if "empty" in entry.name or "resize" in entry.name:  # the values are arbitrary
            return torch.zeros_like(results)
        return list(results) if isinstance(results, tuple) else results

    return function


def rank_counts(size):
    """The fewest ranks that cut `size` evenly, unevenly, and with an empty shard."""
    kinds = {}
    for ranks in range(MOST_RANKS, 1, -1):
        kinds["even" if size % ranks == 0 else "empty" if -(-size // ranks) * (ranks - 1) >= size else "uneven"] = ranks
    return sorted(kinds.values())


def layouts(tensors):
    for index, x in enumerate(tensors):
        cuts = [(ranks, Shard(dim)) for dim, size in enumerate(x.shape) for ranks in rank_counts(size)]
        for ranks, placement in [*cuts, *[(2, Partial())] * (x.dtype is not torch.bool)]:
            yield (ranks,), [(placement if i == index else Replicate(),) for i in range(len(tensors))]


def batched_inputs(function, tensors):
    """The inputs to cut, if splitting them along dim 0 just splits the results."""
    if not tensors or not tensors[0].ndim or (size := len(tensors[0])) < 2:
        return None
    alike = [x.ndim > 0 and len(x) == size for x in tensors]
    same_rank = [a and x.ndim == tensors[0].ndim for a, x in zip(alike, tensors, strict=True)]
    for chosen in (alike, same_rank, [True] + [False] * (len(tensors) - 1)):
        with contextlib.suppress(Exception), torch.no_grad():
            parts = [
                pytree.tree_leaves(
                    function(*[x[rows].clone() if c else x.clone() for x, c in zip(tensors, chosen, strict=True)])
                )
                for rows in (slice(1), slice(1, None))
            ]
            whole = pytree.tree_leaves(function(*[x.clone() for x in tensors]))
            torch.testing.assert_close(
                [torch.cat(pair) for pair in zip(*parts, strict=True)], whole, equal_nan=True, rtol=1e-3, atol=1e-3
            )
            return chosen
    return None


def check_simulated(name, seen, count=2):
    """Every layout of every input, and every candidate of every rule on the way. Raises for a wrong value."""
    result = {"layouts": 0, "batched": None}
    with warnings.catch_warnings(action="ignore"):
        for function, tensors in samples(name, count):
            try:
                traced = Traced(function, tensors)
                replayed = traced.module(*[x.clone() for x in traced.inputs])
                torch.testing.assert_close(replayed, traced.expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
            except Exception:  # it is random, or torch cannot trace it on one device either
                continue
            if any(map(is_random, traced.module.graph.nodes)):
                continue
            traced.force_rules(seen, meshes=[(2,), (3,)])
            for ranks, placements in layouts(tensors):
                try:
                    traced.check(ranks, placements, TOLERANCE)
                except Exception as error:
                    error.add_note(f"{[list(x.shape) for x in tensors]} placed as {placements} on {ranks}")
                    raise
                result["layouts"] += 1
            if result["batched"] is None and (chosen := batched_inputs(function, tensors)):
                graph = traced.check((2,), [(Shard(0) if c else Replicate(),) for c in chosen], TOLERANCE).graph
                gathers = any(communicates(node) and step_of(node).move is Move.ALL_GATHER for node in graph.nodes)
                result["batched"] = "gathered" if gathers else "cut"
    return result


def check_compiled(mesh, name):
    """Through torch.compile on real ranks, with each input cut along its longest dim. False if one device fails too."""
    for function, tensors in samples(name, 1):
        arguments = [(x, Shard(x.shape.index(max(x.shape))) if x.ndim else Replicate()) for x in tensors]
        with warnings.catch_warnings(action="ignore"), torch._inductor.config.patch(fallback_random=True):
            try:
                check(mesh, function, *arguments, tolerance=TOLERANCE, fullgraph=False)
            except Exception:
                torch.compiler.reset()
                try:
                    check(
                        mesh,
                        function,
                        *tensors,
                        tolerance=TOLERANCE,
                        fullgraph=False,
                        backend="aot_eager_decomp_partition",
                    )
                except Exception:
                    return False
                raise
    return True
