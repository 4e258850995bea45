"""A model on the stages of a pipeline."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.pipelining import schedules

import spmd_compiler as spmd
from spmd_compiler.modules.pipeline import balanced
from spmd_compiler.sharding.schedules import SCHEDULES, Schedule
from tests import ranks
from tests.compare import assert_close
from tests.loops import Devices, loop_test, snapshot
from tests.ranks import on_ranks
from tests.test_micro_batches import decoder, distributed, train, train_on_text
from tests.test_trainers import bigrams
from tests.trainers import follow_one_process, outcome


def chain(layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(layers)))


def fit(devices, model, **options):
    return train(devices, model, lambda x: model(x).square().mean(), torch.randn(2, 5, 5), **options)


@loop_test()
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule(devices, schedule):
    return fit(devices, distributed(devices, chain(), pipeline="dp", schedule=schedule), micro_batches=5)


@loop_test(3, backend="spmd")
@pytest.mark.long
def test_three_ranks_through_inductor_with_fewer_micro_batches_than_stages(devices):
    return fit(devices, distributed(devices, chain(6), pipeline="dp"), micro_batches=2)


@loop_test()
@pytest.mark.parametrize(
    ("schedule", "lengths"), [("1f1b", [10]), pytest.param(None, [10, 7, 9], marks=pytest.mark.long)]
)
def test_tied_embeddings(devices, schedule, lengths):
    model, jobs = decoder(tie_word_embeddings=True), {"pipeline": "dp", "schedule": schedule}
    return train_on_text(devices, model, [(4, length) for length in lengths], jobs, micro_batches=2)


@loop_test(2, 2)
@pytest.mark.long
@pytest.mark.parametrize("job", ["fully_sharded", "tensor_parallel"])
def test_beside_another_job(devices, job):
    return train_on_text(devices, decoder(), [(8,)] * 2, {job: "dp", "pipeline": "tp"}, micro_batches=2)


def test_the_embedding_and_the_head_count_in_the_balance():
    assert balanced((0.1, 1, 1, 1, 1, 1, 1, 2), Schedule("1f1b", 2)) == (0, 0, 0, 0, 0, 1, 1, 1)
    schedule = Schedule("zero-bubble-v", 2)
    assert list(map(schedule.rank_of, balanced((0.1, 1, 1, 1, 1, 2), schedule))).count(1) == 3


@loop_test()
@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_stage_ends_inside_a_layer_where_that_balances_the_ranks(devices, checkpointed):
    model, jobs = decoder(layers=3), {"pipeline": "dp", "schedule": "1f1b"}
    rules = spmd.standard_rules(model, **jobs)
    parts = ("self_attn.o_proj", "post_attention_layernorm", "mlp.up_proj")
    placements = [rules[f"model.layers.1.{name}.weight"]["dp"] for name in parts]
    assert [each.units.on(2)[1][each.unit] for each in placements] == [0, 1, 1]
    if checkpointed:
        model.gradient_checkpointing_enable()
    return train_on_text(devices, model, [(4,)] * 2, jobs, micro_batches=2)


def in_two_micro_batches(model, optimizer):
    @torch.compile(backend="spmd_eager", options={"micro_batches": 2})
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@on_ranks(2)
def test_a_checkpoint_loads_into_other_stages_and_layouts(mesh, tmp_path):
    def job(**jobs):
        model = distributed(Devices(mesh), chain(), **jobs)
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer}, in_two_micro_batches(model, optimizer)

    (parts, step), x = job(pipeline="dp"), torch.randn(4, 5)
    assert sum(p.to_local().numel() for p in parts["model"].parameters()) == 2 * 30
    step(x)
    spmd.save(tmp_path, **parts)
    step(x)
    for jobs in ({"pipeline": "dp", "schedule": "1f1b"}, {"fully_sharded": "dp"}):
        others, other_step = job(**jobs)
        spmd.load(tmp_path, **others)
        other_step(x)
        assert_close(others["model"].state_dict(), snapshot(parts["model"].state_dict()))


@on_ranks(2)
@pytest.mark.long
def test_a_model_is_initialised_exported_and_read_on_stages(mesh, tmp_path):
    def made(weights=None, **jobs):
        torch.manual_seed(0)
        with torch.device("meta"):
            model = decoder(tie_word_embeddings=True)
        return spmd.distribute(model, mesh, spmd.standard_rules(model, **jobs), weights=weights)

    staged, expected = made(pipeline="dp"), snapshot(made(fully_sharded="dp").state_dict())
    spmd.export(staged, tmp_path)
    alone = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    for model in (staged, alone, again := made(tmp_path, pipeline="dp", schedule="1f1b")):
        assert_close(dict(model.state_dict()), dict(expected), 0)
    prompt, settings = torch.arange(1, 7).view(2, 3), dict(max_new_tokens=2, do_sample=False)
    assert torch.equal(
        spmd.generate(again, prompt, backend="spmd_eager", **settings), alone.generate(prompt, **settings)
    )


@on_ranks(2)
def test_a_trainer(mesh, tmp_path):
    def job(launch):
        rules = lambda model: spmd.standard_rules(model, pipeline="dp")  # noqa: E731
        partitioning = dict(mesh=mesh, rules=rules, options={"micro_batches": 2})
        trainer = bigrams(launch, rows=8, shards=1, settings={"save_strategy": "epoch"}, partitioning=partitioning)
        trainer.train()
        return outcome(trainer)

    follow_one_process(job, tmp_path)


def lose_the_first_stage(mesh):
    """The last stage has all that its update needs before the first has run its backward."""
    model = distributed(Devices(mesh), chain(2), pipeline="dp", schedule="1f1b")
    step = in_two_micro_batches(model, torch.optim.SGD(model.parameters()))
    step(x := torch.randn(4, 5))
    before = [p.to_local().clone() for p in model.parameters()]
    if dist.get_rank() == 0:
        stock, waits = schedules._wait_batch_p2p, itertools.count(1)
        schedules._wait_batch_p2p = lambda works: stock(works) or (next(waits) == 3 and os._exit(0))
    with pytest.raises(spmd.SpmdError, match="another rank has died"):
        step(x)
    return all(map(torch.equal, before, [p.to_local() for p in model.parameters()], strict=True))


def test_a_stage_that_dies_gives_an_error_and_no_torn_weights():
    pool = ranks.Pool(2)
    for pipe in pool.pipes:
        pipe.send(((2,), __name__, "lose_the_first_stage", {}))
    assert pool.pipes[1].poll(60)
    assert pool.pipes[1].recv() == (None, True)
    pool.close()
