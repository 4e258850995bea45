"""Minimises a sum of unary and pairwise costs by eliminating one variable at a time.

This is exact while the tables stay small, which they mostly do: a network is a long, narrow graph. A table that
would be too large is split into mini-buckets that agree on their marginals (Ihler et al., 2012). That answer is then
improved: a few variables keep their values, so that all the others can be solved exactly.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LARGEST_TABLE = 1 << 16
IMPROVEMENTS = 4


class Table(NamedTuple):
    variables: tuple[int, ...]  # ascending
    costs: np.ndarray


class Problem:
    def __init__(self) -> None:
        self.unary: list[np.ndarray] = []
        self.pairwise: dict[tuple[int, int], np.ndarray] = {}

    def add_variable(self, costs: list[float]) -> int:
        self.unary.append(np.array(costs, dtype=float))
        return len(self.unary) - 1

    def add_edge(self, first: int, second: int, costs: np.ndarray) -> None:
        if first > second:
            first, second, costs = second, first, costs.T
        if first == second:
            self.unary[first] += costs.diagonal()
        elif costs.shape[0] == 1:
            self.unary[second] += costs[0]
        elif costs.shape[1] == 1:
            self.unary[first] += costs[:, 0]
        else:
            self.pairwise[first, second] = self.pairwise.get((first, second), 0) + costs

    def cost(self, choice: list[int]) -> float:
        unary = sum(costs[index] for costs, index in zip(self.unary, choice, strict=True))
        return float(unary + sum(costs[choice[a], choice[b]] for (a, b), costs in self.pairwise.items()))


def minimise(problem: Problem, largest_table: int = LARGEST_TABLE) -> list[int]:
    sizes, choice = list(map(len, problem.unary)), [0] * len(problem.unary)
    tables = [Table((variable,), costs) for variable, costs in enumerate(problem.unary)]
    tables += itertools.starmap(Table, problem.pairwise.items())
    easy = _Elimination(tables, sizes, largest_table)
    easy.run()
    if core := easy.remaining():
        choice = _minimise_core(core, sizes, largest_table)
    return easy.complete(choice)


def _minimise_core(core: list[Table], sizes: list[int], largest_table: int) -> list[int]:
    first = _Elimination(core, sizes, largest_table)
    first.run(first.eliminate)
    choice, times_held = first.complete([0] * len(sizes)), collections.Counter[int]()

    def hold_a_neighbour(variable: int) -> int:
        held = min(again.scope(variable), key=lambda v: (times_held[v], -len(again.scope(v)), v))
        times_held[held] += 1  # so that each round holds others
        return again.hold(held, choice[held])

    for _ in range(IMPROVEMENTS):
        again = _Elimination(core, sizes, largest_table)
        again.run(hold_a_neighbour)
        choice = again.complete(choice)
    return choice


class _Elimination:
    def __init__(self, tables: list[Table], sizes: list[int], largest_table: int) -> None:
        self.sizes, self.largest_table = sizes, largest_table
        self.touching: dict[int, dict[int, Table]] = collections.defaultdict(dict)
        self.eliminated: list[tuple[int, list[Table]]] = []
        self._add(tables)
        self.weights = {variable: self._weight(variable) for variable in self.touching}
        self.queue = sorted((weight, variable) for variable, weight in self.weights.items())

    def run(self, when_too_large: Callable[[int], int] | None = None) -> None:
        """Smallest tables first. Once they are too large, it stops, or has `when_too_large` remove some variable."""
        while self.queue:
            queued, variable = heapq.heappop(self.queue)
            if variable not in self.weights:
                continue
            if (weight := self._weight(variable)) > queued:
                self._requeue(variable, weight)
            elif weight <= self.largest_table:
                self.eliminate(variable)
            elif not when_too_large:
                return
            elif when_too_large(variable) != variable:
                self._requeue(variable, self._weight(variable))

    def eliminate(self, variable: int) -> int:
        def messages(bucket: list[Table]) -> list[Table]:
            self.eliminated.append((variable, bucket))
            return _eliminate(variable, bucket, self.sizes, self.largest_table)

        return self._replace(variable, messages)

    def hold(self, variable: int, value: int) -> int:
        return self._replace(variable, lambda bucket: [_held(table, variable, value) for table in bucket])

    def remaining(self) -> list[Table]:
        return list({key: table for tables in self.touching.values() for key, table in tables.items()}.values())

    def complete(self, others: list[int]) -> list[int]:
        """The best values of the eliminated variables, given those of the others."""
        choice = others[:]
        for variable, bucket in reversed(self.eliminated):
            rows = [t.costs[tuple(slice(None) if v == variable else choice[v] for v in t.variables)] for t in bucket]
            choice[variable] = int(np.argmin(sum(rows)))
        return choice

    def scope(self, variable: int) -> set[int]:
        return {v for table in self.touching[variable].values() for v in table.variables}

    def _weight(self, variable: int) -> int:
        return math.prod(self.sizes[v] for v in self.scope(variable))

    def _requeue(self, variable: int, weight: int) -> None:
        self.weights[variable] = weight
        heapq.heappush(self.queue, (weight, variable))

    def _add(self, tables: list[Table]) -> None:
        for table in tables:
            for variable in table.variables:
                self.touching[variable][id(table)] = table

    def _replace(self, variable: int, by: Callable[[list[Table]], list[Table]]) -> int:
        neighbours, bucket = sorted(self.scope(variable) - {variable}), list(self.touching[variable].values())
        del self.weights[variable]
        for table in bucket:
            for other in table.variables:
                del self.touching[other][id(table)]
        self._add(by(bucket))
        for other in neighbours:
            # A hub is looked at again once its neighbours have gone, which keeps the whole linear in time.
            if len(self.touching[other]) <= 32 and (weight := self._weight(other)) < self.weights[other]:
                self._requeue(other, weight)
        return variable


def _held(table: Table, variable: int, value: int) -> Table:
    rest = tuple(v for v in table.variables if v != variable)
    return Table(rest, table.costs.take(value, table.variables.index(variable)))


def _eliminate(variable: int, bucket: list[Table], sizes: list[int], largest_table: int) -> list[Table]:
    groups: list[tuple[set[int], list[Table]]] = []
    for table in sorted(bucket, key=lambda table: -table.costs.size):
        for scope, tables in groups:
            if math.prod(sizes[v] for v in scope.union(table.variables)) <= largest_table:
                scope.update(table.variables)
                tables.append(table)
                break
        else:
            groups.append((set(table.variables), [table]))

    joined = []
    for scope, tables in groups:
        rest = tuple(sorted(scope - {variable}))
        order = sorted(scope)
        total: Any = sum(t.costs.reshape([sizes[v] if v in t.variables else 1 for v in order]) for t in tables)
        joined.append((rest, np.moveaxis(total, order.index(variable), 0)))
    if len(joined) > 1:
        marginals = [costs.reshape(len(costs), -1).min(1) for _, costs in joined]
        mean = sum(marginals) / len(marginals)
        joined = [(rest, (costs.T + (mean - own)).T) for (rest, costs), own in zip(joined, marginals, strict=True)]
    return [Table(rest, costs.min(0)) for rest, costs in joined if rest]
