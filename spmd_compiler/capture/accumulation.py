"""Which gradients backward leaves as pending sums, so that those of several batches are reduced once."""

import math
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from spmd_compiler.sharding.layout import batch_axes
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.shards import padded_shape


def unreduced_gradients(inputs: list[Any], budget: int | None) -> dict[Tensor, Placed]:
    """A pending sum is whole along the axes that cut the batch. `budget` pays for what that adds to the shards."""
    if budget is None:
        return {}
    dtensors = [x for x in inputs if isinstance(x, DTensor)]
    data = [x for x in dtensors if not isinstance(x, nn.Parameter)]
    pending = {}
    for x in (x for x in dtensors if isinstance(x, nn.Parameter) and x.requires_grad):
        placed = Placed.of(x).settled()
        axes = batch_axes(each.placements for each in data if each.device_mesh == placed.mesh)
        terms = Placed(placed.mesh, tuple(Partial() if a in axes else p for a, p in enumerate(placed.placements)))
        added = x.itemsize * (math.prod(padded_shape(x.shape, terms)) - math.prod(padded_shape(x.shape, placed)))
        if added <= budget:
            budget -= added
            pending[x] = terms
    return pending
