"""What the measuring tools share."""

import ctypes
import gc
import itertools
import os
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def memory(field="VmRSS"):
    """Of this process, in bytes. Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def growth_during(function):
    """How far resident memory peaks above its level before the call. From now on, freed tensors leave it at once."""
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory()
    function()
    return memory("VmHWM") - before


def allocated_during(function):
    """The peak of the bytes that tensors take beyond those that exist before the call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def median_seconds(contenders, rounds, calls):
    """Of one call of each function, all warm. They take turns, so that a slow minute hits all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in seconds.items()}


def limit_link(megabytes_per_second: float, ranks: int) -> None:
    """Starts this command anew in a network of its own, whose loopback is that slow for each rank. Linux only."""
    if "LINK_IS_LIMITED" not in os.environ:
        rate = f"{8 * ranks * megabytes_per_second}mbit"  # one queue carries what all ranks send
        setup = f'ip link set lo up && tc qdisc add dev lo root tbf rate {rate} burst 128kb latency 2s && exec "$@"'
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {"LINK_IS_LIMITED": "1"})


def held_between_steps(optimizer):
    """This rank's bytes of the weights and their state."""
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    state = [x for each in optimizer.state.values() for x in each.values()]
    return sum(getattr(x, "_local_tensor", x).nbytes for x in (*weights, *state))
