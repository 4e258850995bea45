"""Calls the pieces and sections of a graph, and runs the communication between them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
lazy from torch.distributed.pipelining import schedules

from spmd_compiler.runtime import messages
from spmd_compiler.runtime.executable import (
    Action,
    Binding,
    Blank,
    Driver,
    Finish,
    Meet,
    Nested,
    Post,
    Receive,
    Send,
    Stack,
)
from spmd_compiler.sharding.strides import dense_strides

type Boxed = Callable[[list[Any]], Any]  # takes its arguments as a list, and empties it


def drive(driver: Driver, pieces: Sequence[Boxed], axes: Mapping[str, Binding]) -> Boxed:
    last_use = {slot: at for at, call in enumerate(driver.calls) for slot in call.reads}
    last_use |= dict.fromkeys(driver.results, len(driver.calls))  # type: ignore[arg-type]

    sections: dict[int, Boxed] = {}

    def function(action: Action) -> Boxed:
        match action:
            case Send(envelope):
                return functools.partial(
                    send, action._replace(envelope=envelope._replace(**axes[envelope.group]._asdict()))
                )
            case Receive():
                return receive
            case Nested(first, inner):
                if first not in sections:
                    sections[first] = drive(inner, pieces[first:], axes) if inner else pieces[first]
                return sections[first]
            case Blank():
                return _blank(action)
            case Stack():
                return lambda parts: [torch.stack(parts).contiguous()]
            case Post(group):
                return functools.partial(_post, action, _resolve_process_group(axes[group].group))
            case Finish():
                return _finish
            case Meet(group):
                return functools.partial(_meet, messages.host_groups_of([_resolve_process_group(axes[group].group)]))
        return pieces[action]

    steps = [
        (function(call.action), call.reads, [slot for slot in call.reads if last_use[slot] == at])
        for at, call in enumerate(driver.calls)
    ]

    def run(args: list[Any]) -> list[Any]:
        values = [x if slot in last_use else None for slot, x in enumerate(args)]
        args.clear()
        for call, reads, freed in steps:
            given = [values[slot] for slot in reads]
            for slot in freed:
                values[slot] = None
            values += call(given)
        return [None if slot is None else values[slot] for slot in driver.results]

    return run


def send(action: Send, parts: list[Any]) -> list[Any]:
    remaining = iter(parts)
    parcels = [list(itertools.islice(remaining, length)) for length in action.lengths]
    return [action.envelope.send(parcels, action.expected, in_place=True)]


def receive(given: list[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(given.pop()()))


def _blank(action: Blank) -> Boxed:
    @functools.lru_cache(maxsize=16)
    def geometry(*sizes: int) -> tuple[list[int], tuple[int, ...]]:
        values = dict(zip(action.symbols, sizes, strict=True))
        shape = [size if isinstance(size, int) else int(size.subs(values)) for size in action.shape]
        return shape, dense_strides(shape, action.order)

    def make(sizes: list[int]) -> list[torch.Tensor]:
        x = torch.empty_strided(*geometry(*sizes), dtype=action.dtype, device=action.device)
        return [x if action.fill is None else x.fill_(action.fill)]

    return make


def _post(action: Post, group: dist.ProcessGroup, tensors: list[torch.Tensor]) -> list[Any]:
    ways = [(dist.isend, peer) for peer in action.receivers] + [(dist.irecv, peer) for peer in action.senders]
    batch = [
        dist.P2POp(op, x.as_strided([x.numel()], [1]).view(torch.uint8), group=group, group_peer=peer)
        for (op, peer), x in zip(ways, tensors, strict=True)
        if x.numel()
    ]
    return [(schedules._batch_p2p(batch), batch)]


def _finish(posted: list[Any]) -> list[Any]:
    schedules._wait_batch_p2p(posted.pop()[0])
    return []


def _meet(groups: list[Any], _: list[Any]) -> list[Any]:
    messages.total(groups, 0)
    return []
