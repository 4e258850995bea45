"""The checks that need a GPU. With `cpu`, it rehearses them without one.

python -m tools.gpu_check [cpu]
"""

import contextlib
import copy
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

import spmd_compiler as spmd
from tests import models
from tools.bench import training

LAYOUTS = {"fully_sharded": Shard(0), "tensor_parallel": Replicate()}  # with the placement of the batch


def distributed(model, inputs, mesh, layout):
    model = copy.deepcopy(model)
    spmd.distribute(model, mesh, spmd.standard_rules(model, **{layout: "ranks"}))
    return model, {key: distribute_tensor(x, mesh, [LAYOUTS[layout]]) for key, x in inputs.items()}


def compare(rank, count, backend, device, mode, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=count)
    mesh = init_device_mesh(device, (count,), mesh_dim_names=("ranks",))
    for layout in LAYOUTS:
        reference, inputs = models.build("llama")
        reference, inputs = reference.to(device), {key: x.to(device) for key, x in inputs.items()}
        model, batch = distributed(reference, inputs, mesh, layout)
        expected, step = (training(each, torch.optim.AdamW(each.parameters())) for each in (reference, model))
        step = torch.compile(step, backend="spmd", mode=mode)
        for _ in range(5):
            loss = step(batch).to_local()
            torch.testing.assert_close(loss, expected(inputs), rtol=1e-3, atol=1e-3)
        if rank == 0:
            skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            print(f"{count} {backend} ranks, {layout}, mode={mode}: equals one device ({skips} CUDA graphs skipped)")
    dist.destroy_process_group()


def time_one_rank_of_eight(device):
    """The fake process group moves no data, so this times kernels and the host."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    mesh, width = init_device_mesh(device, (8,), mesh_dim_names=("ranks",)), 2048 if device == "cuda" else 64
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_attention_heads=16, vocab_size=4 * width)
    reference = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False)).to(
        device, torch.bfloat16
    )
    inputs = {key: torch.zeros(8, width, dtype=torch.int64, device=device) for key in ("input_ids", "labels")}
    for backend in ("spmd", "inductor"):
        model, batch = distributed(reference, inputs, mesh, "tensor_parallel")
        step, marks = (
            training(torch.compile(model, backend=backend), torch.optim.AdamW(model.parameters(), fused=True)),
            [],
        )
        has_no_rule = (backend, device) == ("inductor", "cpu")  # DTensor searches for minutes for one for CPU attention
        try:
            with implicit_replication(), sdpa_kernel(SDPBackend.MATH) if has_no_rule else contextlib.nullcontext():
                for _ in range(13):
                    step(batch)
                    torch.get_device_module(device).synchronize()
                    marks.append(time.perf_counter())
            print(f"one rank of 8, backend={backend}: {(marks[-1] - marks[2]) * 100:.2f} ms a step")
        except RuntimeError as error:
            if backend == "spmd":
                raise
            print(f"compiled DTensor fails: {str(error).splitlines()[0]}")


def main(device="cuda"):
    runs = [(2, "gloo", None)]
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("there is no GPU here; `python -m tools.gpu_check cpu` rehearses the checks")
        runs += [(torch.cuda.device_count(), "nccl", mode) for mode in (None, "reduce-overhead")]
    for count, backend, mode in runs:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(compare, (count, backend, device, mode, f"{folder}/store"), nprocs=count)
    time_one_rank_of_eight(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
