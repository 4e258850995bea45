"""Plans large models for H100 clusters, and predicts the standard hand-written layouts under the same cost model.

python -m tools.cluster_plans [NAME ...]
"""

import resource
import sys
import time
from typing import NamedTuple
from unittest import mock

import torch
import transformers as hf
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.passes.emit import emit
from spmd_compiler.planning import planner

MEMORY = "70GiB"


def llama(width, inner, layers):
    sizes = dict(hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=width // 128)
    return hf.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, use_cache=False)


class Job(NamedTuple):
    config: hf.PretrainedConfig
    mesh: dict
    batch: int
    length: int
    dtype: torch.dtype = torch.float32  # of the weights; compute is in bfloat16


JOBS = {
    "8B": Job(llama(4096, 14336, 32), {"dp": 8, "tp": 8}, 16, 8192),
    "8B-4096": Job(llama(4096, 14336, 32), {"dp": 512, "tp": 8}, 1024, 8192),
    "70B": Job(llama(8192, 28672, 80), {"replica": 2, "dp": 16, "tp": 8}, 128, 8192),
    "405B": Job(llama(16384, 53248, 126), {"dp": 512, "tp": 8}, 512, 8192),
    "Mixtral": Job(hf.MixtralConfig(use_cache=False), {"dp": 8, "tp": 8}, 64, 4096, torch.bfloat16),
}


def by_hand(model, mesh):
    """The rules and the batch's layout of each standard recipe."""
    data = {name: Shard(0) for name in mesh if name != "tp"}
    both = spmd.standard_rules(model, fully_sharded="dp", tensor_parallel="tp")
    everywhere = [Shard(0)] * len(mesh)
    return {
        "data parallel": ({"*": [Replicate()] * len(mesh)}, everywhere),
        "hybrid sharded": ({"*": {"tp": Shard(0)}}, everywhere),
        "fully sharded": ({"*": everywhere}, everywhere),
        "fully sharded, context": ({"*": everywhere}, data | {"tp": Shard(1)}),
        "data, tensor": (spmd.standard_rules(model, tensor_parallel="tp"), data),
        "fully sharded, tensor": (both, data),
    }


def measure(name):
    job = JOBS[name]
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(job.config, dtype=job.dtype)
        inputs = {key: torch.empty(job.batch, job.length, dtype=torch.int64) for key in ("input_ids", "labels")}

    def plan(**pins):
        return spmd.plan(model, inputs, job.mesh, MEMORY, hardware="h100", autocast=torch.bfloat16, **pins)

    marks = [time.perf_counter()]
    with mock.patch.object(planner, "_as_plan", wraps=planner._as_plan) as chosen:
        best = plan(progress=lambda _: marks.append(time.perf_counter()))
    marks.append(time.perf_counter())
    emit(chosen.call_args.args[1].trial.scheduled(0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\n{name} on {job.mesh}, {job.batch} x {job.length} tokens\n{best}")
    print(f"  traced in {marks[2] - marks[0]:.1f} s, searched in {marks[-1] - marks[2]:.1f} s, ", end="")
    print(f"lowered in {time.perf_counter() - marks[-1]:.1f} s; the process has peaked at {peak:.2f} GiB")
    for recipe, (rules, batch) in by_hand(model, job.mesh).items():
        try:
            predicted = f"{plan(pinned=rules, batch=batch).seconds:.3f} s"
        except spmd.SpmdError as error:
            predicted = str(error).partition(".")[0]
        print(f"  {recipe}: {predicted} (the plan: {best.seconds:.3f} s)", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or JOBS:
        measure(each)
