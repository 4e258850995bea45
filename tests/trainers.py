"""Builds small trainers twice: the stock one as the only process, and the partitioned one on the test's ranks."""

import contextlib
import dataclasses
import os
import random
from pathlib import Path
from unittest import mock

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.tensor import DTensor

import spmd_compiler as spmd
from tests import models
from tests.loops import snapshot

WORDS = [f"w{index}" for index in range(models.VOCABULARY - 3)]
ROWS = 4  # of a global batch
TIMES = ("runtime", "second", "time")

datasets.disable_progress_bars()


def tokenizer(**settings):
    table = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(table, "<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>", **settings)


def decoder(kind="llama", auto=hf.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(kind, **models.DECODER | {"initializer_range": 0.2} | changes))


def texts(count, *columns):
    draw = random.Random(count)
    rows = [{key: " " + " ".join(draw.choices(WORDS, k=draw.randint(3, 9))) for key in columns} for _ in range(count)]
    return datasets.Dataset.from_list(rows)


def tokens(count):
    return datasets.Dataset.from_list([dict(tokenizer()(text)) for text in texts(count, "text")["text"]])


def padding(multiple=16):
    """To one length by default, which saves a graph."""
    return hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=multiple)


@dataclasses.dataclass
class Launch:
    folder: Path
    partitions: bool
    backend: str = "spmd_eager"

    def trainer(self, cls, config=hf.TrainingArguments, shards=None, settings=(), partitioning=(), **parts):
        """`shards` is the number of ranks that cut a batch, by default all."""
        rows = ROWS // (shards or dist.get_world_size()) if self.partitions else ROWS
        settings = {
            "output_dir": self.folder / ("ranks" if self.partitions else f"alone {dist.get_rank()}"),
            "per_device_train_batch_size": rows,
            "per_device_eval_batch_size": rows,
            "torch_compile_backend": self.backend if self.partitions else None,
            "learning_rate": 3e-3,
            "adam_epsilon": 1e-5,
            "num_train_epochs": 1,
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": True,
            "bf16": False,
            "activation_checkpointing": False,
            "disable_tqdm": True,
            "report_to": [],
        } | dict(settings)
        args = config(**settings | {"output_dir": str(settings["output_dir"])})
        trainer = (
            spmd.trainer(cls)(args=args, **parts, **dict(partitioning)) if self.partitions else cls(args=args, **parts)
        )
        trainer.remove_callback(hf.PrinterCallback)
        return trainer


@contextlib.contextmanager
def launched(folder, partitions=True, **settings):
    """With what torchrun would have told accelerate."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    told = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    quiet = {"MASTER_ADDR": "127.0.0.1", "CI": "true"}  # TRL sends no telemetry from CI
    with mock.patch.dict(os.environ, quiet | (told if partitions else {})):
        yield Launch(folder, partitions, **settings)


def outcome(trainer):
    """Every figure that it has logged, but for times, and its weights."""
    history = trainer.state.log_history
    figures = [{key: float(value) for key, value in row.items() if not key.endswith(TIMES)} for row in history]
    return figures, snapshot(dict(trainer.model.state_dict()))


def follow_one_process(job, folder, tolerance=2e-4):
    """`job` takes a Launch. What it returns must not depend on which."""
    results = []
    for partitions in (False, True):
        with launched(folder, partitions) as launch:
            results.append(snapshot(job(launch)))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def is_sharded(x):
    return isinstance(x, DTensor) and any(p.is_shard() for p in x.placements)
