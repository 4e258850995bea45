"""Runs a whole loop twice: on one eager device, and distributed and compiled. What it returns must be the same."""

import contextlib
import dataclasses
import functools
import inspect
import io

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils import _pytree as pytree

import spmd_compiler as spmd
from spmd_compiler.sharding.mesh import gathered
from tests.compare import spread
from tests.ranks import on_ranks


@dataclasses.dataclass
class Devices:
    mesh: object = None  # None: one eager device
    backend: str = "spmd_eager"

    def compile(self, function, **settings):
        return torch.compile(function, backend=self.backend, **settings) if self.mesh else function

    def place(self, x, *placements):
        """By rows, unless told otherwise."""
        if not self.mesh:
            return x
        placements = placements or (Shard(0),)
        return spread(x, self.mesh, *placements, *[Replicate()] * (self.mesh.ndim - len(placements)))

    def random(self, *shape, grad=False):
        return self.place(torch.randn(shape, requires_grad=grad))

    def distribute(self, module, rules=None):
        return (
            spmd.distribute(module, self.mesh, {"*": {"dp": Shard(0)}} if rules is None else rules)
            if self.mesh
            else module
        )

    def network(self, rules=None):
        return self.distribute(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)), rules)


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def snapshot(tree):
    def copy(x):
        return (gathered(x) if isinstance(x, DTensor) else x).detach().clone()

    return pytree.tree_map_only(torch.Tensor, copy, tree)


def gradients(model):
    return [p.grad for p in model.parameters()]


def follow_one_device(loop, mesh, backend="spmd_eager", tolerance=1e-4):
    outcomes = []
    for devices in (Devices(), Devices(mesh, backend)):
        torch.manual_seed(0)
        with contextlib.redirect_stdout(io.StringIO()):
            outcomes.append(snapshot(loop(devices)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance)


def loop_test(*shape, **settings):
    """The body takes `Devices` in place of a mesh."""

    def decorate(body):
        def on_rank(mesh, **kwargs):
            follow_one_device(functools.partial(body, **kwargs), mesh, **settings)

        functools.update_wrapper(on_rank, body)
        on_rank.__signature__ = inspect.signature(body)
        del on_rank.__wrapped__  # the ranks look for the innermost function
        return on_ranks(*shape or (2,))(on_rank)

    return decorate
