"""`plan` on the user's own step, and its predictions beside those of `explain`."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import spmd_compiler as spmd
from tests.compare import assert_close
from tests.ranks import on_ranks
from tests.test_plan import llama, network


def training(model, make_optimizer=torch.optim.AdamW, parts=1, device_type=None):
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = make_optimizer(trained)

    def step(x):
        for part in x.chunk(parts, 1) if x.ndim > 2 else [x]:
            with torch.autocast(device_type or "cpu", torch.bfloat16, enabled=bool(device_type)):
                loss = (model(part) - part).square().mean()
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def explained(plan, model, x, mesh, **settings):
    step = training(spmd.distribute(copy.deepcopy(model), mesh, plan), **settings)
    (report,) = spmd.explain(step, distribute_tensor(x, mesh, plan.inputs["0"], src_data_rank=None)).graphs
    assert report.title.split(": ")[-1].startswith("training step")
    return report


@pytest.mark.parametrize(
    ("settings", "micro_batches"),
    [
        ({"make_optimizer": functools.partial(torch.optim.SGD, momentum=0.9)}, 1),
        ({"make_optimizer": functools.partial(torch.optim.SGD, momentum=0.9)}, None),
        ({"make_optimizer": functools.partial(torch.optim.AdamW, fused=True), "device_type": "cpu"}, 1),
        ({"make_optimizer": torch.optim.Adagrad}, 1),
    ],
)
def test_a_plan_predicts_what_explain_reports(fake_mesh, settings, micro_batches):
    (model, x), mesh = network(layers=3), fake_mesh(dp=4)
    step = training(model, **settings)
    free = spmd.plan(step, x, mesh)
    plan = spmd.plan(step, x, mesh, int(0.8 * free.peak_bytes), micro_batches=micro_batches)
    report = explained(plan, model, x, mesh, **settings)
    assert plan.options["recompute"] if micro_batches else plan.options["micro_batches"] > 1
    assert (report.seconds, report.peak_bytes) == pytest.approx((plan.seconds, plan.peak_bytes), rel=1e-3)


@pytest.mark.parametrize("parts", [1, 2])
def test_so_does_one_in_which_layers_stand_for_others(fake_mesh, parts):
    model, mesh = network(layers=6, width=512)[0], fake_mesh(dp=4)
    x, pins = torch.empty(4096, 2, 512), dict(pinned={"*": Shard(0)}, batch=Shard(0), micro_batches=1)
    step = training(model, parts=parts)
    plan = spmd.plan(step, x, mesh, int(0.85 * spmd.plan(step, x, mesh, **pins).peak_bytes), **pins)
    assert 0 < len(plan.options["recompute"]) < 6
    assert (plan.report.graphs[0].seconds, plan.report.graphs[0].peak_bytes) == (plan.seconds, plan.peak_bytes)
    report = explained(plan, model, x, mesh, parts=parts)
    assert (report.seconds, report.peak_bytes) == pytest.approx((plan.seconds, plan.peak_bytes), rel=0.1)


def test_the_optimizer_and_frozen_weights_count():
    model, x = network(batch=8, layers=2, width=512)

    def peak(**settings):
        return spmd.plan(training(model, **settings), x, 1, hardware="cpu").peak_bytes

    weights, adamw, sgd = sum(p.nbytes for p in model.parameters()), peak(), peak(make_optimizer=torch.optim.SGD)
    assert adamw - sgd == pytest.approx(2 * weights, rel=0.15)
    model[0].requires_grad_(False)
    assert peak() == pytest.approx(adamw - 1.5 * weights, rel=0.1)


def test_a_step_written_for_a_gpu_is_planned_without_one():
    model, x = network(layers=2)
    on_gpu, on_cpu, wide = (spmd.plan(training(model, device_type=each), x, 2) for each in ("cuda", "cpu", None))
    assert on_gpu.peak_bytes == on_cpu.peak_bytes < wide.peak_bytes


class Distiller:
    def __init__(self):
        self.student, self.teacher, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.parts = types.SimpleNamespace(optimizer=torch.optim.Adam(self.student.parameters(), eps=1e-2))

    def loss(self, batch):
        with torch.no_grad():
            target = self.teacher(batch["x"])
        return (self.student(batch["x"]) - target).square().mean()

    def step(self, batch):
        self.loss(batch).backward()
        self.parts.optimizer.step()
        self.parts.optimizer.zero_grad()


@on_ranks(2)
def test_a_method_with_two_modules_is_planned_and_left_as_it_was(mesh):
    job, x = Distiller(), torch.randn(64, 8)
    job.step({"x": x})
    reference, before = copy.deepcopy(job), list(job.student.parameters())
    plan = spmd.plan(job.step, {"x": x}, mesh)
    assert set(plan.parameters) == {"student.weight", "student.bias", "teacher.weight", "teacher.bias"}
    assert all(a is b for a, b in zip(before, job.parts.optimizer.param_groups[0]["params"], strict=True))
    spmd.distribute(nn.ModuleDict({"student": job.student, "teacher": job.teacher}), mesh, plan)
    torch.compile(job.step, backend="spmd_eager")({"x": distribute_tensor(x, mesh, plan.inputs["x"])})
    reference.step({"x": x})
    assert_close(list(job.student.parameters()), list(reference.student.parameters()))


def test_a_step_that_is_given_its_model_under_checkpointing():
    def step(model, optimizer, batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model, batch = llama(8, 2048, layers=20)
    inputs, pins = (model, torch.optim.AdamW(model.parameters()), batch), dict(pinned={"*": Shard(0)}, batch=Shard(0))
    keeping = spmd.plan(step, inputs, {"dp": 8}, **pins)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    checkpointed = spmd.plan(step, inputs, {"dp": 8}, **pins)
    assert checkpointed.peak_bytes < 0.6 * keeping.peak_bytes and checkpointed.seconds > keeping.seconds
    assert set(keeping.inputs) == {"2.input_ids", "2.labels"} and all(x.is_meta for x in model.parameters())


def test_steps_that_cannot_be_planned():
    model, x = nn.Linear(4, 4), torch.ones(8, 4)

    def branching(x):
        if model(x).sum() > 0:
            model(x).sum().backward()

    for step, message in [
        (branching, r"branching cannot run .* one graph: .*test_planned_steps.py:\d+"),
        (lambda x: model(x), "leaves its backward pass to the caller"),
        (lambda x: x * 2, "must name its modules"),
        (3, "takes a step or an nn.Module"),
    ]:
        with pytest.raises(spmd.SpmdError, match=message):
            spmd.plan(step, x, 2)
    with pytest.raises(spmd.SpmdError, match=r"its own torch\.autocast"):
        spmd.plan(branching, x, 2, autocast=torch.bfloat16)
