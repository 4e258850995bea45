"""Host time of a call. One process, on the fake process group.

python -m tools.overheads
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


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


def main():
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    host_time(init_device_mesh("cpu", (2,)))


if __name__ == "__main__":
    main()
