"""Calls the pieces of an outlined graph, and runs the collectives between them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spmd_compiler.runtime.executable import Binding, Driver, Receive, Send

type Boxed = Callable[[list[Any]], Any]  # takes its arguments as a list, and empties it


def drive(driver: Driver, pieces: Sequence[Boxed], axes: Mapping[str, Binding]) -> Boxed:
    last_use = {slot: at for at, call in enumerate(driver.calls) for slot in call.reads}
    last_use |= dict.fromkeys(driver.results, len(driver.calls))  # type: ignore[arg-type]

    def function(action: int | Send | Receive) -> Boxed:
        if isinstance(action, Send):
            envelope = action.envelope._replace(**axes[action.envelope.group]._asdict())
            return functools.partial(send, action._replace(envelope=envelope))
        return receive if isinstance(action, Receive) else pieces[action]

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
