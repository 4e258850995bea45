"""A write reaches all that it reaches on one device, by whatever name it is made."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import local_map

import spmd_compiler as spmd
from tests.loops import Devices, local, loop_test, snapshot
from tests.ranks import on_ranks

breaking = pytest.mark.parametrize("breaks", [False, True])


def pause(breaks):
    if breaks:
        print("a graph break")


@loop_test()
@pytest.mark.parametrize("how", ["data", "set_"])
def test_weights_are_swapped_for_others_and_back(on, how):
    model, average = on.network(), on.network({})

    def assign(p, value):
        if how == "data":
            p.data = value
        else:
            p.set_(value)

    @on.compile
    @torch.no_grad()
    def evaluate(x):
        kept = [p.data for p in model.parameters()]
        for p, other in zip(model.parameters(), average.parameters(), strict=True):
            assign(p, other * 2)
        result = model(x)
        for p, old in zip(model.parameters(), kept, strict=True):
            assign(p, old)
        return result

    return [evaluate(on.random(6, 5)) for _ in range(2)], model.state_dict()


@loop_test()
@breaking
def test_data_assigned_to_an_intermediate_and_to_a_plain_tensor(on, breaks):
    plain = torch.zeros(4, 3)

    @on.compile
    def program(x):
        y = x * 2
        y.data = x.flip(0)
        pause(breaks)
        plain.data = (y + 1).full_tensor() if on.mesh else y + 1
        x.data = torch.ones(4, 3)
        return y + x

    return program(x := on.random(4, 3)), x, plain


@loop_test()
@breaking
def test_writes_through_a_local_tensor_and_to_its_dtensor(on, breaks):
    @on.compile
    def program(x):
        shard, doubled = local(x), x * 2
        other = local(doubled)[:, 1]
        pause(breaks)
        shard[:, 0].add_(1)
        total = x.sum(0)
        x.mul_(3)
        shard.clamp_(max=1)
        pause(breaks)
        other.zero_()
        return total, doubled

    return [(program(x), x) for x in (on.random(5, 3), on.random(5, 3))]


@loop_test()
def test_a_local_tensor_that_leaves_the_function_or_enters_beside_its_dtensor(on):
    x = on.random(5, 3)
    shard = on.compile(local)(x)
    shard.add_(1)
    alias = x.detach()
    return on.compile(lambda: (shard.mul_(2), x.sum(0), alias.neg_(), x + 1)[1::2])(), x


@loop_test()
@breaking
def test_writes_through_from_local_and_local_map(on, breaks):
    def scale(shard):
        return shard.mul_(2) + 1

    mapped = local_map(scale, [Shard(0)]) if on.mesh else scale

    @on.compile
    def program(shard, y):
        x = DTensor.from_local(shard, on.mesh, [Shard(0)]) if on.mesh else shard
        pause(breaks)
        x.add_(x.sum(0))
        return mapped(y)

    x, y = on.random(4, 3), on.random(4, 3)
    return program(local(x), y), x, y


@loop_test()
def test_a_write_to_a_constrained_value(on):
    return on.compile(lambda x: (spmd.constrain(x, Shard(1)).add_(1), x * 2))(on.random(4, 4))


@loop_test()
@pytest.mark.parametrize("out", ["plain", "distributed", "resized", "strided"])
def test_out_in_a_loop_that_prints(on, out):
    @on.compile
    def program(x, buffer):
        for index in range(2):
            torch.cumsum(x + index, 0, out=buffer[:, index::2] if out in ("plain", "strided") else buffer)
            print(index)
        return buffer * 1

    shape = {"distributed": (5, 3), "resized": (0,)}.get(out, (5, 6))
    buffer = torch.full(shape, float(torch.distributed.get_rank()))
    return program(on.random(5, 3), buffer if out == "plain" else on.place(torch.zeros(shape))), buffer * (
        out == "plain"
    )


@loop_test()
def test_a_plain_buffer_that_holds_anything_is_filled_row_by_row(on):
    buffer = torch.full((2, 3), float(torch.distributed.get_rank()))
    fill = on.compile(lambda x, row: buffer.__setitem__(row, x.sum(0)))
    for row in range(2):
        fill(on.random(5, 3), row)
    return buffer


@loop_test()
@pytest.mark.parametrize("grad", [False, True])
def test_a_view_across_shards_stays_a_view_across_breaks(on, grad):
    @on.compile
    def program(leaf):
        x = leaf * 2
        print("the base is an input from here on")
        rows, flat = x[1:4], x.view(-1)
        print("and the views are copies")
        x.add_(1)
        first = rows.sum()
        rows[1:].mul_(3)
        print("again")
        return first, flat.sin(), x, rows

    leaf = on.random(5, 3, grad=grad)
    results = program(leaf)
    if grad:
        on.compile(lambda: sum(each.sum() for each in results))().backward()
    return results, leaf.grad


@loop_test()
def test_a_returned_view_follows_its_base(on):
    x = on.random(5, 3)
    rows = on.compile(lambda x: x[1:4])(x)
    column, history = rows[:, 1], []
    for write in (lambda: x.add_(1), on.compile(lambda: x.mul_(2)), on.compile(lambda: column.zero_())):
        write()
        history.append(snapshot([x, rows, column * 2, on.compile(torch.sum)(rows)]))
    return history


@loop_test()
def test_rows_are_iterated_and_updated_in_a_loop_that_prints(on):
    @on.compile
    def program(x):
        for index, row in enumerate(x):
            row += index
            x[-1] *= 2
            print(index)
        return x

    return program(on.random(12, 2))  # more rows than Dynamo recompiles for


@loop_test()
def test_later_calls_bring_new_aliasing(on):
    program = on.compile(lambda first, second: (first.add_(1), second * 2)[1])
    x, y = on.random(4, 4), on.random(4, 4)
    pairs = [(x, y), (x, x), (x, x.detach()), (x, y), (x[:, 0], y[:, 0]), (x[:, 1], x[:, 1]), (x[:, 2], x[:, 3])]
    return [snapshot(program(*pair)) for pair in pairs], x, y


@on_ranks(2)
def test_a_later_call_with_an_overlap_that_no_graph_can_express(mesh):
    on = Devices(mesh)
    program, shard = on.compile(lambda first, second: first.add_(1) + second), torch.zeros(4)
    program(on.random(6), on.random(6))
    with pytest.raises(RuntimeError, match="writes to first, which shares memory with another argument"):
        program(*(DTensor.from_local(part, mesh, [Shard(0)]) for part in (shard[1:], shard[:3])))
    assert not shard.any()


@loop_test()
def test_weights_that_are_tied_later(on):
    model = on.distribute(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    step = on.compile(lambda x: model(x).sum().backward())
    step(on.random(6, 4))
    model[1].weight = model[0].weight
    step(on.random(6, 4))
    return model[0].weight.grad


@loop_test()
@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_the_users_generator_and_draws_that_do_not_trace(on, placement):
    generator, x = torch.Generator().manual_seed(3), on.place(torch.zeros(5, 3), placement)
    if on.mesh and on.mesh.get_rank():
        generator.manual_seed(4)
        torch.manual_seed(4)

    @on.compile
    def program():
        x.uniform_(generator=generator)
        return (
            torch.bernoulli(x, generator=generator),
            torch.multinomial(x, 2, generator=generator),
            x.clone().random_(9),
        )

    return program(), program(), x
