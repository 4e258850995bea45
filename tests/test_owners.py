"""Alike work on whole matrices is spread over the ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler.sharding import ops
from tests.loops import loop_test
from tests.simulated import Traced

SIZE = 192


def orthogonalised(x):
    x = x / x.norm()
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


def preconditioned(x):
    values, vectors = torch.linalg.eigh(x @ x.T + SIZE * torch.eye(SIZE))
    return vectors * values**-0.25 @ vectors.T @ x


def stacks(program):
    return [node for node in program.graph.nodes if node.target is ops.stack]


@pytest.mark.parametrize("work", [orthogonalised, preconditioned])
@pytest.mark.parametrize(("ranks", "count"), [((2,), 4), ((3,), 5), ((2, 2), 4)], ids=str)
def test_each_matrix_has_one_owner(work, ranks, count):
    traced = Traced(lambda *xs: [work(x) for x in xs], list(torch.randn(count, SIZE, SIZE)))
    program = traced.check(ranks, [[Shard(dim) for dim in range(len(ranks))]] * count, tolerance=1e-3)
    products = [node for node in program.graph.nodes if node.target is torch.ops.aten.bmm.default]
    assert products and all(cut.dim == 0 for node in products for cut in program.layout_of(node))


def test_work_that_depends_on_its_like_is_not_stacked():
    traced = Traced(lambda x, y: orthogonalised(orthogonalised(x) + y), list(torch.randn(2, 8, 8)))
    assert not stacks(traced.check((2,), [[Shard(0)], [Replicate()]]))


@loop_test(tolerance=5e-3)
def test_muon_follows_one_device(devices):
    model = devices.distribute(nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(8, 12), (12, 8)] * 3)))
    optimizer = torch.optim.Muon(model.parameters(), lr=0.01)

    @devices.compile
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step(devices.random(32, 8))
    return list(model.parameters())
