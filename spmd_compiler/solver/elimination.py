"""Minimises a sum of unary and pairwise costs by eliminating one variable at a time.

This is exact while the tables stay small, which they mostly do: a network is a long, narrow graph. A table that
would be too large is split into mini-buckets that agree on their marginals (Ihler et al., 2012).
"""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

LARGEST_TABLE = 1 << 16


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
    sizes = [len(costs) for costs in problem.unary]
    touching: list[dict[int, Table]] = [{} for _ in sizes]

    def add(table: Table) -> None:
        for variable in table.variables:
            touching[variable][id(table)] = table

    def weight(variable: int) -> int:
        return math.prod(sizes[v] for v in {v for table in touching[variable].values() for v in table.variables})

    for variable, costs in enumerate(problem.unary):
        add(Table((variable,), costs))
    for pair, costs in problem.pairwise.items():
        add(Table(pair, costs))

    weights = {variable: weight(variable) for variable in range(len(sizes))}
    queue = sorted((w, variable) for variable, w in weights.items())
    eliminated: list[tuple[int, list[Table]]] = []
    while queue:
        queued, variable = heapq.heappop(queue)
        if variable not in weights:
            continue
        if (current := weight(variable)) > queued:
            weights[variable] = current
            heapq.heappush(queue, (current, variable))
            continue
        del weights[variable]
        bucket = list(touching[variable].values())
        eliminated.append((variable, bucket))
        neighbours = sorted({v for table in bucket for v in table.variables} - {variable})
        for table in bucket:
            for other in table.variables:
                del touching[other][id(table)]
        for message in _eliminate(variable, bucket, sizes, largest_table):
            add(message)
        for other in neighbours:
            # A hub is looked at again once its neighbours have gone, which keeps the whole linear in time.
            if len(touching[other]) <= 32 and (current := weight(other)) < weights[other]:
                weights[other] = current
                heapq.heappush(queue, (current, other))

    choice = [0] * len(sizes)
    for variable, bucket in reversed(eliminated):
        rows = [t.costs[tuple(slice(None) if v == variable else choice[v] for v in t.variables)] for t in bucket]
        choice[variable] = int(np.argmin(sum(rows)))
    return choice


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
