"""Shards and meshes of the less usual kinds."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.two_tensor import TwoTensor

from tests.compare import assert_close, spread
from tests.loops import Devices, loop_test
from tests.ranks import on_ranks


@pytest.mark.parametrize("backend", ["spmd_eager", "spmd"])
@on_ranks(2)
def test_plain_pending_and_subclassed_shards_in_turn(mesh, backend):
    x, program = torch.randn(4, 3), Devices(mesh, backend).compile(lambda x: x.softmax(0))
    pending = spread(x, mesh, Shard(0)).redistribute(placements=[Replicate()], async_op=True)
    for each in (pending, spread(x, mesh, Replicate())):
        assert_close(program(each), x.softmax(0))
    pair = program(DTensor.from_local(TwoTensor(x, x * 2), mesh)).redistribute(placements=[Replicate()]).to_local()
    assert_close((pair.a, pair.b), (x.softmax(0), (x * 2).softmax(0)))


@loop_test(2, 2)
@pytest.mark.parametrize("rows", [8, 6])
def test_a_mesh_beside_its_own_flattening(on, rows):
    def on_all(x, placement):
        return spread(x, on.mesh._flatten("all"), placement) if on.mesh else x

    dense, experts = nn.Parameter(on_all(torch.randn(rows, 4), Shard(0))), torch.randn(2, 4, 4)
    experts = nn.Parameter(on.place(experts, Shard(1), Shard(0)))
    optimizer = torch.optim.AdamW([dense, experts], lr=0.1)

    @on.compile
    def step(x, shift):
        (x @ dense @ experts + shift).square().mean().backward()
        norm = nn.utils.clip_grad_norm_([dense, experts], 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm, x * 2

    return [step(on_all(torch.randn(12, rows), Shard(0)), on_all(torch.randn(4), Partial())) for _ in range(2)], dense


@loop_test(2, 2)
def test_uneven_shards_on_a_mesh_that_has_been_flattened(on):
    x = on.place(torch.arange(6.0), Shard(0), Shard(0))
    if on.mesh:
        on.mesh._flatten("all")
    return on.compile(lambda x: (x.cumsum(0), x.tolist(), torch.compiler.disable(torch.Tensor.tolist)(x)))(x)
