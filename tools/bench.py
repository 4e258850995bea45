"""Times Hugging Face models on two gloo ranks: training beside FSDP2, and `generate` beside Megatron style.

    python -m tools.bench [JOB ...]

The contenders take turns in one pair of processes, and the medians are printed. Run nothing else meanwhile.
"""

import argparse
import copy
import functools
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spmd_compiler as spmd
from tests import ranks
from tools.processes import median_seconds

COLUMNS = ("spmd, whole step", "spmd, model only", "PyTorch, eager", "PyTorch, Inductor")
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
    "generate": Job(hf.AutoModelForCausalLM, "llama", TEXT),
}


def batch_of(job, length):
    if job.name == "vit":
        return {"pixel_values": torch.randn(ROWS, 3, 64, 64), "labels": torch.randint(10, (ROWS,))}
    return {name: torch.randint(3, 2048, (ROWS, length)) for name in ("input_ids", "labels")}


def training(model, optimizer, foreach=None):
    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step.optimizer = optimizer
    return step


def eager_update(model):
    """PyTorch's fastest: foreach clipping and fused AdamW."""
    return training(model, torch.optim.AdamW(model.parameters(), fused=True), foreach=True)


def fsdp2(model, mesh, compile_layers):
    for layer in [m for m in model.modules() if isinstance(m, hf.modeling_layers.GradientCheckpointingLayer)]:
        if compile_layers:
            layer.compile()
        fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    return eager_update(fully_shard(model, mesh=mesh))


def megatron_style(model, mesh):
    styles = dict.fromkeys(("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"), ColwiseParallel())
    styles |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
    parallelize_module(model, mesh, {f"model.layers.*.{name}": style for name, style in styles.items()})


def trainers(mesh, job, model):
    torch.manual_seed(dist.get_rank())
    local = [batch_of(job, length) for length in job.lengths]
    joined = [spmd.shard_batch(batch, mesh) for batch in local]
    whole, alone = (spmd.distribute(copy.deepcopy(model), mesh, {"*": Shard(0)}) for _ in range(2))
    contenders = [
        (torch.compile(training(whole, torch.optim.AdamW(whole.parameters())), backend="spmd"), joined),
        (eager_update(torch.compile(alone, backend="spmd")), joined),
        (fsdp2(copy.deepcopy(model), mesh, False), local),
        (fsdp2(copy.deepcopy(model), mesh, True), local),
    ]
    return [lambda step=step, batches=itertools.cycle(each): step(next(batches)) for step, each in contenders]  # noqa: B008


def generators(mesh, model):
    """Tensor parallel, 16 tokens a call."""
    prompt = torch.randint(3, 2048, (ROWS, 16))
    settings = dict(inputs=prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, use_cache=True)
    settings |= dict(min_new_tokens=16, max_new_tokens=16)
    ours, eager, compiled = (copy.deepcopy(model.eval()) for _ in range(3))
    spmd.distribute(ours, mesh, spmd.standard_rules(ours, tensor_parallel="dp"))
    for peer in (eager, compiled):
        megatron_style(peer, mesh)
    compiled.forward = torch.compile(compiled.forward)
    calls = [functools.partial(spmd.generate, ours), eager.generate, compiled.generate]
    return [None, *(functools.partial(call, **settings) for call in calls)]


def measure(mesh, name):
    job = JOBS[name]
    model = job.auto.from_config(hf.AutoConfig.for_model(job.name, **job.sizes), dtype=job.dtype).train()
    calls = generators(mesh, model) if name == "generate" else trainers(mesh, job, model)
    contenders = {column: call for column, call in zip(COLUMNS, calls, strict=True) if call}
    median_seconds(contenders, 1, 2 * STEPS)
    return median_seconds(contenders, ROUNDS, STEPS)


def main():
    from tools import bench  # the ranks find `measure` by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    ranks.SECONDS = 1200
    print(f"| Job | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for name in parser.parse_args().jobs:
        seconds = ranks.run((2,), bench.measure, name=name)[0]
        cells = [f"{seconds[column] * 1e3:.1f}" if column in seconds else "-" for column in COLUMNS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
