"""Writes and views behave as on one device."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import spmd_compiler as spmd
from tests.compare import assert_close, check, spread, trainable
from tests.ranks import on_ranks


def compiled(program):
    return torch.compile(program, backend="spmd_eager")


@on_ranks(3)
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Partial(), Replicate()], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_written_input_keeps_its_storage(mesh, placement, dynamic):
    def program(x):
        x[1:3].mul_(x.sum())
        x.t()[0].clamp_(min=0)
        torch.add(x, x.flip(0), out=x)

    value = torch.randn(4, 5)
    x = spread(value, mesh, placement)
    address = x.to_local().data_ptr()
    torch.compile(program, backend="spmd_eager", dynamic=dynamic)(x)
    program(value)
    assert_close(x, value)
    assert (x.placements, x.to_local().data_ptr()) == ((placement,), address)


@on_ranks(2)
def test_a_write_to_an_input_that_needs_a_gradient(mesh):
    def program(x):
        y = x * 1
        torch._dynamo.graph_break()
        y.mul_(y.detach().sum(0))
        return y.sin()

    check(mesh, program, (trainable(5, 3), Shard(0)), fullgraph=False)


@on_ranks(2)
def test_a_dtensor_written_into_a_plain_tensor(mesh):
    check(mesh, lambda total, x: total.add_(x.sum(0)) * 2, torch.zeros(3), (torch.randn(5, 3), Shard(0)))


@on_ranks(2)
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Partial()], ids=str)
def test_views_of_an_intermediate_stay_views_across_a_break(mesh, placement):
    def program(x):
        base = x * 2
        row, flat, turned = base[1:4], base.view(-1), base.t()
        torch._dynamo.graph_break()
        row.mul_(3)
        return base + 1, flat + 1, turned + 1

    check(mesh, program, (trainable(5, 3), placement), fullgraph=False)


@on_ranks(2)
def test_a_returned_view_of_an_input_shares_its_storage(mesh):
    value = torch.randn(5, 4)
    x = spread(value, mesh, Shard(0))
    compiled(lambda x: x[:, 1:3].t())(x).fill_(7)
    value[:, 1:3] = 7
    assert_close(x, value)


@on_ranks(2)
def test_the_gradient_through_a_returned_view_has_the_inputs_placements(mesh):
    x = spread(trainable(5, 4), mesh, Shard(0))
    compiled(lambda x: x.expand(3, 5, 4))(x).backward(spread(torch.ones(3, 5, 4), mesh, Replicate()))
    assert x.grad.placements == (Shard(0),)
    check(mesh, lambda x: x.unbind(1)[1], (trainable(5, 4), Shard(0)))


@on_ranks(2)
def test_an_argument_reshaped_in_place(mesh):
    x = spread(value := torch.randn(5, 4), mesh, Shard(0))
    assert_close((compiled(lambda x: x.t_() * 2)(x), x), (value.t() * 2, value.t()))


@on_ranks(2)
def test_a_view_across_shards_takes_writes_only_from_compiled_code(mesh):
    value = torch.randn(5, 4)
    x = spread(value, mesh, Shard(0))
    view = compiled(lambda x: x[1:4])(x)
    assert_close(view, value[1:4])
    assert_close(compiled(torch.sin)(view), value[1:4].sin())
    for write in (torch.Tensor.zero_, lambda v: v.t()[0].add_(1)):
        with pytest.raises(RuntimeError, match=r"view made at .*test_aliasing.py:\d+ .* would not reach the base"):
            write(view)
    compiled(lambda v: v.mul_(2))(view)
    value[1:4] *= 2
    assert_close((x, view), (value, value[1:4]))


@on_ranks(2)
def test_two_arguments_that_are_views_of_one_dtensor(mesh):
    def program(whole, column):
        column.add_(1)
        return whole * 2

    value = torch.randn(4, 5).t()
    x = spread(value.t(), mesh, Shard(1)).t().detach()
    assert_close(compiled(program)(x, x[:, 1]), program(value, value[:, 1]))
    assert_close(compiled(program)(x, x), program(value, value))
    assert_close(x, value)


@on_ranks(2)
def test_two_dtensors_over_one_local_tensor(mesh):
    def program(first, second):
        first.add_(1)
        return second * 2

    local = torch.zeros(3)
    first, second = (DTensor.from_local(local, mesh, [Shard(0)]) for _ in range(2))
    for count, other in enumerate((second, first.detach()), 1):
        assert_close(compiled(program)(first, other), torch.full((6,), 2.0 * count))
    with pytest.raises(RuntimeError, match="writes to first, which shares memory with another argument"):
        compiled(program)(first, DTensor.from_local(local[1:], mesh, [Shard(0)]))
    assert_close(local, torch.full((3,), 2.0))


@on_ranks(2)
def test_a_result_never_aliases_what_it_would_not_on_one_device(mesh):
    x = spread(torch.zeros(4), mesh, Replicate())
    for result in compiled(lambda x: (spmd.constrain(x.clone(), Shard(0)), x * 1))(x):
        result.add_(1)
    assert_close(x, torch.zeros(4))
