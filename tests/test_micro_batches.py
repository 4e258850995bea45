"""Micro-batches leave the answer of a step as it is."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.course import Run
from tests.compare import spread
from tests.loops import Devices, loop_test, snapshot
from tests.ranks import on_ranks

SIZES = dict(vocab_size=48, hidden_size=16, intermediate_size=24, num_attention_heads=2, num_key_value_heads=2)


def decoder(kind="llama", layers=2, **changes):
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=layers, pad_token_id=0, **SIZES | changes)
    return hf.AutoModelForCausalLM.from_config(config)


def text(rows, length=10):
    """The rows have different numbers of labels."""
    ids = torch.randint(1, 48, (rows, length))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) > torch.arange(rows)[:, None] + 1, -100)}


def train(devices, model, loss_of, batches, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)

    def step(batch):
        loss, *others = made if isinstance(made := loss_of(batch), tuple) else [made]
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return [x.detach() for x in (loss, norm, *others)]

    step = devices.compile(step, options=options, fullgraph=True)
    return [snapshot(step(batch)) for batch in batches], model.state_dict()


def distributed(devices, model, **jobs):
    return devices.distribute(model, spmd.standard_rules(model, **jobs))


def train_on_text(devices, model, shapes, jobs, **options):
    place = devices.place if "fully_sharded" in jobs else lambda x: x
    batches = [{name: place(x) for name, x in text(*shape).items()} for shape in shapes]
    model = distributed(devices, model, **jobs)
    return train(devices, model, lambda batch: model(**batch, use_cache=False).loss, batches, **options)


def passes(graphs):
    events = graphs[0].program.course.by_rank[0]
    return len({event.section for event in events if isinstance(event, Run) and event.turn is not None})


@loop_test()
def test_the_mean_is_over_all_labels_of_rows_that_do_not_divide(devices):
    with watching() as graphs:
        jobs = {"fully_sharded": "dp"}
        found = train_on_text(devices, decoder(layers=1), [(10,)] * 2, jobs, micro_batches=3, keep_gathered_bytes=2000)
    assert not devices.mesh or passes(graphs) == 1
    return found


LOSSES = {
    "pairs": (nn.Tanh, lambda model, x: F.cross_entropy(model(x) @ model(x.cos()).T, torch.arange(len(x)))),
    "batch norm": (lambda: nn.BatchNorm1d(7), lambda model, x: model(x).square().mean()),
    "the largest": (nn.Tanh, lambda model, x: model(x).amax() + model(x).logsumexp(0).sum()),
    "with outputs": (nn.Tanh, lambda model, x: ((y := model(x)).square().mean(), y, y.argmax(-1))),
    "a running sum": (nn.Tanh, lambda model, x: model(x).cumsum(0).square().mean()),
}


@loop_test()
@pytest.mark.parametrize(
    ("name", "job"),
    [*((name, "fully_sharded") for name in LOSSES), ("batch norm", "pipeline"), ("with outputs", "pipeline")],
)
def test_losses_that_need_all_rows(devices, name, job):
    middle, loss = LOSSES[name]
    model = distributed(devices, nn.Sequential(nn.Linear(5, 7, bias=False), middle(), nn.Linear(7, 3)), **{job: "dp"})
    batches = [devices.random(rows, 5) for rows in (10, 10, 7)[: 3 if name == "pairs" else 2]]
    return train(devices, model, lambda x: loss(model, x), batches, micro_batches=3)


@on_ranks(2)
def test_dropout_draws_the_same_masks(mesh):
    def losses(count):
        torch.manual_seed(0)
        model = Devices(mesh).distribute(nn.Sequential(nn.Linear(6, 32), nn.Dropout(), nn.Linear(32, 4)))
        batches = [spread(torch.randn(10, 6), mesh, Shard(0)) for _ in range(2)]
        return snapshot(train(Devices(mesh), model, lambda x: model(x).square().mean(), batches, micro_batches=count))

    torch.testing.assert_close(losses(3), losses(1))


@loop_test()
@pytest.mark.parametrize(("job", "count"), [("pipeline", 1), ("pipeline", 3), ("fully_sharded", 3)])
def test_a_compiled_model_with_backward_outside_and_evaluation(devices, job, count):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.GELU(), nn.Linear(7, 3))
    compiled = devices.compile(distributed(devices, model, **{job: "dp"}), options={"micro_batches": count})
    x = devices.place(torch.randn(12, 5), Replicate() if job == "pipeline" else Shard(0))
    (y := compiled(x)).square().sum().backward()
    with torch.no_grad():
        return y, compiled(x), [p.grad for p in model.parameters()]


def explained(mesh, **options):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4)))
    spmd.distribute(model, mesh, {"*": Shard(0)})
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return spmd.explain(step, spread(torch.empty(1 << 15, 256), mesh, Shard(0)), options=options).graphs[0]


def test_activations_shrink_and_weights_travel_as_seldom_as_memory_allows(fake_mesh):
    whole = explained(mesh := fake_mesh(dp=2))
    roomy, tight = (explained(mesh, micro_batches=8, keep_gathered_bytes=size) for size in (1 << 30, 0))
    assert roomy.peak_usage["activations"] < whole.peak_usage["activations"] / 4
    assert roomy.sent_bytes == whole.sent_bytes and tight.sent_bytes >= 8 * whole.sent_bytes


def test_spare_memory_saves_reductions_before_it_saves_casts(fake_mesh):
    def sent(**options):
        model = spmd.distribute(nn.Linear(256, 256, bias=False), mesh, {})
        model.weight.grad = spread(torch.zeros(256, 256), mesh, Shard(0))

        def step(x):
            with torch.autocast("cpu", torch.bfloat16):
                model(x).square().mean().backward()
            return spmd.constrain(model.weight.grad, Shard(0))

        return (
            spmd.explain(step, spread(torch.empty(1 << 15, 256), mesh, Shard(0)), options=options).graphs[0].sent_bytes
        )

    mesh, half_a_gradient = fake_mesh(dp=2), 256 * 256 * 2
    assert (
        sent(micro_batches=8, keep_gathered_bytes=half_a_gradient)
        == sent(micro_batches=8)
        < sent(micro_batches=8, keep_gathered_bytes=0)
    )


def test_a_batch_that_is_needed_whole_too_often_runs_whole(fake_mesh):
    mesh = fake_mesh(dp=2)
    model = spmd.distribute(
        nn.Sequential(*(x for _ in range(9) for x in (nn.Linear(4, 4), nn.BatchNorm1d(4)))), mesh, {}
    )
    with pytest.warns(UserWarning, match="runs the batch whole"), torch.no_grad():
        spmd.explain(model, spread(torch.empty(8, 4), mesh, Shard(0)), options={"micro_batches": 2})


@loop_test()
@pytest.mark.parametrize("returns_logits", [False, True])
def test_large_logits_are_never_whole_unless_they_are_returned(devices, returns_logits):
    model = distributed(
        devices, nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 96)), fully_sharded="dp"
    )

    def loss_of(batch):
        logits = model(batch[0])
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), ignore_index=0), *[logits] * returns_logits

    batches = [[devices.place(torch.randint(9, (4, 256))) for _ in range(2)] for _ in range(2)]
    with watching() as graphs:
        found = train(devices, model, loss_of, batches, bucket_bytes=4096)
    if devices.mesh and not returns_logits:
        assert passes(graphs) == 1 and report_on(graphs[0].program, "").peak_bytes < 4 * 512 * 96
    assert not (devices.mesh and returns_logits and graphs[0].program.course)
    return found
