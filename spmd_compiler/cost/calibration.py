"""Measures the cluster that this process is a rank of."""

import dataclasses
import functools
import math
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from spmd_compiler.base.profiles import Link, MiB, Profile, find_profile

SECONDS = 1.0  # for each figure
FEWEST_CALLS, MOST_CALLS = 3, 60


def calibrate() -> Profile:
    """Every rank calls this under torchrun, and gets the same profile."""
    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpu = torch.cuda.device_count() >= ranks_per_node
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    profile = measure(device, ranks_per_node)
    dist.destroy_process_group()
    return profile


def measure(device: torch.device, ranks_per_node: int) -> Profile:
    stock, ranks, on_gpu = find_profile(None, device.type), dist.get_world_size(), device.type != "cpu"
    seconds = functools.partial(_seconds, device)
    usual = torch.bfloat16 if on_gpu else torch.float32

    def product(dtype: torch.dtype) -> tuple[Callable[[], object], int]:
        size = 8192 if on_gpu else 512
        x = torch.randn(size, size, device=device).to(dtype)
        return lambda: x @ x, 2 * size**3

    def flops(dtype: torch.dtype) -> float:
        multiply, count = product(dtype)
        return count / seconds(multiply)

    def attention_flops(dtype: torch.dtype) -> float:
        """Forward and backward, which have seven products between them."""
        heads, length, width = (32, 8192, 128) if on_gpu else (4, 256, 64)
        x = torch.randn(1, heads, length, width, device=device, dtype=dtype, requires_grad=True)
        count = 7 * 2 * heads * length**2 * width
        return count / seconds(lambda: torch.autograd.grad(F.scaled_dot_product_attention(x, x, x), x, x))

    def link(stride: int, default: Link) -> tuple[Link, float | None]:
        """Between pairs of ranks that lie `stride` apart, and how much it slows compute."""
        pairs = [[rank, rank + stride] for rank in range(ranks - stride) if rank // stride % 2 == 0]
        if not pairs:
            return default, None
        group, _ = dist.new_subgroups_by_enumeration(pairs)
        multiply, _ = product(usual)

        def exchange(size: int, products: int = 0) -> float:
            sent, received = torch.zeros(2, 2 * size, dtype=torch.uint8, device=device)

            def call() -> None:
                is_paired = isinstance(group, dist.ProcessGroup)
                work = is_paired and dist.all_to_all_single(received, sent, group=group, async_op=True)
                for _ in range(products):
                    multiply()
                if work:
                    work.wait()

            return seconds(call)

        latency, alone = exchange(4), exchange(stock.bucket_bytes)
        products = math.ceil(1.5 * alone / seconds(multiply))  # so that they outlast the transfer
        lost = exchange(stock.bucket_bytes, products) - exchange(4, products)
        return Link(latency, stock.bucket_bytes / max(alone - latency, latency)), min(max(lost / alone, 0), 1)

    inside, near = link(1 if ranks_per_node > 1 else ranks, stock.inside_node)
    between, far = link(ranks_per_node, stock.between_nodes)
    source, target = torch.zeros(2, (1024 if on_gpu else 64) * MiB, dtype=torch.uint8, device=device)
    rates = {dtype: flops(dtype) for dtype in (torch.float32, torch.bfloat16)}
    return dataclasses.replace(
        stock,
        flops=rates[torch.float32],
        half_flops=rates[torch.bfloat16],
        attention_efficiency=attention_flops(usual) / rates[usual],
        memory_bandwidth=2 * len(source) / seconds(lambda: target.copy_(source)),
        inside_node=inside,
        between_nodes=between,
        ranks_per_node=ranks_per_node,
        interference=max((each for each in (near, far) if each is not None), default=stock.interference),
    )


def _seconds(device: torch.device, function: Callable[[], object]) -> float:
    """The slowest rank's median, with all ranks at work as they are in a job."""

    def slowest(samples: int, calls: int) -> float:
        times = []
        for _ in range(samples):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            torch.get_device_module(device).synchronize(device)
            times.append((time.perf_counter() - start) / calls)
        median = torch.tensor(statistics.median(times), dtype=torch.float64, device=device)
        dist.all_reduce(median, dist.ReduceOp.MAX)
        return median.item()

    calls = min(max(int(SECONDS / slowest(FEWEST_CALLS, 1)), FEWEST_CALLS), MOST_CALLS)
    in_a_row = math.isqrt(calls)  # so that a GPU's queue is not empty
    return slowest(calls // in_a_row, in_a_row)
