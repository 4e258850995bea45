"""A trainer's checkpoints. They are the stock ones of a single process, but for the optimizer's state.

    checkpoint-N/model.safetensors   or the adapters, as `export` writes them
    checkpoint-N/optimizer/          as `save` writes it, in place of optimizer.pt

A checkpoint is written into a hidden folder, and gets its name when it is complete.
"""

import contextlib
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints

from spmd_compiler.api import saving
from spmd_compiler.api.checkpoints import flush
from spmd_compiler.api.exporting import export, has_adapters, whole_adapters
from spmd_compiler.api.job import Job
from spmd_compiler.api.loading import Weights
from spmd_compiler.api.optimizers import distribute_state, parameters_of
from spmd_compiler.api.tensors import cut, empty, local
from spmd_compiler.sharding.mesh import Placed

OPTIMIZER = "optimizer"
_STAGING = ".saving"


class ShardedCheckpoints(transformers.Trainer):
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        export(self.model, folder)
        with Job("save_model", f"save to {folder}").together():
            if self.args.should_save:
                processor = self.processing_class
                if processor is None:
                    processor = getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        staged = folder.parent / _STAGING / folder.name
        job, best = Job("the trainer's save", f"save {folder}"), self.state.best_model_checkpoint
        with job.together():
            if self.args.should_save:
                shutil.rmtree(staged.parent, ignore_errors=True)
        try:
            with (
                job.together(),
                mock.patch.object(self, "_get_output_dir", lambda trial: str(staged.parent)),
                mock.patch.object(self.args, "push_to_hub", False),
            ):
                super()._save_checkpoint(model, trial)
            is_best = self.state.best_model_checkpoint != best
            self.state.best_model_checkpoint = str(folder) if is_best else best
            with job.together():
                if self.args.should_save:
                    self._publish(staged, folder)
        finally:
            if self.args.should_save:
                shutil.rmtree(staged.parent, ignore_errors=True)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    def _publish(self, staged: Path, folder: Path) -> None:
        self.state.save_to_json(staged / TRAINER_STATE_NAME)
        torch.save(self.args, staged / TRAINING_ARGS_NAME)
        for path in (*staged.iterdir(), staged):
            flush(path)
        if folder.exists():
            folder.rename(staged.with_name("replaced"))
        staged.rename(folder)
        flush(folder.parent)
        rotate_checkpoints(str(folder.parent), self.args.save_total_limit, self.state.best_model_checkpoint, True)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saving.save(Path(output_dir, OPTIMIZER), optimizer=self.optimizer.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        optimizer = self.optimizer.optimizer
        if not Path(checkpoint, OPTIMIZER).exists():  # a stock trainer has written it
            super()._load_optimizer_and_scheduler(checkpoint)
            for x in parameters_of(optimizer):
                distribute_state(optimizer, x, x)
            return
        with saving.keeping_random_state():  # the trainer restores it later, and on any number of ranks
            saving.load(Path(checkpoint, OPTIMIZER), optimizer=optimizer)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            with self._as_the_only_process():
                super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._as_the_only_process():
            super()._load_rng_state(checkpoint)

    def _as_the_only_process(self) -> contextlib.AbstractContextManager:
        """All ranks have the same random state."""
        return mock.patch.object(self.args, "distributed_state", None)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights change only once all ranks have read theirs."""
        model = self.accelerator.prepare_model(self.model)
        job = Job("the trainer's load", f"load {resume_from_checkpoint}")
        replicated = Placed.replicated(self.accelerator.layout.batch.mesh)

        def placed(x: Any) -> Placed:
            return Placed.of(x) if hasattr(x, "placements") else replicated

        if has_adapters(model):
            with whole_adapters(model) as wholes, job.together():
                super()._load_from_checkpoint(resume_from_checkpoint)
            shards = {x: cut(values, placed(x)) for x, values in wholes.items()}
        else:
            with job.together():
                weights = Weights(Path(resume_from_checkpoint), model)
                shards = {x: empty(x.shape, x.dtype, placed(x)) for x in weights.keys}
                weights.read(shards)
        for x, shard in shards.items():
            local(x.detach()).copy_(shard.to_local())
