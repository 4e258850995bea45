"""The layers whose graphs are kept, each under the layout that gives it its name."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd

R = Replicate()


class Layer(NamedTuple):
    function: object
    mesh: dict
    inputs: list  # (shape, *placements); the first is data, and the others are weights
    dynamic: bool = False


def linear(x, weight):
    return F.linear(x, weight).relu()


def mlp(x, up, down):
    return F.linear(F.linear(x, up).relu(), down) + x


def sequence_parallel_mlp(x, up, down):
    gathered = spmd.constrain(x, R)
    return spmd.constrain(F.linear(F.linear(gathered, up).relu(), down), Shard(1)) + x


def softmax_over_rows(x):
    return x.softmax(0)


LAYERS = {
    "data_parallel": Layer(linear, {"dp": 2}, [((1024, 64), Shard(0)), ((32, 64), R)]),
    "fully_sharded": Layer(linear, {"dp": 2}, [((1024, 64), Shard(0)), ((32, 64), Shard(0))]),
    "tensor_parallel": Layer(mlp, {"tp": 2}, [((16, 64), R), ((512, 64), Shard(0)), ((64, 512), Shard(1))]),
    "sequence_parallel": Layer(
        sequence_parallel_mlp, {"tp": 2}, [((2, 8, 64), Shard(1)), ((512, 64), Shard(0)), ((64, 512), Shard(1))]
    ),
    "two_dimensional": Layer(
        mlp,
        {"dp": 2, "tp": 2},
        [((4096, 64), Shard(0), R), ((2048, 64), Shard(1), Shard(0)), ((64, 2048), Shard(0), Shard(1))],
    ),
    "symbolic": Layer(softmax_over_rows, {"dp": 2}, [((4097, 64), Shard(0))], dynamic=True),
}


def arguments(layer):
    """(tensor, *placements) for each input."""
    torch.manual_seed(0)
    return [((torch.randn(shape) / 8).requires_grad_(), *placements) for shape, *placements in layer.inputs]
