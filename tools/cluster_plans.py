"""Plans large models for H100 clusters, and prices their published recipes on the same timeline.

python -m tools.cluster_plans [NAME ...]
"""

import sys
import time
from typing import NamedTuple

import torch
import transformers as hf
from torch.distributed.tensor import Shard

import spmd_compiler as spmd

MEMORY = "72GiB"


def llama(width, inner, layers):
    sizes = dict(hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=width // 128)
    return hf.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, use_cache=False)


QWEN3_235B = hf.Qwen3MoeConfig(
    **dict(hidden_size=4096, num_hidden_layers=94, num_attention_heads=64, num_key_value_heads=4, head_dim=128),
    **dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536, vocab_size=151936),
    use_cache=False,
    experts_implementation="grouped_mm",
)


class Job(NamedTuple):
    """The names of the mesh say what the recipe does along each dimension. The planner is free."""

    config: hf.PretrainedConfig
    mesh: dict
    batch: int
    length: int
    planned_mesh: dict | None = None  # for the planner, if the recipe's has no dimension for the GPUs of a node


JOBS = {
    # torchtitan's benchmarks
    "70B": Job(llama(8192, 28672, 80), {"dp": 32, "tp": 8}, 512, 8192),
    # "The Llama 3 Herd of Models", table 4
    "405B": Job(llama(16384, 53248, 126), {"pp": 16, "dp": 64, "tp": 8}, 2048, 8192),
    # That table's cuts for 128k tokens, on the small model
    "128k": Job(llama(4096, 14336, 32), {"cp": 16, "tp": 8}, 16, 131072),
    # Megatron's shape for it: 8 stages, and the experts over 32 ranks
    "Qwen3-235B": Job(QWEN3_235B, {"pp": 8, "ep": 32}, 2048, 4096, {"nodes": 32, "gpus": 8}),
}


def recipe(model, mesh):
    """Pins for `plan`, which still chooses the micro-batches and what to recompute."""
    jobs = {
        "fully_sharded": next(name for name in ("ep", "dp", "cp") if name in mesh),
        "tensor_parallel": "tp",
        "pipeline": "pp",
    }
    jobs = {job: name for job, name in jobs.items() if name in mesh}
    rules = spmd.standard_rules(model, **jobs, schedule="interleaved" if "pp" in mesh else None)
    return {"pinned": rules, "batch": {name: Shard(int(name == "cp")) for name in mesh if name in ("dp", "ep", "cp")}}


def measure(name):
    job = JOBS[name]
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(job.config)
        inputs = {key: torch.empty(job.batch, job.length, dtype=torch.int64) for key in ("input_ids", "labels")}
    print(f"\n{name} on {job.mesh}, {job.batch} x {job.length} tokens")
    contenders = {"The recipe": (job.mesh, recipe(model, job.mesh)), "The plan": (job.planned_mesh or job.mesh, {})}
    for title, (mesh, pins) in contenders.items():
        start = time.perf_counter()
        try:
            found = spmd.plan(model, inputs, mesh, MEMORY, hardware="h100", autocast=torch.bfloat16, **pins)
        except spmd.SpmdError as error:
            found = error
        print(f"{title}, after {time.perf_counter() - start:.0f} s. {found}", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or JOBS:
        measure(each)
