"""Measures the cluster that this process is a rank of."""

import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from spmd_compiler.base.profiles import Link, MiB, Profile, find_profile

ROUNDS = 15


def calibrate() -> Profile:
    """Every rank calls this under torchrun, and gets the same profile."""
    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpu = torch.cuda.device_count() >= ranks_per_node
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    stock, ranks = find_profile(None, device.type), dist.get_world_size()

    def seconds(function: Callable[[], object]) -> float:
        """The slowest rank's median, with all ranks at work as they are in a job."""
        samples = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for _ in range(4):
                function()
            torch.get_device_module(device).synchronize(device)
            samples.append((time.perf_counter() - start) / 4)
        slowest = torch.tensor(statistics.median(samples), dtype=torch.float64, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    def flops(dtype: torch.dtype) -> float:
        size = 8192 if on_gpu else 512
        x = torch.randn(size, size, device=device).to(dtype)
        return 2 * size**3 / seconds(lambda: x @ x)

    def link(stride: int, default: Link) -> Link:
        """Between pairs of ranks that lie `stride` apart."""
        pairs = [[rank, rank + stride] for rank in range(ranks - stride) if rank // stride % 2 == 0]
        if not pairs:
            return default
        group, _ = dist.new_subgroups_by_enumeration(pairs)

        def exchange(size: int) -> float:
            sent, received = torch.zeros(2, 2 * size, dtype=torch.uint8, device=device)
            call = functools.partial(dist.all_to_all_single, received, sent, group=group)
            return seconds(call if isinstance(group, dist.ProcessGroup) else lambda: None)

        latency = exchange(4)
        return Link(latency, stock.bucket_bytes / max(exchange(stock.bucket_bytes) - latency, latency))

    source, target = torch.zeros(2, (1024 if on_gpu else 64) * MiB, dtype=torch.uint8, device=device)
    profile = dataclasses.replace(
        stock,
        flops=flops(torch.float32),
        half_flops=flops(torch.bfloat16),
        memory_bandwidth=2 * len(source) / seconds(lambda: target.copy_(source)),
        inside_node=link(1 if ranks_per_node > 1 else ranks, stock.inside_node),
        between_nodes=link(ranks_per_node, stock.between_nodes),
        ranks_per_node=ranks_per_node,
    )
    dist.destroy_process_group()
    return profile
