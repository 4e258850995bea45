"""Times the steps of Hugging Face's Trainer on two gloo ranks, partitioned and under FSDP2, and their memory.

    python -m tools.bench_trainer [JOB ...]

The two trainers take turns in one pair of processes. A step is timed from one `on_step_end` to the next, so it includes
the loader, clipping, AdamW and the trainer's own bookkeeping. Run nothing else meanwhile.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard

from tests import ranks
from tests.loops import local
from tests.trainers import launched
from tools.processes import allocated_during

ROUNDS = 3


class Job(NamedTuple):
    width: int
    layers: int
    words: int
    length: int
    steps: int  # in a round


JOBS = {
    "small": Job(128, 6, 2048, 32, 20),
    "large": Job(512, 4, 8192, 128, 6),
}


class FullySharded(hf.Trainer):
    """Accelerate applies FSDP2 only on GPUs, so this does it by hand."""

    def __init__(self, model, mesh, **parts):
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        super().__init__(model=fully_shard(model, mesh=mesh), **parts)
        self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # so no DDP wraps it


class Clock(hf.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())

    def on_train_end(self, *_, **__):
        self.seconds += [later - earlier for earlier, later in itertools.pairwise(self.ends)]


def contenders(mesh, job, launch):
    sizes = dict(hidden_size=job.width, intermediate_size=3 * job.width, num_hidden_layers=job.layers)
    config = hf.LlamaConfig(vocab_size=job.words, num_attention_heads=8, **sizes)
    rows = torch.randint(job.words, (4 * job.steps, job.length))
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = dict(logging_strategy="no", learning_rate=1e-4)

    def model():
        torch.manual_seed(0)
        return hf.LlamaForCausalLM(config)

    ours = launch.trainer(hf.Trainer, model=model(), train_dataset=data, settings=settings)
    args = hf.TrainingArguments(**ours.args.to_dict() | {"torch_compile": False, "torch_compile_backend": None})
    peer = FullySharded(model(), mesh, args=args, train_dataset=data)
    peer.remove_callback(hf.PrinterCallback)
    return {"spmd": ours, "FSDP2": peer}


def peak_bytes(trainer):
    """Weights and optimizer state, and the most that two further steps allocate."""
    state = [x for each in trainer.optimizer.state.values() for x in each.values()]
    trainer.args.max_steps = 2
    return sum(local(x).nbytes for x in (*trainer.model.parameters(), *state)) + allocated_during(trainer.train)


def measure(mesh, name, folder):
    with launched(folder, backend="spmd") as launch:
        trainers = contenders(mesh, JOBS[name], launch)
        losses = [each.train().training_loss for each in trainers.values()]
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
        clocks = {name: Clock() for name in trainers}
        for name, each in trainers.items():
            each.add_callback(clocks[name])
        for _, each in itertools.product(range(ROUNDS), trainers.values()):
            dist.barrier()
            each.train()
        seconds = [statistics.median(clock.seconds) for clock in clocks.values()]
        return seconds, list(map(peak_bytes, trainers.values()))


def main():
    from tools import bench_trainer  # the ranks find `measure` by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    ranks.SECONDS = 1200
    print(f"| Job | spmd (ms) | FSDP2 (ms) | Speed-up | spmd (MiB) | FSDP2 (MiB) |\n{'|---' * 6}|")
    for name in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as folder:
            (ours, peer), peaks = ranks.run((2,), bench_trainer.measure, name=name, folder=Path(folder))[0]
        cells = [f"{ours * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{peer / ours:.2f}x", *(f"{x / 2**20:.1f}" for x in peaks)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
