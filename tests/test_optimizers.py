"""Every stock optimizer has its eager arithmetic, and keeps its state safe."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd
from tests.loops import Devices, loop_test, snapshot
from tests.ranks import on_ranks

NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
FORMS = [
    (name, form)
    for name in NAMES
    for form in ("plain", "foreach", "fused")
    if form == "plain" or form in inspect.signature(getattr(torch.optim, name)).parameters
]


def test_the_list_has_every_optimizer_for_dense_gradients():
    stock = {
        name for name, x in vars(torch.optim).items() if inspect.isclass(x) and issubclass(x, torch.optim.Optimizer)
    }
    assert stock - set(NAMES) == {"Optimizer", "LBFGS", "SparseAdam"}


def training(on, model, optimizer, **settings):
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return on.compile(step, **settings)


@loop_test(tolerance=2e-4)
@pytest.mark.parametrize(("name", "form"), [each for each in FORMS if each[0] != "Muon"])
def test_a_rate_or_a_gradient_of_exactly_zero(on, name, form):
    return through_zeros(on, name, form)


@loop_test(tolerance=5e-4)
def test_so_does_muon_which_rounds_to_bfloat16(on):
    return through_zeros(on, "Muon", "plain")


def through_zeros(on, name, form):
    layer = on.distribute(nn.Linear(4, 3, bias=False))
    optimizer = getattr(torch.optim, name)(layer.parameters(), lr=0.01, **{} if form == "plain" else {form: True})
    step, history = training(on, layer, optimizer, fullgraph=True), []
    for rate, scale in [(0.0, 0), (0.0, 1), (0.01, 0), (0.01, 1), (0.0, 1), (0.005, 1)]:
        optimizer.param_groups[0]["lr"] = rate
        step(on.place(torch.randn(6, 4) * torch.tensor([1, 1, 0, 1]) * scale))
        history.append(snapshot(layer.weight))
    return history


@loop_test(backend="spmd")
def test_a_warm_up_from_zero_through_inductor(on):
    table = on.distribute(nn.Embedding(6, 3))
    optimizer = torch.optim.AdamW(table.parameters(), lr=0.1)
    step, schedule = training(on, table, optimizer), torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 3)
    for _ in range(3):
        step(on.place(torch.tensor([0, 4])))
        schedule.step()
    return table.weight


@loop_test(tolerance=1e-12)
def test_double_precision_weights_get_double_precision_corrections(on):
    layer = on.distribute(nn.Linear(4, 3, dtype=torch.float64))
    step = training(on, layer, torch.optim.Adam(layer.parameters(), lr=0.1))
    for _ in range(2):
        step(on.place(torch.randn(6, 4, dtype=torch.float64)))
    return layer.state_dict()


@loop_test()
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_fused_optimizer_under_a_gradient_scaler(on, name):
    model, scaler = on.network(), torch.amp.GradScaler("cpu")
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, weight_decay=0.1, fused=True)

    @on.compile
    def step(x):
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for last in (1, torch.nan, 1):
        step(on.place(torch.cat([torch.randn(5, 5), torch.full((1, 5), last)])))
    return model.state_dict(), scaler.get_scale()


@loop_test()
@pytest.mark.parametrize("is_alias", [False, True])
def test_state_that_the_user_holds_stays_the_optimizers(on, is_alias):
    layer = on.distribute(nn.Linear(64, 80, bias=False), {})
    optimizer = torch.optim.Adam(layer.parameters(), eps=1e-3)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer.step()
    held = optimizer.state[layer.weight]["exp_avg"]
    held = held.detach() if is_alias else held
    training(on, layer, optimizer)(on.random(8, 64))
    return held


@on_ranks(2)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_state_that_was_sharded_unasked_refuses_to_be_saved_in_part(mesh, is_loaded):
    on = Devices(mesh)
    layer = on.distribute(nn.Linear(64, 80), {})
    optimizer = torch.optim.Adam(layer.parameters())
    if is_loaded:
        layer.weight.grad = torch.ones_like(layer.weight)
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    training(on, layer, optimizer)(on.random(8, 64))
    assert [state["exp_avg"].placements for state in optimizer.state.values()] == [(Shard(0),), (Replicate(),)]
    for state in (optimizer.state_dict(), copy.deepcopy(optimizer.state_dict())):
        with pytest.raises(spmd.SpmdError, match=r"test_optimizers.py:\d+, optimizer state .* spmd_compiler.save"):
            torch.save(state, io.BytesIO())


def test_the_powers_of_adam_are_not_computed_for_each_element(fake_mesh):
    model = spmd.distribute(torch.nn.Linear(64, 64, bias=False), fake_mesh(dp=2), {})
    model.weight.grad, optimizer = torch.ones_like(model.weight), torch.optim.AdamW(model.parameters())
    _, (code,) = run_and_get_code(torch.compile(lambda: optimizer.step(), backend="spmd"))
    before, loop = code.split("for(", 1)
    assert "std::pow" in before and "std::pow" not in loop
