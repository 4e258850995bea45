"""Checks that all ranks run the same program on the same global arguments, on calls 1, 2, 4, 8 and so on."""

import collections
import contextlib
import hashlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor, distribute_tensor

from spmd_compiler.errors import SpmdError
from spmd_compiler.mesh import Mesh

Facts = dict[str, str]

# Counted by the user's function and not by graph, so that a rank that recompiles alone keeps the rhythm.
_calls: collections.Counter[Any] = collections.Counter()

_PLAIN_ADVICE = (
    "A plain tensor that meets a DTensor counts as replicated. If each rank holds its own part of a batch, "
    "join the parts with spmd_compiler.shard_batch or DTensor.from_local."
)


class Agreement:
    def __init__(self, mesh: Mesh, where: str, program: Facts, arguments: dict[int, str]) -> None:
        """`arguments` names the DTensors, and the plain tensors that are taken to be replicated."""
        self.mesh, self.where, self.program, self.arguments = mesh, where, program, arguments
        self.key = (where, tuple(group.group_name for group in mesh.groups))

    def __call__(self, args: list[Any]) -> None:
        count = _calls[self.key] = _calls[self.key] + 1
        if count & (count - 1) == 0 and not _pipeline_infers_shapes():
            facts = {f"the argument {name}": _describe(args[index]) for index, name in self.arguments.items()}
            require_agreement(self.mesh, facts | self.program, self.where)


def _pipeline_infers_shapes() -> bool:
    """A pipeline stage first runs on uninitialised inputs, which do differ by rank."""
    return any(frame.f_code.co_name == "_forward_metadata_inference" for frame, _ in traceback.walk_stack(None))


def require_agreement(mesh: Mesh, facts: Facts, where: str) -> None:
    """Raises on every rank if any two differ in a fact."""
    if not mesh.has_this_rank:
        return
    own = int(digest(repr(list(facts.values())).encode()), 16)
    extremes = torch.tensor([own, -own], device=mesh.device_mesh.device_type)
    for group in mesh.groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum().item() != 0:
        raise SpmdError(_first_difference(mesh, facts, where))


@contextlib.contextmanager
def failing_together(mesh: Mesh, where: str) -> Iterator[None]:
    """If the block, which must not communicate, raises on some ranks, the others raise too instead of waiting."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        with contextlib.suppress(SpmdError):
            require_agreement(mesh, {"the outcome": f"the error {str(error)!r}"}, where)
        raise
    require_agreement(mesh, {"the outcome": "no error"}, where)


@contextlib.contextmanager
def first_ranks_generator(mesh: Mesh) -> Iterator[None]:
    """Within the block, torch's default generators are in the first rank's state. Other ranks get their own back."""
    device_type = mesh.device_mesh.device_type
    owners = [torch, *([] if device_type == "cpu" else [torch.get_device_module(device_type)])]
    states = [owner.get_rng_state() for owner in owners]
    for owner, state in zip(owners, states, strict=True):
        owner.set_rng_state(distribute_tensor(state.clone(), mesh.device_mesh).to_local().cpu())
    try:
        yield
    finally:
        for owner, state in zip(owners, states, strict=True) if any(mesh.coordinate) else ():
            owner.set_rng_state(state)


def _first_difference(mesh: Mesh, facts: Facts, where: str) -> str:
    by_rank = {dist.get_rank(): facts}
    for group in mesh.groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, by_rank, group)
        by_rank = {rank: each for part in gathered for rank, each in part.items()}
    (first, expected), *others = sorted(by_rank.items())
    for rank, found in others:
        for name in [*(name for name in expected if name in found), *expected, *found]:
            if (one := expected.get(name, "nothing")) != (other := found.get(name, "nothing")):
                advice = f" {_PLAIN_ADVICE}" if one.startswith("a plain") else ""
                difference = f"rank {first} has {one}, and rank {rank} has {other}"
                return f"The ranks disagree on {name} in {where}: {difference}.{advice}"
    return f"The ranks disagree on the order of the arguments in {where}."


def digest(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=7).hexdigest()


def _describe(x: torch.Tensor) -> str:
    kind = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if isinstance(x, DTensor):
        return f"a DTensor {kind} placed as {x.placements}"
    values = (
        x.detach().to_dense().resolve_conj().resolve_neg().cpu().flatten().clone(memory_format=torch.contiguous_format)
    )
    return f"a plain tensor {kind} with checksum {digest(values.view(torch.uint8).numpy())}"
