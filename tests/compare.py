"""Compares a compiled program on DTensors with the same program on one device."""

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils import _pytree as pytree

from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.report import Report
from spmd_compiler.sharding.mesh import gathered


def spread(x, mesh, *placements):
    """A DTensor of the value of `x`. In a pending reduction no rank holds that value by itself."""
    if not placements:
        return x.detach().clone().requires_grad_(x.requires_grad)
    settled = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(x.detach().clone(), mesh, settled, src_data_rank=None).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            turn = (torch.arange(local.numel()).view(local.shape) + 1) % mesh.size(axis) == mesh.get_local_rank(axis)
            others = {"sum": 0, "avg": 0, "product": 1, "max": -1e9, "min": 1e9}[placement.reduce_op]
            local = torch.where(turn, local * (mesh.size(axis) if placement.reduce_op == "avg" else 1), others)
    result = DTensor.from_local(local.to(x.dtype), mesh, placements, shape=x.shape, stride=x.contiguous().stride())
    return result.requires_grad_(x.requires_grad)


def full(tree):
    def whole(x):
        return gathered(x.int()).short() if x.dtype is torch.int16 else gathered(x.detach())  # gloo lacks int16

    return pytree.tree_map_only(DTensor, whole, tree)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(full(actual), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _gradient_placements(result):
    """Others than the result's, except where it is an argument or an eager view of one, with no graph between."""
    return [
        p if (result.is_leaf or result._is_view()) and not p.is_partial() else Replicate() for p in result.placements
    ]


def outcome(program, arguments):
    """The results, the arguments afterwards, and the gradients for an uneven weighting of the results."""
    results = program(*arguments)
    roots = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    if roots:
        weights = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in roots]
        weights = [
            spread(w, x.device_mesh, *_gradient_placements(x)) if isinstance(x, DTensor) else w
            for w, x in zip(weights, roots, strict=True)
        ]
        torch.autograd.backward(roots, weights)
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    for x in tensors:
        if isinstance(x, DTensor) and x.is_leaf and x.grad is not None:
            assert x.grad.placements == tuple(Replicate() if p.is_partial() else p for p in x.placements)
    return {"results": results, "arguments": tensors, "gradients": [x.grad if x.is_leaf else None for x in tensors]}


def check(mesh, program, *arguments, backend="spmd_eager", tolerance=1e-4, compiled=None, reference=None, **settings):
    """An argument is a value, or a tuple of a tensor and its placements. Returns a report on the graphs compiled."""
    pairs = [a if isinstance(a, tuple) else (a,) for a in arguments]
    plain = [spread(x, mesh) if isinstance(x, torch.Tensor) else x for x, *_ in pairs]
    placed = [spread(x, mesh, *placements) if isinstance(x, torch.Tensor) else x for x, *placements in pairs]
    expected = outcome(reference or program, plain)
    compiled = compiled or torch.compile(program, backend=backend, **({"fullgraph": True} | settings))
    with watching() as graphs:
        actual = outcome(compiled, placed)
    assert_close(actual, expected, tolerance)
    for x, (_, *placements) in zip(placed, pairs, strict=True):
        assert not placements or x.placements == tuple(placements)
    return Report([report_on(graph.program, graph.phase) for graph in graphs])


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)
