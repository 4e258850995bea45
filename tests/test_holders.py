"""What belongs to a parameter, and whatever holds it, outlives `distribute`."""

import copy
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import spmd_compiler as spmd
from tests.compare import assert_close, spread
from tests.ranks import on_ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


@on_ranks(2)
def test_hooks_attributes_and_gradients(mesh):
    model, seen = nn.Linear(6, 4, dtype=torch.bfloat16), []
    model.weight.grad_dtype = torch.float32
    model.weight.grad = torch.full((4, 6), 256.0 + dist.get_rank())
    model.weight.no_decay = True
    handles = [model.weight.register_hook(lambda g: 2 * g), model.bias.register_post_accumulate_grad_hook(seen.append)]
    spmd.distribute(model, mesh, {"*": Shard(0)})

    (model.weight.sum() + model.bias.sum()).backward()
    for handle in handles:
        handle.remove()
    (model.weight.sum() + model.bias.sum()).backward()
    assert_close(model.weight.grad, torch.full((4, 6), 259.0), 0)
    assert model.weight.no_decay and len(seen) == 1 and seen[0] is model.bias


@on_ranks(2)
@pytest.mark.parametrize(("kind", "steps_before"), [("SGD", 0), ("AdamW", 2), ("Adagrad", 0), ("NAdam", 1)])
def test_an_earlier_optimizer_and_list_of_parameters_go_on(mesh, kind, steps_before):
    def train(distributes):
        model, x = network(), torch.randn(8, 6)
        parameters = list(model.parameters())
        optimizer = getattr(torch.optim, kind)(parameters, lr=0.1)

        def step(x):
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(parameters, 0.05)
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(steps_before):
            step(x)
        if distributes:
            spmd.distribute(model, mesh, {"*.weight": Shard(0)})
            step, x = torch.compile(step, backend="spmd_eager"), spread(x, mesh, Shard(0))
        for _ in range(2):
            step(x)
        return list(model.parameters())

    assert_close(train(True), train(False))


@on_ranks(2)
def test_other_holders(mesh):
    model = network()
    reference, freed = copy.deepcopy(model), weakref.ref(model[2].bias)
    record, names, pair = types.SimpleNamespace(x=model[0].bias), {model[0].bias: "b"}, (model[0].weight, 1)
    spmd.distribute(model, mesh, {"*": Shard(0)})
    assert record.x is model[0].bias and names[model[0].bias] == "b" and freed() is None

    def penalty(pair, x):
        return (pair[0] * x).square().sum()

    torch.compile(penalty, backend="spmd_eager")(pair, 3).backward()
    assert_close(model[0].weight.grad, 18 * reference[0].weight.detach())
    assert pair[0].grad is model[0].weight.grad


@on_ranks(2)
def test_two_modules_that_share_a_parameter(mesh):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    for each in (first, second):
        spmd.distribute(each, mesh, {"*": Shard(0)})
    assert second.weight is first.weight and isinstance(second.bias, DTensor)


@on_ranks(2, 2)
def test_buffers_are_the_first_ranks(mesh):
    def buffers(rank):
        values = torch.arange(6).view(2, 3) * (rank + 1)
        kinds = [values.short(), values.T.float(), values > 3, values[0, 1], values[0].expand(4, 3), values[:0]]
        return [*kinds, (values - 2).to_sparse()]

    model, own = nn.Linear(2, 2), buffers(dist.get_rank())
    for index, x in enumerate(own):
        model.register_buffer(f"b{index}", x)
    spmd.distribute(model, mesh, {})
    torch.testing.assert_close(list(model.buffers()), buffers(0))
    assert model.b0 is own[0]


@on_ranks(2)
def test_optimizer_state_on_the_meta_device(mesh):
    model = nn.Linear(2, 2, device="meta")
    optimizer = torch.optim.Adagrad(model.parameters())
    with pytest.raises(spmd.SpmdError, match="Create it after distribute"):
        spmd.distribute(model, mesh, {})
    assert model.weight in optimizer.state
