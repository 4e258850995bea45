"""An all-to-all on the host whose wait polls for a moment before it sleeps.

A core that has gone idle takes longer to wake than a small collective takes. The transport is c10d's, as ever.
"""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LONGEST_POLL = 2e-3  # seconds

_library = torch.library.Library("spmd", "FRAGMENT")
_library.define("all_to_all_single(Tensor x, SymInt[] arriving, SymInt[] leaving, str group) -> Tensor")

all_to_all_single = torch.ops.spmd.all_to_all_single.default  # as the functional collective, and with the same wait


def polls(group: Any, device_type: str) -> bool:
    return device_type == "cpu" and dist.get_backend(group) != "fake"


def finish(work: dist.Work) -> bool:
    deadline = time.perf_counter() + LONGEST_POLL
    while not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()  # gloo's threads may need this core
    return work.wait()


class _Polled(dist.Work):
    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self.work = work

    def wait(self, timeout: Any = None) -> bool:
        return finish(self.work)


def _start(x: Tensor, arriving: list[int], leaving: list[int], group: str) -> Tensor:
    arrived = x.new_empty(sum(arriving))
    work = dist.distributed_c10d._resolve_process_group(group).alltoall_base(arrived, x.contiguous(), arriving, leaving)
    torch._C._distributed_c10d._register_work(arrived, _Polled(work))
    return arrived


_library.impl("all_to_all_single", _start, "CPU")
torch.library.register_fake(all_to_all_single, lambda x, arriving, *_: x.new_empty(sum(arriving)))
