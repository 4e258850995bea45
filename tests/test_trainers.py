"""A partitioned trainer follows the stock one in one process, with the same global batch."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import trl
from safetensors.torch import load_file
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import spmd_compiler as spmd
from tests import models, ranks
from tests.compare import assert_close
from tests.loops import loop_test, snapshot
from tests.ranks import on_ranks
from tests.trainers import decoder, follow_one_process, is_sharded, launched, outcome, padding, texts, tokenizer, tokens

ACCUMULATING = dict(gradient_accumulation_steps=2, warmup_steps=1)
SAVING = dict(save_strategy="steps", save_steps=1)
STORED = Path(__file__).parent / "stored/trainer_checkpoint_1"


class Bigrams(nn.Module):
    """Quick to compile."""

    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(models.VOCABULARY, width), nn.Linear(width, models.VOCABULARY)

    def forward(self, input_ids, labels=None, attention_mask=None):
        logits = self.head(self.embedding(input_ids).tanh())
        loss = {} if labels is None else {"loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}
        return loss | {"logits": logits}


def bigrams(launch, cls=hf.Trainer, rows=16, width=64, collator=None, **parts):
    data = dict(train_dataset=tokens(rows), eval_dataset=tokens(7), data_collator=collator or padding())
    return launch.trainer(cls, model=Bigrams(width), **data, **parts)


@on_ranks(2)
def test_sft_with_adapters_checkpointing_and_tensor_parallelism(_, tmp_path):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("heads",))

    def job(launch):
        settings = ACCUMULATING | dict(gradient_checkpointing=True, pad_to_multiple_of=16)
        settings |= SAVING if launch.partitions else {}
        trainer = launch.trainer(
            trl.SFTTrainer,
            trl.SFTConfig,
            shards=1,
            settings=settings,
            partitioning=dict(mesh=mesh, rules=lambda model: spmd.standard_rules(model, tensor_parallel="heads")),
            model=decoder(),
            peft_config=peft.LoraConfig(),
            processing_class=tokenizer(),
            train_dataset=texts(24, "text"),
        )
        counters.clear()
        trainer.train()
        straight = outcome(trainer)
        if launch.partitions:
            trainer.train(f"{trainer.args.output_dir}/checkpoint-2")
            assert_close(outcome(trainer)[1], straight[1], 1e-6)
            assert not counters["graph_break"]
        return straight

    follow_one_process(job, tmp_path)


@pytest.mark.long
@on_ranks(2)
def test_dpo_pairs_rows_across_the_ranks(_, tmp_path):
    def job(launch):
        settings = ACCUMULATING | dict(use_weighting=True, pad_to_multiple_of=32)
        parts = dict(processing_class=tokenizer(), train_dataset=texts(16, "prompt", "chosen", "rejected"))
        reference = decoder(initializer_range=0.1)
        trainer = launch.trainer(
            trl.DPOTrainer, trl.DPOConfig, settings=settings, model=decoder(), ref_model=reference, **parts
        )
        trainer.train()
        assert is_sharded(reference.lm_head.weight) == launch.partitions
        return outcome(trainer)

    follow_one_process(job, tmp_path)


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        loss = F.mse_loss(outputs["logits"], F.one_hot(inputs["input_ids"], models.VOCABULARY).float())
        loss = loss + model.head.weight.norm()
        return (loss, outputs) if return_outputs else loss


@on_ranks(2)
def test_an_own_loss_with_metrics_and_a_short_last_batch(_, tmp_path):
    def metrics(predicted):
        return {"mean": predicted.predictions.mean(), "rows": len(predicted.label_ids)}

    def job(launch):
        trainer = bigrams(launch, OwnLoss, settings=ACCUMULATING, compute_metrics=metrics)
        trainer.train()
        trainer.evaluate()
        return outcome(trainer), trainer.predict(tokens(7)).predictions

    follow_one_process(job, tmp_path)


@on_ranks(2)
@pytest.mark.parametrize(
    ("rules", "options", "pending"), [(None, {}, 3), ({}, {}, 3), (None, {"unreduced_bytes": 0}, 0)]
)
def test_accumulated_gradients_are_reduced_once_into_sharded_state(_, rules, options, pending, tmp_path):
    def job(launch):
        class Look(hf.TrainerCallback):
            def on_substep_end(self, *_, model, **__):
                if launch.partitions:
                    assert sum(x.grad.placements[0].is_partial() for x in model.parameters()) == pending

        partitioning = dict(rules=rules, options=options)
        trainer = bigrams(launch, settings=ACCUMULATING, partitioning=partitioning, callbacks=[Look])
        trainer.train()
        assert is_sharded(trainer.optimizer.state[trainer.model.head.weight]["exp_avg"]) == launch.partitions
        return outcome(trainer)

    follow_one_process(job, tmp_path)


def noisy(rows):
    batch = padding()(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}


def resumed(_, folder, checkpoints=(None,), partitions=True):
    """The collator draws, so the random state matters. The second checkpoint starts an epoch."""
    results = []
    with launched(folder, partitions) as launch:
        trainer = bigrams(launch, rows=8, width=4, collator=noisy, settings=SAVING | dict(num_train_epochs=2))
        for checkpoint in checkpoints:
            trainer.train(checkpoint and str(checkpoint))
            figures, weights = outcome(trainer)
            results.append(([row["loss"] for row in figures[:-1]], weights))
    return results


def test_checkpoints_resume_on_more_ranks_and_from_a_stock_trainer(tmp_path):
    (expected,) = ranks.run((1,), resumed, folder=tmp_path, partitions=False)[0]
    assert_close(ranks.run((1,), resumed, folder=tmp_path), [[expected]])
    checkpoints = [tmp_path / "ranks/checkpoint-2", STORED, tmp_path / "alone 0/checkpoint-2"]
    assert_close(ranks.run((2,), resumed, folder=tmp_path, checkpoints=checkpoints), [[expected] * 3] * 2)


@pytest.mark.long
@on_ranks(2)
def test_the_best_checkpoint_is_kept_and_a_failed_one_is_not(_, tmp_path):
    best = dict(eval_strategy="steps", load_best_model_at_end=True, metric_for_best_model="rank", save_total_limit=2)
    scores = iter([1, 3, 2, 0, 0])
    with launched(tmp_path) as launch:
        trainer = bigrams(launch, settings=SAVING | best, compute_metrics=lambda _: {"rank": next(scores)})
        trainer.train()
        folder = Path(trainer.args.output_dir)
        assert trainer.state.best_model_checkpoint == str(folder / "checkpoint-2")
        assert_close(outcome(trainer)[1], load_file(folder / "checkpoint-2/model.safetensors"), 0)
        with (
            mock.patch.object(hf.TrainerState, "save_to_json", side_effect=OSError("No space left on device")),
            pytest.raises(spmd.SpmdError, match="No space left"),
        ):
            trainer.train()
    dist.barrier()
    assert sorted(each.name for each in folder.iterdir()) == ["checkpoint-2", "checkpoint-4"]


class OwnLoader(hf.Trainer):
    def get_train_dataloader(self):
        sampler = DistributedSampler(self.train_dataset)
        return DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=self.data_collator)


@on_ranks(2)
def test_what_is_refused(_, tmp_path):
    with launched(tmp_path) as launch:
        for parts, message in [
            (dict(settings={"fsdp": True}), "argument fsdp"),
            (dict(settings={"optim": "lomo"}), "optim="),
            (dict(settings={"torch_compile_backend": "aot_eager"}), "torch_compile_backend"),
            (dict(partitioning={"options": {"bucket": 1}}), "unknown option 'bucket'"),
            (dict(partitioning={"rules": {"tail.*": {}}}), "matches no parameter"),
            (dict(cls=OwnLoader), r"disagree on batch\['input_ids'\].* must not be split by rank"),
        ]:
            with pytest.raises(spmd.SpmdError, match=message):
                bigrams(launch, **parts).train()
    with pytest.raises(spmd.SpmdError, match=r"built on transformers\.Trainer"):
        spmd.trainer(nn.Linear)


@loop_test()
def test_experts_with_their_auxiliary_loss_are_one_graph(on):
    model = decoder("mixtral", num_local_experts=3, output_router_logits=True, router_aux_loss_coef=0.5)
    optimizer = torch.optim.SGD(on.distribute(model).parameters(), lr=0.1)

    def step(batch):
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.aux_loss.detach()

    step = on.compile(step, fullgraph=True)
    return [step({key: on.place(x) for key, x in models.text().items()}) for _ in range(2)], model.state_dict()


@on_ranks(2)
@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_the_recipes_in_the_docs(_, library, tmp_path):
    page = (Path(__file__).parents[1] / "docs/trainers.md").read_text()
    (recipe,) = re.findall(rf"```python\n(import {library}\b.*?)```", page, re.DOTALL)
    reference, model, data = Bigrams(), Bigrams(), tokens(8)
    optimizer = torch.optim.AdamW(reference.parameters())
    order = DistributedSampler(data, 1, 0, shuffle=library == "lightning")
    for batch in DataLoader(data, 4, sampler=order, collate_fn=padding(None)):
        reference(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    names = dict(spmd=spmd, torch=torch, model=model, loader=DataLoader(data, 2, collate_fn=padding(None)))
    with launched(tmp_path), contextlib.chdir(tmp_path):
        exec(recipe.replace('backend="spmd"', 'backend="spmd_eager"'), names)
    assert is_sharded(model.head.weight)
    assert_close(snapshot(model.state_dict()), reference.state_dict())
