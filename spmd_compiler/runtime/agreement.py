"""Checks that the ranks agree, with one number that is summed over the mesh.

Among ranks that must agree on a fact, the first adds minus the others' count times its digest, and the others add
theirs. The sum is zero if they do. Only otherwise are the facts themselves sent, to say what differs.
"""

import collections
import contextlib
import contextvars
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import DistError
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor, distribute_tensor

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.ir.program import Agreement
from spmd_compiler.runtime import messages
from spmd_compiler.runtime.checksums import digest, host_checksum, start_device_checksum
from spmd_compiler.sharding.mesh import Mesh

Facts = dict[str, str]

IDENTITY = "_spmd_identity"  # on a parameter: what tells it from others of its shape, in the same way on all ranks

MOST_UNREAD = 64  # checksums, where no graph is called that compares the ranks

_PLAIN_ADVICE = (
    "A plain tensor that meets a DTensor counts as replicated. If each rank holds its own part of a batch, "
    "join the parts with spmd_compiler.shard_batch or DTensor.from_local."
)
_NUMBER_ADVICE = (
    "Every rank must run the same code on the same Python numbers. A count over the batch, say, is to be computed from "
    "the DTensors, and logging on one rank belongs outside the compiled function."
)


class Claim(NamedTuple):
    """Ranks that differ only in their place along `axes` have the same `summary`."""

    summary: Any
    facts: Callable[[], Facts]  # the same in words
    axes: Collection[int] | None = None  # None: all


class _Unread:
    """What reads the checksums that a mesh's devices were asked for, in that order."""

    def __init__(self) -> None:
        self.readers: list[Callable[[], Claim]] = []
        self.covered = 0  # so many have a graph queued behind them. To wait for another would leave the device idle.

    def take(self, may_idle: bool) -> list[Claim]:
        count = len(self.readers) if may_idle else max(self.covered, len(self.readers) - MOST_UNREAD)
        taken, self.readers = self.readers[:count], self.readers[count:]
        self.covered = 0
        return [read() for read in taken]


_unread: dict[tuple[str, ...], _Unread] = collections.defaultdict(_Unread)  # by the names of a mesh's groups


_is_rehearsal = contextvars.ContextVar("is_rehearsal", default=False)


def checker(agreement: Agreement, mesh: Mesh, where: str) -> Callable[[list[Any]], None]:
    fixed, dtensors, plain, numbers = agreement
    fixed_digest = digest(fixed)

    def check(args: list[Any]) -> None:
        identities = [vars(args[index]).get(IDENTITY) for index in dtensors]
        summary = (fixed_digest, identities, [args[index] for index in numbers])

        def facts() -> Facts:
            named = {f"the argument {name}": _describe(args[index]) for index, name in dtensors.items()}
            return named | {f"the number {name}": str(args[index]) for index, name in numbers.items()} | fixed

        tensors = {f"the argument {name}": args[index] for index, name in plain.items() if not _is_rehearsal.get()}
        unread = _settle(mesh, where, Claim(summary, facts), tensors, None, may_idle=False)
        unread.covered = len(unread.readers)

    return check


def rehearse(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function whose plain tensors are uninitialised, and so do differ by rank."""
    with _is_rehearsal.set(True):
        return function(*args, **kwargs)


def require_agreement(
    mesh: Mesh, facts: Facts, where: str, tensors: Mapping[str, Tensor] = {}, along: Collection[int] | None = None
) -> None:
    """Raises on every rank if any two differ in a fact, or any two `along` these axes in one of the plain tensors."""
    if mesh.has_this_rank:
        with reporting_lost_ranks(where):
            _settle(mesh, where, Claim(facts, lambda: facts), tensors, along, may_idle=not tensors)


def _settle(
    mesh: Mesh, where: str, claim: Claim, tensors: Mapping[str, Tensor], along: Collection[int] | None, may_idle: bool
) -> _Unread:
    """Tensors on a device are compared in a later message on this mesh, so that the host never waits for them."""
    groups, unread = messages.host_groups(mesh), _unread[tuple(group.group_name for group in mesh.groups)]
    on_host = {name: x for name, x in tensors.items() if x.is_cpu}
    checksums = [host_checksum(x) for x in on_host.values()]
    claims = unread.take(may_idle)
    claims += [Claim(checksums, lambda: {name: _describe(x) for name, x in on_host.items()}, along), claim]
    if messages.total(groups, sum(_share(mesh, each) for each in claims)):
        facts = {(name, _cohort(mesh, each)): fact for each in claims for name, fact in each.facts().items()}
        raise SpmdError(_first_difference(messages.by_rank(groups, (where, mesh.coordinate, facts))))
    if on_device := {name: x for name, x in tensors.items() if not x.is_cpu and not x.is_meta}:
        unread.readers.append(_later_claim(where, on_device, along))
    return unread


def _later_claim(where: str, tensors: dict[str, Tensor], along: Collection[int] | None) -> Callable[[], Claim]:
    checksum = start_device_checksum(list(tensors.values()))
    name = f"{' or '.join(tensors)} of the last call of {where}, found"
    return lambda: Claim(checksum(), lambda: {name: f"a plain tensor with checksum {checksum()}"}, along)


def _cohort(mesh: Mesh, claim: Claim) -> tuple[int | None, ...]:
    """The part of this rank's coordinate that it has in common with all that it must agree with."""
    return tuple(None if claim.axes is None or axis in claim.axes else at for axis, at in enumerate(mesh.coordinate))


def _share(mesh: Mesh, claim: Claim) -> int:
    cohort = _cohort(mesh, claim)
    axes = [axis for axis, at in enumerate(cohort) if at is None]
    is_first = not any(mesh.coordinate[axis] for axis in axes)
    weight = 1 - math.prod(mesh.ranks[axis] for axis in axes) if is_first else 1
    return weight * digest((claim.summary, cohort))


def _first_difference(by_rank: dict[int, tuple[str, tuple[int, ...], dict]]) -> str:
    holders: dict[tuple[str, tuple], dict[int, str]] = collections.defaultdict(dict)
    for rank, (_, _, facts) in by_rank.items():
        for key, fact in facts.items():
            holders[key][rank] = fact
    places = {rank: where for rank, (where, _, _) in by_rank.items()}
    for only_shared in (True, False):  # a fact that a rank lacks says less than one that it contradicts
        for (name, cohort), found in holders.items():
            members = [
                rank
                for rank, (_, coordinate, _) in by_rank.items()
                if all(at in (None, own) for at, own in zip(cohort, coordinate, strict=False))
                if rank in found or not only_shared
            ]
            first, expected = members[0], found.get(members[0], "nothing")
            for rank in members:
                if (other := found.get(rank, "nothing")) != expected:
                    where = " and ".join(dict.fromkeys([places[first], places[rank]]))
                    difference = f"rank {first} has {expected}, and rank {rank} has {other}"
                    return f"The ranks disagree on {name} in {where}: {difference}.{_advice(name, expected, cohort)}"
    return f"The ranks disagree on the order of the arguments in {next(iter(places.values()))}."


def _advice(name: str, fact: str, cohort: tuple) -> str:
    if name.startswith("the rows"):
        return " Ranks along a mesh dimension that the layout replicates must load the same batch."
    if fact.startswith("a plain"):
        return f" {_PLAIN_ADVICE}"
    return f" {_NUMBER_ADVICE}" if name.startswith(("the program", "the number")) else ""


def _describe(x: Tensor) -> str:
    kind = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if isinstance(x, DTensor):
        return f"{vars(x).get(IDENTITY, 'a DTensor')} {kind} placed as {x.placements}"
    return f"a plain tensor {kind} with {'value' if x.numel() == 1 else 'checksum'} {host_checksum(x)}"


@contextlib.contextmanager
def reporting_lost_ranks(where: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error) and not isinstance(error, DistError):  # gloo's errors have no type
            raise
        raise SpmdError(f"A collective in {where} failed: another rank has died, failed or not called it.") from error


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
