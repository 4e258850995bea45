"""The reduction and clipping of the gradients, and the optimizer's update, each as one graph."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement
from torch.optim import Optimizer

from spmd_compiler.api.optimizers import parameters_of
from spmd_compiler.base.options import planned_state
from spmd_compiler.integrations.trainers.compilation import Compiler


class Gradients:
    def __init__(self, compiler: Compiler) -> None:
        self._reduce = compiler.compile(_reduce)
        self._clip = compiler.compile(_clip)

    def reduce(self, parameters: list[Any]) -> None:
        """Those that backward has left pending. Each is cut as its optimizer state, so that no rank gets it whole."""
        gradients = {x: x.grad for x in parameters if isinstance(x.grad, DTensor)}
        pending = {x: each for x, each in gradients.items() if any(p.is_partial() for p in each.placements)}
        if pending:
            reduced = self._reduce(list(pending.values()), [planned_state(x) or x.placements for x in pending])
            for x, gradient in zip(pending, reduced, strict=True):
                x.grad = gradient

    def clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Returns the norm."""
        parameters = [x for x in parameters if x.grad is not None]
        self.reduce(parameters)
        return self._clip(parameters, max_norm, norm_type)


def _reduce(gradients: list[DTensor], layouts: list[tuple[Placement, ...]]) -> list[DTensor]:
    return [x.redistribute(placements=layout) for x, layout in zip(gradients, layouts, strict=True)]


def _clip(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    if max_norm == math.inf:
        norm = torch.nn.utils.get_total_norm([x.grad for x in parameters], norm_type)
    else:
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


class PartitionedOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: Optimizer, compiler: Compiler, gradients: Gradients) -> None:
        super().__init__(optimizer, device_placement=False)
        self._is_accelerate_prepared = True
        self._gradients = gradients
        self._update = compiler.compile(_update)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._gradients.reduce(parameters_of(self.optimizer))
            for group in self.param_groups:
                if group.get("fused"):  # the trainer's default. It would keep state from being sharded.
                    group["fused"] = None
            self._update(self.optimizer, closure)


def _update(optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
    optimizer.step(closure)
