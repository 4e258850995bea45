"""Trains a model on the stand-in and on one eager CPU, and holds the first to the second."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.nn.attention import SDPBackend

import spmd_compiler as spmd
from spmd_compiler.base.profiles import PROFILES, Link
from tests.compare import full
from tools.gpu_stand_in import log

# An H100 with slow arithmetic and short latencies, so that a tiny model is divided and overlapped like a real one.
PROFILE = dataclasses.replace(
    PROFILES["h100"], flops=1e9, half_flops=1e9, inside_node=Link(1e-6, 1e9), bucket_bytes=4096, keep_gathered_bytes=0
)
MUON_TOLERANCE = 0.1  # it iterates in bfloat16, and fused kernels round less often than eager
SMALLEST_CHANGE = 1e-3  # a gradient that is zero in theory, as of a key's bias, is all rounding
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@dataclasses.dataclass
class Training:
    model: nn.Module  # it takes the batch as keywords, and gives the loss or something that has a `loss`
    batch: dict[str, Tensor]
    rules: Mapping[str, Any]
    cuts_batch: bool = True
    optimizers: Callable[[Iterable[nn.Parameter]], list[torch.optim.Optimizer]] = lambda parameters: [
        torch.optim.SGD(parameters, lr=0.1)
    ]
    autocast: bool = False
    kernel: str | None = None  # for attention. None: torch chooses
    backend: str = "spmd"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    steps: int = 2
    tolerance: float | None = None  # None: as the precision allows

    def check(self, mesh: DeviceMesh) -> log.Log:
        """Returns what the last step asked of the device."""
        reference, model = copy.deepcopy(self.model), spmd.distribute(copy.deepcopy(self.model), mesh, self.rules)
        expected = _Trainer(self, reference, "cpu")
        actual = _Trainer(self, model, "cuda")
        options = {"profile": PROFILE, **self.options}
        step = torch.compile(actual.step, backend=self.backend, fullgraph=True, options=options)
        layout = [Shard(0) if self.cuts_batch else Replicate(), *[Replicate()] * (mesh.ndim - 1)]
        batch = {name: self._own_rows(x, mesh).cuda() for name, x in self.batch.items()}
        for _ in range(self.steps):
            with log.recording() as entries, torch.nn.attention.sdpa_kernel(self._backends()):
                loss = step(spmd.shard_batch(batch, mesh, layout))
            self._assert_near("the loss", full(loss).cpu(), expected.step(self.batch))
            _assert_same_collectives(entries)
            actual.lower_rates()
            expected.lower_rates()
        for name, start in self.model.named_parameters():
            change = full(model.get_parameter(name)).cpu() - start
            self._assert_near(f"the change of {name}", change, reference.get_parameter(name) - start)
        assert not entries.only(log.Stall), f"the host waits for the device: {entries.only(log.Stall)}"
        return entries

    def _own_rows(self, x: Tensor, mesh: DeviceMesh) -> Tensor:
        return x.chunk(mesh.size(0))[mesh.get_local_rank(0)] if self.cuts_batch else x

    def _backends(self) -> list[SDPBackend]:
        return [KERNELS[self.kernel]] if self.kernel else [*KERNELS.values(), SDPBackend.MATH]

    def _assert_near(self, name: str, actual: Tensor, expected: Tensor) -> None:
        """By the norm, since bfloat16 leaves nothing of a small element's precision."""
        error, size = (actual - expected).norm().item(), expected.norm().item()
        tolerance = self.tolerance or (0.03 if self.autocast else 1e-3)
        assert error <= tolerance * max(size, SMALLEST_CHANGE), f"{name} is off by {error:.3g} in {size:.3g}"


class _Trainer:
    def __init__(self, training: Training, model: nn.Module, device_type: str) -> None:
        self.model = model
        self.optimizers = training.optimizers(model.parameters())
        self.autocast = training.autocast
        self.device_type = device_type

    def step(self, batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.autocast):
            result = self.model(**batch)
        loss = result if isinstance(result, Tensor) else result.loss
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def lower_rates(self) -> None:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.5


def _assert_same_collectives(entries: log.Log) -> None:
    """NCCL needs one order over all groups. A rank's groups are numbered as it first uses them."""
    numbers: dict[str, int] = {}
    own = [(each.op, numbers.setdefault(each.group, len(numbers)), each.dtype) for each in entries.only(log.Start)]
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    assert all(each == own for each in by_rank), f"the ranks start different collectives: {by_rank}"
