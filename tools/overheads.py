"""Host time of a call, and the time of our passes. One process, on the fake process group.

python -m tools.overheads
"""

import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import spmd_compiler as spmd
from spmd_compiler import compiler


def host_time(mesh):
    inputs = [distribute_tensor(torch.ones(4), mesh, [Shard(0)], src_data_rank=None) for _ in range(200)]
    calls = {
        "inductor": torch.compile(lambda xs: [x + 1 for x in xs], backend="inductor"),
        "spmd": torch.compile(lambda xs: [x + 1 for x in xs], backend="spmd"),
    }
    seconds = {name: [] for name in calls}
    for _ in range(300):
        for name, call in calls.items():
            start = time.perf_counter()
            call(inputs)
            seconds[name].append(time.perf_counter() - start)
    theirs, ours = (statistics.median(each) * 1e6 for each in seconds.values())
    print(f"200 DTensors in and out: {ours:.0f} us, against Inductor's {theirs:.0f} us ({ours / theirs:.2f}x)")


def llama(layers):
    sizes = dict(vocab_size=2048, hidden_size=128, intermediate_size=384, num_attention_heads=4, use_cache=False)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers))


def pass_time(mesh, layers):
    """Planning, scheduling and lowering of a fully sharded model, forward and backward."""
    total = 0.0

    def timed(function):
        def run(*args):
            nonlocal total
            start = time.perf_counter()
            result = function(*args)
            total += time.perf_counter() - start
            return result

        return run

    model = spmd.distribute(llama(layers), mesh, {"*": Shard(0)})
    tokens = spmd.shard_batch(torch.zeros(2, 32, dtype=torch.int64), mesh)
    with (
        mock.patch.object(compiler, "advance", timed(compiler.advance)),
        mock.patch.object(compiler, "emit", timed(compiler.emit)),
    ):
        torch.compile(model, backend="spmd_eager", dynamic=False)(input_ids=tokens, labels=tokens).loss.backward()
    return total


def one_device_compile_time(layers):
    tokens, start = torch.zeros(4, 32, dtype=torch.int64), time.perf_counter()
    with torch._inductor.utils.fresh_cache():
        torch.compile(llama(layers))(input_ids=tokens, labels=tokens).loss.backward()
    return time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    host_time(mesh)
    seconds = {layers: pass_time(mesh, layers) for layers in (1, 4, 40)}  # the first run only warms up
    baseline = one_device_compile_time(4)
    print(f"passes on 4 layers: {seconds[4]:.1f} s, {seconds[4] / baseline:.0%} of a plain compile ({baseline:.0f} s)")
    print(f"passes on 40 layers: {seconds[40]:.1f} s, {seconds[40] / seconds[4]:.1f}x as long")


if __name__ == "__main__":
    main()
