"""The ranks that read or write one folder together."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.api.checkpoints import explained
from spmd_compiler.runtime.agreement import failing_together, require_agreement
from spmd_compiler.sharding.mesh import Mesh


class Job:
    """All ranks of the default process group, or this process if there is none."""

    def __init__(self, function: str, action: str) -> None:
        self.function = function
        self.action = action
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.mesh = None
        if self.size > 1:
            device_type = dist.distributed_c10d._get_object_coll_device()
            self.mesh = Mesh(DeviceMesh.from_group(dist.group.WORLD, device_type))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The block must not communicate."""
        agreed = failing_together(self.mesh, self.function) if self.mesh else contextlib.nullcontext()
        with agreed, explained(self.action):
            yield

    def agree(self, facts: dict[str, str]) -> None:
        if self.mesh:
            require_agreement(self.mesh, facts, self.function)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.mesh:
            dist.all_gather_object(values, value)
        return values
