"""Times Hugging Face training steps on two gloo ranks, beside PyTorch's own recipes for the same layout.

    python -m tools.bench [JOB ...]

The contenders take turns in one pair of processes, and the medians are printed. Run nothing else meanwhile.
"""

import argparse
import copy
import itertools
import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from tests import ranks

ROWS, ROUNDS, STEPS = 2, 7, 4
LAYERS = dict(hidden_size=256, intermediate_size=768, num_hidden_layers=2, num_attention_heads=8)
TEXT = LAYERS | dict(vocab_size=2048, use_cache=False)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
GPT2 = dict(n_embd=256, n_layer=2, n_head=8, n_positions=128, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


class Job(NamedTuple):
    auto: type
    name: str
    sizes: dict
    lengths: tuple = (64,)
    dtype: torch.dtype = torch.float32


JOBS = {
    "llama": Job(hf.AutoModelForCausalLM, "llama", TEXT),
    "gpt2": Job(hf.AutoModelForCausalLM, "gpt2", GPT2 | dict(vocab_size=2048, use_cache=False)),
    "bert": Job(hf.AutoModelForMaskedLM, "bert", TEXT | NO_DROPOUT),
    "vit": Job(hf.AutoModelForImageClassification, "vit", LAYERS | dict(image_size=64, patch_size=8, num_labels=10)),
    "mixtral": Job(hf.AutoModelForCausalLM, "mixtral", TEXT | dict(num_local_experts=4, num_key_value_heads=8)),
    "llama-bf16": Job(hf.AutoModelForCausalLM, "llama", TEXT, dtype=torch.bfloat16),
    "llama-lengths": Job(hf.AutoModelForCausalLM, "llama", TEXT, lengths=(64, 48, 80, 57)),
}


def batch_of(job, length):
    if job.name == "vit":
        return {"pixel_values": torch.randn(ROWS, 3, 64, 64), "labels": torch.randint(10, (ROWS,))}
    return {name: torch.randint(3, 2048, (ROWS, length)) for name in ("input_ids", "labels")}


def training(model, **fast):
    optimizer = torch.optim.AdamW(model.parameters(), **fast)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=bool(fast) or None)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def fsdp2(model, mesh, compile_layers):
    for layer in [m for m in model.modules() if isinstance(m, hf.modeling_layers.GradientCheckpointingLayer)]:
        if compile_layers:
            layer.compile()
        fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    return training(fully_shard(model, mesh=mesh), fused=True)


def measure(mesh, name):
    job = JOBS[name]
    model = job.auto.from_config(hf.AutoConfig.for_model(job.name, **job.sizes), dtype=job.dtype).train()
    torch.manual_seed(dist.get_rank())
    local = [batch_of(job, length) for length in job.lengths]
    joined = [spmd.shard_batch(batch, mesh) for batch in local]

    def sharded():
        return spmd.distribute(copy.deepcopy(model), mesh, {"*": Shard(0)})

    contenders = {
        "spmd, whole step": (torch.compile(training(sharded()), backend="spmd"), joined),
        "spmd, model only": (training(torch.compile(sharded(), backend="spmd"), fused=True), joined),
        "FSDP2": (fsdp2(copy.deepcopy(model), mesh, False), local),
        "FSDP2 + Inductor": (fsdp2(copy.deepcopy(model), mesh, True), local),
    }
    seconds = {contender: [] for contender in contenders}
    for _ in range(2 + ROUNDS):
        for contender, (step, batches) in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            for batch in itertools.islice(itertools.cycle(batches), STEPS):
                step(batch)
            seconds[contender].append((time.perf_counter() - start) / STEPS)
    return {contender: statistics.median(each[2:]) * 1e3 for contender, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    ranks.SECONDS = 1200
    for index, name in enumerate(parser.parse_args().jobs):
        from tools import bench  # the ranks find `measure` by its module's name

        times = ranks.run((2,), bench.measure, name=name)[0]
        if not index:
            print(f"| Job | {' | '.join(times)} |\n{'|---' * (len(times) + 1)}|")
        print(f"| {name} | {' | '.join(f'{ms:.1f}' for ms in times.values())} |", flush=True)


if __name__ == "__main__":
    main()
