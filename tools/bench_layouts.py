"""Times a Llama's training step in each layout on two gloo ranks, beside PyTorch's own way and beside no communication.

    python -m tools.bench_layouts [JOB ...] [--link MEGABYTES_PER_SECOND]

The contenders take turns in one pair of processes, and the medians are printed. Run nothing else meanwhile.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import spmd_compiler as spmd
from tests import ranks
from tools.bench import eager_update, fsdp2, megatron_style, training
from tools.processes import allocated_during, held_between_steps, limit_link, median_seconds

RANKS, WIDTH, LAYERS, WORDS, TOKENS = 2, 384, 4, 2048, (8, 128)
PEERS = {"data_parallel": "DDP", "fully_sharded": "FSDP2", "tensor_parallel": "Megatron style"}

type Step = Callable[[dict[str, torch.Tensor]], torch.Tensor]


def llama(split: int = 1) -> Any:
    """`split` narrows what tensor parallelism cuts in a layer."""
    sizes = dict(hidden_size=WIDTH, intermediate_size=3 * WIDTH // split, num_attention_heads=12 // split, head_dim=32)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=LAYERS, vocab_size=WORDS, use_cache=False))


def with_compiled_layers(model: Any) -> Any:
    for layer in model.model.layers:
        layer.compile()
    return model


def megatron(model: Any, mesh: DeviceMesh) -> Step:
    megatron_style(model, mesh)
    groups = [[x for x in model.parameters() if isinstance(x, DTensor) == kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True)
    with_compiled_layers(model)

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = model(**batch).loss
        loss.backward()
        cut, whole = (torch.nn.utils.get_total_norm([x.grad for x in group], foreach=True) for group in groups)
        norm = torch.hypot(cut.full_tensor(), whole)
        for group in groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step.optimizer = optimizer
    return step


def measure(mesh: DeviceMesh, job: str) -> str:
    is_by_rows, reference = job != "tensor_parallel", llama()
    tokens = distribute_tensor(torch.randint(WORDS, TOKENS), mesh, [Shard(0) if is_by_rows else Replicate()])
    ours, theirs = copy.deepcopy(reference), copy.deepcopy(reference)
    spmd.distribute(ours, mesh, {} if job == "data_parallel" else spmd.standard_rules(ours, **{job: "dp"}))
    if job == "data_parallel":
        wrap = functools.partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
        peer = eager_update(wrap(with_compiled_layers(theirs), broadcast_buffers=False))
    else:
        peer = fsdp2(theirs, mesh, compile_layers=True) if is_by_rows else megatron(theirs, mesh)
    contenders = {
        "alone": (eager_update(with_compiled_layers(llama(1 if is_by_rows else RANKS))), tokens.to_local()),
        "peer": (peer, tokens.to_local()),
        "spmd": (torch.compile(training(ours, torch.optim.AdamW(ours.parameters())), backend="spmd"), tokens),
    }
    steps = {name: functools.partial(step, {"input_ids": x, "labels": x}) for name, (step, x) in contenders.items()}
    median_seconds(steps, rounds=1, calls=2)
    alone, other, own = (seconds * 1e3 for seconds in median_seconds(steps, rounds=5, calls=2).values())
    dist.barrier()
    buckets = {"peer": sum(x.nbytes for x in theirs.parameters()) * (job == "data_parallel"), "spmd": 0}  # DDP's
    held = {name: size + held_between_steps(contenders[name][0].optimizer) for name, size in buckets.items()}
    peaks = [f"{size + allocated_during(steps[name]) >> 20}" for name, size in held.items()]
    times = f"{alone:.0f} | {other:.0f} ({PEERS[job]}) | {own:.0f} | {other / own:.2f}x"
    return f"| {job.replace('_', ' ').capitalize()} | {times} | {', '.join(peaks)} |"


def main() -> None:
    from tools import bench_layouts  # the ranks find `measure` by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(PEERS))
    parser.add_argument("--link", type=float)
    arguments, ranks.SECONDS = parser.parse_args(), 1200
    if arguments.link:
        limit_link(arguments.link, RANKS)
    print("| Layout | No communication | Peer | This compiler | Speed-up | Peak MiB: peer, ours |")
    print("|---" * 6 + "|")
    for job in arguments.jobs:
        print(ranks.run((RANKS,), bench_layouts.measure, job=job)[0], flush=True)


if __name__ == "__main__":
    main()
