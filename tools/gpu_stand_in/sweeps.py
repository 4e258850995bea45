"""The longer runs: Hugging Face's architectures, and each form of each optimizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from tests import models
from tools.gpu_stand_in import log
from tools.gpu_stand_in.training import MUON_TOLERANCE, Training


class Settings(NamedTuple):
    """Those of a `Training` that all of a sweep's cases share."""

    backend: str = "spmd"
    autocast: bool = False
    kernel: str | None = None
    options: Mapping[str, Any] = {}
    steps: int = 2


class _Regression(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).square().mean()


def train_model(mesh: DeviceMesh, name: str, variant: str, settings: Settings) -> log.Log:
    model, inputs = models.build(name)
    rules = {
        "data parallel": {},
        "fully sharded": {"*": Shard(0)},
        "tensor parallel": models.tensor_parallel(model),
    }[variant]
    batch = {key: x[: len(x) - len(x) % mesh.size()] for key, x in inputs.items()}
    return Training(model, batch, rules, variant != "tensor parallel", **settings._asdict()).check(mesh)


def train_optimizer(mesh: DeviceMesh, name: str, variant: str, settings: Settings) -> log.Log:
    """With replicated weights, the first of which is large enough for its state to be sharded."""

    def optimizers(parameters: Any) -> list[torch.optim.Optimizer]:
        return [getattr(torch.optim, name)(parameters, lr=0.01, **{} if variant == "plain" else {variant: True})]

    model = _Regression(nn.Linear(64, 72, bias=False), nn.Tanh(), nn.Linear(72, 5, bias=name != "Muon"))
    training = Training(
        model, {"x": torch.randn(96 * mesh.size(), 64)}, {}, optimizers=optimizers, **settings._asdict()
    )
    training.tolerance = MUON_TOLERANCE if name == "Muon" else None
    return training.check(mesh)
