"""The whole step in one graph, and compiled autograd."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from tests.compare import assert_close, check, full, outcome, spread, trainable
from tests.ranks import on_ranks

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adam": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
    "fused sgd": functools.partial(torch.optim.SGD, lr=0.1, fused=True),
    "fused adamw": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    "adafactor": functools.partial(torch.optim.Adafactor, lr=0.01),
    "muon": functools.partial(torch.optim.Muon, lr=0.01),
}
DECAY = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9, bias=False), nn.Tanh(), nn.Linear(9, 4, bias=False))


def trainer(model, make_optimizer, micro_batches=1, scheduler=DECAY):
    optimizer = make_optimizer(model.parameters())

    def step(x):
        for part in x.chunk(micro_batches, 1):
            loss = model(part).square().mean()
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, scheduler(optimizer)


def train_beside_one_device(
    mesh, placement, optimizer, steps=6, tolerance=1e-4, micro_batches=1, scheduler=DECAY, **settings
):
    reference, model = network(), spmd.distribute(network(), mesh, {"*": placement})
    (expected, schedule), (step, own_schedule) = (
        trainer(m, optimizer, micro_batches, scheduler) for m in (reference, model)
    )
    step = torch.compile(step, **({"backend": "spmd_eager", "fullgraph": True} | settings))
    with watching() as graphs:
        for _ in range(steps):
            x = torch.randn(64, 4, 6)
            assert_close(step(spread(x, mesh, Shard(0))), expected(x), tolerance)
            schedule.step()
            own_schedule.step()
    assert_close(list(model.parameters()), list(reference.parameters()), tolerance)
    assert all(p.placements == (placement,) and p.grad is None for p in model.parameters())
    return [report_on(graph.program, graph.phase) for graph in graphs]


@on_ranks(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stock_optimizer_with_a_schedule(mesh, name):
    tolerance = 2e-3 if name == "muon" else 1e-4  # it works in bfloat16
    graphs = train_beside_one_device(mesh, Shard(0), OPTIMIZERS[name], tolerance=tolerance)
    assert len(graphs) == 1 + (name == "sgd")  # its first step does something else


def in_groups(parameters):
    first, second = parameters
    return torch.optim.AdamW([{"params": [first], "weight_decay": 0.3}, {"params": [second], "lr": 0.03}], lr=0.01)


@on_ranks(2)
def test_every_parameter_group_keeps_its_state(mesh):
    assert len(train_beside_one_device(mesh, Shard(0), in_groups)) == 1


@on_ranks(2)
def test_a_second_step_in_one_graph_reaches_new_parameters(mesh):
    def twice(model):
        optimizer = in_groups(model.parameters())

        def step(x):
            for part in (model[0], model):
                part(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        return step

    reference, model = network(), spmd.distribute(network(), mesh, {"*": Shard(0)})
    expected, step = twice(reference), torch.compile(twice(model), backend="spmd_eager", fullgraph=True)
    for x in torch.randn(3, 8, 6):
        assert step(spread(x, mesh, Shard(0))) is expected(x)
    assert_close(list(model.parameters()), list(reference.parameters()))


@on_ranks(2)
def test_a_cyclic_schedule_of_adams_momentum_compiles_once(mesh):
    cycle = functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=8)
    assert len(train_beside_one_device(mesh, Shard(0), OPTIMIZERS["adamw"], scheduler=cycle)) == 1


@on_ranks(2)
def test_a_gradient_scaler_skips_a_step_that_overflows_on_one_rank(mesh):
    def scaled(model):
        optimizer, scaler = OPTIMIZERS["sgd"](model.parameters()), torch.amp.GradScaler("cpu")

        def step(x):
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step, scaler

    reference, model = network(), spmd.distribute(network(), mesh, {"*": Shard(0)})
    (expected, one), (step, other) = scaled(reference), scaled(model)
    batches = torch.randn(3, 8, 6)
    batches[1, -1, 0] = torch.nan
    for x in batches:
        torch.compile(step, backend="spmd_eager")(spread(x, mesh, Shard(0)))
        expected(x)
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert one.get_scale() == other.get_scale() == 2**15


@on_ranks(2)
def test_lbfgs_which_dynamo_never_traces(mesh):
    def searching(model):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def loss(x):
            optimizer.zero_grad()
            (value := model(x).square().mean()).backward()
            return value.detach()

        return lambda x: optimizer.step(functools.partial(loss, x))

    reference, model = network(), spmd.distribute(network(), mesh, {"0.weight": Shard(0)})
    expected, step = searching(reference), torch.compile(searching(model), backend="spmd_eager")
    for x in torch.randn(2, 8, 6):
        assert_close(step(spread(x, mesh, Shard(0))), expected(x))
    assert_close(list(model.parameters()), list(reference.parameters()))


@on_ranks(2)
def test_a_checkpoint_that_is_not_traced_and_an_average_of_the_weights(mesh):
    def averaging(model):
        average, optimizer = torch.optim.swa_utils.AveragedModel(model), torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            checkpoint_sequential(model, 2, x, use_reentrant=False).square().mean().backward()
            optimizer.step()
            average.update_parameters(model)

        return step, average

    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 2048), nn.Tanh(), nn.Linear(2048, 4))

    (expected, reference), (step, average) = (
        averaging(wide()),
        averaging(spmd.distribute(wide(), mesh, {"*": Shard(0)})),
    )
    for x in torch.randn(2, 7, 6) / 9:
        torch.compile(step, backend="spmd_eager")(spread(x, mesh, Shard(0)))
        expected(x)
    assert_close(average.state_dict(), reference.state_dict())


@on_ranks(2)
def test_the_whole_step_through_inductor(mesh):
    assert len(train_beside_one_device(mesh, Replicate(), OPTIMIZERS["adamw"], steps=4, backend="spmd")) == 1


@on_ranks(2)
def test_micro_batches_are_reduced_once(mesh):
    def gradient_bytes(micro_batches):
        torch.compiler.reset()
        return train_beside_one_device(mesh, Replicate(), OPTIMIZERS["sgd"], 2, micro_batches=micro_batches)[
            -1
        ].sent_bytes

    assert gradient_bytes(4) == gradient_bytes(1)


@on_ranks(2)
def test_gradients_that_leave_the_graph_accumulate_in_their_parameters_placements(mesh):
    def accumulate(x, weight, plain):
        (x @ weight + plain).sin().sum().backward()

    values = torch.randn(5, 4), trainable(4, 3), trainable(3)
    placed = spread(values[0], mesh, Shard(0)), spread(values[1], mesh, Shard(1)), spread(values[2], mesh)
    for _ in range(2):
        torch.compile(accumulate, backend="spmd_eager", fullgraph=True)(*placed)
        accumulate(*values)
    assert placed[1].grad.placements == (Shard(1),) and not isinstance(placed[2].grad, DTensor)
    assert_close([x.grad for x in placed[1:]], [x.grad for x in values[1:]])


@on_ranks(2)
@pytest.mark.parametrize("breaks_after", ["0", "2"])
def test_a_step_with_a_graph_break_in_its_forward_pass_still_learns(mesh, breaks_after):
    reference, model = network(), spmd.distribute(network(), mesh, {"*": Shard(0)})
    model.get_submodule(breaks_after).register_forward_hook(lambda *_: torch._dynamo.graph_break())
    (expected, _), (step, _) = (trainer(each, OPTIMIZERS["adamw"]) for each in (reference, model))
    for x in torch.randn(3, 8, 1, 6):
        assert_close(torch.compile(step, backend="spmd_eager")(spread(x, mesh, Shard(0))), expected(x))
    assert_close(list(model.parameters()), list(reference.parameters()))


@on_ranks(2)
def test_backward_reaches_the_weights_behind_a_loss_from_outside(mesh):
    weight = spread(trainable(4), mesh, Shard(0))
    torch.compile(lambda loss: (loss * 3).backward(), backend="spmd_eager")((weight * 2).sum())
    assert_close(weight.grad, torch.full((4,), 6.0))


@on_ranks(2)
def test_a_hook_on_a_parameter_runs(mesh):
    weight = spread(trainable(4), mesh, Shard(0))
    weight.register_hook(lambda grad: grad * 3)
    torch.compile(lambda: (weight * 2).sum().backward(), backend="spmd_eager")()
    assert_close(weight.grad, torch.full((4,), 6.0))


def compiled_autograd(**settings):
    return torch._dynamo.compiled_autograd._enable(torch.compile(backend="spmd_eager", fullgraph=True, **settings))


@on_ranks(2)
@pytest.mark.parametrize("compile_forward", [False, True])
def test_compiled_autograd_with_hooks_accumulation_and_changing_sizes(mesh, compile_forward):
    def program(x, weight):
        return F.linear(x, weight).flatten(0, 1).tanh() if compile_forward else F.linear(x, weight).tanh()

    forward = torch.compile(program, backend="spmd_eager", dynamic=True) if compile_forward else program
    weight = trainable(5, 3)
    placed = spread(weight, mesh, Shard(1))
    for each in (weight, placed):
        each.register_hook(lambda grad: grad * 2)
    with watching() as graphs:
        for length in (6, 8, 10, 14, 12):
            x = torch.randn(2, length, 3)
            program(x, weight).sum().backward()
            loss = forward(spread(x, mesh, Shard(1) if compile_forward else Shard(0)), placed).full_tensor().sum()
            with compiled_autograd(dynamic=True):
                loss.backward()
            assert placed.grad.placements == (Shard(1),)
            assert_close(placed.grad, weight.grad)
    assert 1 <= sum(graph.phase == "inference" for graph in graphs) <= 3


def test_dynamic_compiled_autograd_twice_across_a_reset(fake_mesh):
    """No size of the first round's ShapeEnv may turn up in the second, where it would equate global and local."""

    def program(x, counter):
        counter.add_(1)
        return x.exp()

    mesh = fake_mesh(dp=2)
    for _ in range(2):
        torch._dynamo.reset()
        for forward in (program, torch.compile(program, backend="spmd_eager", dynamic=True)):
            for size in (12, 6):
                x, counter = spread(trainable(size), mesh, Shard(0)), spread(torch.zeros(size), mesh, Shard(0))
                result = forward(x, counter)
                with compiled_autograd(dynamic=True):
                    result.backward(torch.ones_like(result))
                assert (x.grad.shape, x.grad.placements) == ((size,), (Shard(0),))
                assert_close(x.grad.to_local(), x.to_local().exp().detach())
                assert_close(counter.to_local(), torch.ones(size // 2))


@on_ranks(2)
def test_the_public_switch_for_compiled_autograd(mesh):
    weight = spread(trainable(4), mesh, Shard(0))
    loss = (weight * 2).sum()
    with torch._dynamo.config.patch(compiled_autograd=True), watching() as graphs:
        torch.compile(lambda: loss.backward(), backend="spmd_eager")()
    assert_close(weight.grad, torch.full((4,), 2.0))
    assert graphs


@on_ranks(2)
@pytest.mark.parametrize("whole_step", [False, True])
def test_activation_checkpointing_with_dropout(mesh, whole_step):
    def program(x, weight):
        hidden = checkpoint(lambda x: F.dropout(x @ weight, 0.5).softmax(0) - 1, x, use_reentrant=False)
        return hidden, torch.autograd.grad(hidden.square().sum(), x)[0] if whole_step else None

    def result(function, *placements):
        torch.manual_seed(1)
        arguments = [spread(x, mesh, placement) for x, placement in zip(values, placements, strict=True)]
        return outcome(lambda *a: function(*a)[1].detach() if whole_step else function(*a)[0], arguments)

    values = trainable(6, 4), trainable(4, 5)
    compiled = torch.compile(
        (lambda *a: [x.detach() for x in program(*a)]) if whole_step else program, backend="spmd_eager"
    )
    assert_close(result(compiled, Shard(0), Shard(1)), full(result(compiled, Replicate(), Replicate())))


@on_ranks(2)
def test_weights_past_the_budget_are_gathered_again(mesh):
    def program(x, *weights):
        for weight in weights:
            x = F.linear(x, weight / 8).tanh()
        return x

    def gathers(budget):
        torch.compiler.reset()
        weights = [(trainable(32, 32), Shard(0)) for _ in range(6)]
        report = check(
            mesh,
            program,
            (trainable(4096, 32), Shard(0)),
            *weights,
            tolerance=1e-3,
            options={"keep_gathered_bytes": budget},
        )
        return sum(transfer.kind == "all_gather" for graph in report.graphs for transfer in graph.transfers)

    assert gathers(0) > gathers(3 * 4096) >= gathers(1 << 20) == 6


@on_ranks(2)
@pytest.mark.parametrize(("name", "placement"), [("adamw", Shard(0)), ("fused adamw", Replicate())])
def test_a_replicated_parameter_gets_sharded_state_where_the_batch_is_cut(mesh, name, placement):
    def make():
        torch.manual_seed(0)
        return nn.Linear(6, 1024)

    reference, model = make(), spmd.distribute(make(), mesh, {})
    (expected, _), (step, schedule) = trainer(reference, OPTIMIZERS[name]), trainer(model, OPTIMIZERS[name])
    for x in torch.randn(3, 4096, 1, 6):
        assert_close(torch.compile(step, backend="spmd_eager")(spread(x, mesh, Shard(0))), expected(x))
    assert_close(model.weight, reference.weight)
    assert [state["exp_avg"].placements for state in schedule.optimizer.state.values()] == [
        (placement,),
        (Replicate(),),
    ]
