"""DTensor's own interface inside compiled code gives what it gives in eager."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import spmd_compiler as spmd
from tests.compare import assert_close, check, full, outcome, spread, trainable
from tests.ranks import on_ranks


def like_eager(mesh, program, *arguments, **settings):
    def run(function):
        return outcome(function, [spread(x, mesh, *placements) for x, *placements in arguments])

    expected, actual = run(program), run(torch.compile(program, backend="spmd_eager", fullgraph=True, **settings))
    assert_close(actual, full(expected))
    return actual["results"], expected["results"]


@on_ranks(3)
@pytest.mark.parametrize("dynamic", [False, True])
def test_local_code_between_to_local_and_from_local(mesh, dynamic):
    def program(x):
        local = (x * 2).to_local() * (mesh.get_local_rank() + 1)
        return DTensor.from_local(local.sin(), mesh, [Shard(0)], shape=x.shape, stride=x.stride()), local.sum()

    like_eager(mesh, program, (trainable(7, 4), Shard(0)), dynamic=dynamic)


@on_ranks(2)
def test_gradient_placements(mesh):
    def program(weight, x):
        gathered = weight.full_tensor(grad_placements=[Partial()])
        replica = weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return DTensor.from_local(x.to_local() @ (gathered * replica), x.device_mesh, x.placements)

    like_eager(mesh, program, (trainable(4, 3), Shard(0)), (trainable(6, 4), Shard(0)))


@on_ranks(2)
def test_placements_of_intermediates(mesh):
    def program(x, weight):
        product = x @ weight
        return product.placements, product.t().sum(1).placements, x.t().placements, product.to_local()

    arguments = spread(torch.randn(4, 6), mesh, Shard(1)), spread(torch.randn(6, 2), mesh, Shard(0))
    actual, expected = torch.compile(program, backend="spmd_eager", fullgraph=True)(*arguments), program(*arguments)
    assert actual[:3] == expected[:3]
    assert_close(actual[3], expected[3])


@on_ranks(2)
def test_redistribute_pins_the_result(mesh):
    def program(x):
        pending = DTensor.from_local(x.to_local(), mesh, [Partial()])
        halved = x.redistribute(mesh, [Replicate()], async_op=True, forward_dtype=torch.float64)
        return pending, pending.redistribute(placements=[Shard(1)]), halved, spmd.constrain(x, {"dp": Shard(-1)})

    actual, expected = like_eager(mesh, program, (trainable(4, 6), Shard(0)))
    assert [x.placements for x in actual] == [x.placements for x in expected]


@on_ranks(2)
def test_redistribute_to_a_pending_sum(mesh):
    result = torch.compile(lambda x: x.redistribute(placements=[Partial()]), backend="spmd_eager")(
        spread(torch.arange(4.0), mesh, Shard(0))
    )
    assert result.placements == (Partial(),)
    assert_close(result, torch.arange(4.0))


@on_ranks(2)
def test_the_first_rank_wins_where_asked(mesh):
    def program(own):
        return DTensor.from_local(own, mesh, run_check=True), distribute_tensor(own, mesh, [Shard(0)])

    results = torch.compile(program, backend="spmd_eager", fullgraph=True)(torch.arange(5.0) + dist.get_rank())
    assert_close(results, (torch.arange(5.0),) * 2)


@on_ranks(2)
def test_factories(mesh):
    def program():
        where = {"device_mesh": mesh, "placements": [Shard(0)]}
        drawn = dtensor.rand(5, 2, **where), dtensor.randn(5, 2, **where), dtensor.empty(5, 2, **where)
        return dtensor.ones(5, 2, **where) + dtensor.full((5, 2), 2.0, **where), dtensor.zeros(5, 2, **where), *drawn

    three, zeros, uniform, normal, empty = torch.compile(program, backend="spmd_eager", fullgraph=True)()
    assert_close((three, zeros), (torch.full((5, 2), 3.0), torch.zeros(5, 2)))
    assert uniform.full_tensor().unique().numel() == normal.full_tensor().unique().numel() == empty.numel() == 10
    assert {x.placements for x in (zeros, uniform, normal, empty)} == {(Shard(0),)}


@on_ranks(2)
def test_local_map(mesh):
    def multiply(a, b):
        return torch.distributed._functional_collectives.all_reduce(a @ b, "sum", mesh)

    mapped = local_map(multiply, [Replicate()], ([Shard(1)], [Shard(0)]), device_mesh=mesh, redistribute_inputs=True)
    arguments = (torch.randn(4, 6), Shard(0)), (torch.randn(6, 3), Replicate())
    check(mesh, lambda a, b: mapped(a * 2, b).sin(), *arguments, reference=lambda a, b: (a * 2 @ b).sin())


@on_ranks(3)
@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "product"])
def test_pending_inputs(mesh, op):
    check(mesh, lambda x: (x + 1, x.mul_(3).sum(0)), (torch.randn(4, 5), Partial(op)))


@on_ranks(2, 2)
@pytest.mark.parametrize("rows", [8, 7, 5, 1, 0])
@pytest.mark.parametrize("first", [Shard(0), _StridedShard(0, split_factor=2)], ids=["nested", "strided"])
def test_a_dim_cut_twice(mesh, rows, first):
    def program(x, counter):
        counter.add_(x.detach())
        return x.cumsum(0).sin()

    check(mesh, program, (trainable(rows, 3), first, Shard(0)), (torch.randn(rows, 3), first, Shard(0)))


@on_ranks(2, 2)
def test_local_tensors_of_a_dim_cut_twice_unevenly(mesh):
    def program(x):
        return DTensor.from_local(x.to_local().exp(), mesh, x.placements, shape=x.shape, stride=x.stride()) + x

    check(mesh, program, (trainable(5, 3), Shard(0), Shard(0)), reference=lambda x: x.exp() + x)


@on_ranks(2, 2)
def test_sub_meshes(mesh):
    def program(x, weight):
        return x @ weight, weight * 2

    x, weight = trainable(6, 4), trainable(4, 8)
    placed = spread(x, mesh["dp"], Shard(0)), spread(weight, mesh["tp"], Shard(1))
    actual = outcome(torch.compile(program, backend="spmd_eager"), placed)
    assert_close(actual, outcome(program, (x, weight)))
    assert [y.device_mesh for y in (*actual["results"], placed[0].grad)] == [mesh, mesh["tp"], mesh["dp"]]


@on_ranks(3)
def test_a_mesh_out_of_rank_order(mesh):
    shuffled = DeviceMesh("cpu", [2, 0, 1])
    local = torch.arange(6.0).chunk(3)[shuffled.get_coordinate()[0]]
    x = DTensor.from_local(local, shuffled, [Shard(0)])
    result = torch.compile(lambda x: spmd.constrain(x.cumsum(0), Replicate()), backend="spmd_eager")(x)
    assert_close(result.to_local(), torch.arange(6.0).cumsum(0))


@on_ranks(3)
def test_a_rank_outside_the_mesh(mesh):
    pair, value = DeviceMesh("cpu", [0, 1]), torch.randn(4, 3)
    x = distribute_tensor(value, pair, [Shard(0)]).requires_grad_()
    result = torch.compile(lambda x: x.softmax(0).square().sum(0), backend="spmd_eager")(x)
    result.sum().backward()
    assert result.shape == (3,) and x.grad.shape == (4, 3)
    if pair.get_coordinate() is None:
        assert result.to_local().numel() == x.grad.to_local().numel() == 0
    else:
        assert_close(result, value.softmax(0).square().sum(0))
    total = torch.compile(lambda x: x.sum().full_tensor() + 1, backend="spmd_eager")(x)
    total.sum().backward()
    assert_close(total, torch.empty(0) if pair.get_coordinate() is None else value.sum() + 1)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def assert_same_training(model, reference, x, result):
    expected = reference(x)
    assert_close(result, expected)
    for loss in (result.square().sum(), expected.square().sum()):
        loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@on_ranks(2)
def test_parallelize_module(mesh):
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel()}
    model, x = parallelize_module(block(), mesh, plan), torch.randn(2, 4, 8)
    result = torch.compile(model, backend="spmd_eager", fullgraph=True)(x.chunk(2, 1)[dist.get_rank()])
    assert_same_training(model, block(), x, result)


@on_ranks(2)
def test_distribute_module(mesh):
    def split_batch(module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Shard(0)])

    model = distribute_module(block(), mesh, input_fn=split_batch, output_fn=lambda _, y, mesh: y.full_tensor())
    x = torch.randn(4, 8)
    result = torch.compile(model, backend="spmd_eager", fullgraph=True)(x.chunk(2)[dist.get_rank()])
    assert_same_training(model, block(), x, result)
