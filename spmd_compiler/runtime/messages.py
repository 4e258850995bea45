"""Small messages between the hosts of a mesh. They never wait for a device."""

import functools
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_compiler.runtime import polling
from spmd_compiler.sharding.mesh import Mesh


def host_groups(mesh: Mesh) -> list[Any]:
    return host_groups_of(mesh.groups)


def host_groups_of(groups: list[dist.ProcessGroup]) -> list[Any]:
    """One for each that has peers. The fake process group has none."""
    return [_host_group(group) for group in groups if group.size() > 1 and dist.get_backend(group) != "fake"]


def total(groups: list[Any], number: int) -> int:
    """The sum over all ranks, modulo 2**64. Its messages have one size, so ranks in different programs meet in it."""
    for group in groups:
        signed = (number + (1 << 63)) % (1 << 64) - (1 << 63)
        number = sum(_exchange(group, torch.full((group.size(),), signed, dtype=torch.int64, device="cpu")).tolist())
    return number % (1 << 64) if groups else 0


def by_rank(groups: list[Any], value: Any) -> dict[int, Any]:
    """Every rank's value, in the order of the ranks."""
    known = {dist.get_rank(): value}
    for group in groups:
        own = torch.frombuffer(bytearray(pickle.dumps(known)), dtype=torch.uint8)
        sizes = _exchange(group, torch.full((group.size(),), len(own), device="cpu")).tolist()
        arrived = own.new_empty(sum(sizes))
        group.alltoall_base(arrived, own.repeat(len(sizes)), sizes, [len(own)] * len(sizes)).wait()
        for part in arrived.split(sizes):
            known |= pickle.loads(part.numpy())
    return dict(sorted(known.items()))


def _exchange(group: Any, sent: Tensor) -> Tensor:
    """An all-to-all takes one round, where gloo's all-reduce takes two for each rank."""
    arrived = torch.empty_like(sent)
    polling.finish(group.alltoall_base(arrived, sent, [], []))
    return arrived


@functools.cache
def _host_group(group: dist.ProcessGroup) -> Any:
    return group if torch.device("cpu") in group._device_types else gloo_twin(group)


def gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroupGloo:
    """Not by `new_group`, which would renumber the user's later groups on the members of a sub-mesh alone."""
    timeout = group._get_backend(group._device_types[0]).options._timeout
    store = dist.PrefixStore("spmd-compiler", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
