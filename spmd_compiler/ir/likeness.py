"""Which nodes do the same, and where a sequence of them repeats."""

import collections
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops

MOST_PERIODS = 32  # that are tried in one stretch
LARGEST_COMPARED_CONSTANT = 1024  # elements


class Likeness:
    """Gives one number to nodes that differ only in which values they read."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.numbers: dict[Hashable, int] = {}
        self.values: dict[int, int] = {}  # by identity, since repeated layers share their fakes

    def of(self, node: fx.Node) -> int:
        notes = Notes(node)
        if node.op == "get_attr":
            call = self._constant(node)
        else:
            arguments = () if node.target is ops.reshard else (node.args, node.kwargs)
            call = node.target, repr(fx.node.map_arg(arguments, lambda _: ...))
        plan = notes.strategy and notes.strategy.options, notes.step, notes.bucket, notes.stored, notes.is_covered
        return self._number((call, plan, self.of_value(node)))

    def of_value(self, node: fx.Node) -> Hashable:
        value, notes = node.meta.get("val"), Notes(node)
        if id(value) not in self.values:
            self.values[id(value)] = self._number(self._type(value))
        return self.values[id(value)], notes.layout, notes.distributed

    def _number(self, key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def _type(self, value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            strides = value.stride() if value.layout is torch.strided else value.layout
            if self.program.symbols.routed and value.layout is torch.strided:
                symbols = self.program.symbols
                sizes = symbols.as_in_first_layer(tuple(map(symbols.size, (*value.shape, *strides))))
                return str(sizes), value.dtype, value.device
            return str((value.shape, strides)), value.dtype, value.device, value.is_conj()
        return tuple(map(self._type, value)) if isinstance(value, tuple | list) else str(value)

    def _constant(self, node: fx.Node) -> Hashable:
        value = operator.attrgetter(node.target)(self.program.module)
        if type(value) is not torch.Tensor or value.numel() > LARGEST_COMPARED_CONSTANT:
            return node.target
        with _disable_current_modes():
            return repr(value.tolist())


class Run(NamedTuple):
    """Each item from `start + period` until `stop` equals the one a period before it."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.stop - self.start) // self.period

    @property
    def saving(self) -> int:
        return (self.count - 1) * self.period


def best_run(items: Sequence[int], shortest_period: int) -> Run | None:
    """The run of which most need not be compiled. A phrase that occurs once in a period gives the period away."""
    last: dict[tuple[int, ...], int] = {}
    distances: collections.Counter[int] = collections.Counter()
    for position in range(len(items)):
        if (phrase := tuple(items[position : position + shortest_period])) in last:
            distance = position - last[phrase]
            distances[distance * -(-shortest_period // distance)] += 1
        last[phrase] = position
    sequence = np.array(items)
    periods = [period for period, _ in distances.most_common(MOST_PERIODS) if 2 * period <= len(items)]
    runs = (run for period in periods for run in _runs(sequence, period))
    return max(runs, key=lambda run: (run.saving, -run.period), default=None)


def _runs(sequence: np.ndarray, period: int) -> Iterator[Run]:
    edges = np.flatnonzero(np.diff(sequence[period:] == sequence[:-period], prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    for index in np.flatnonzero(stops - starts >= period):
        yield Run(int(starts[index]), int(stops[index]) + period, period)
