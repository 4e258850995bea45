"""The exact optimum that the solver is compared with."""

import itertools
from unittest import mock

import numpy as np
from scipy import optimize, sparse

from spmd_compiler.passes import propagate

SECONDS = 240


def optimum(problem):
    """By an integer program, with a variable for each choice and for each pair of neighbouring choices.

    None if that takes too long.
    """
    starts = np.cumsum([0, *map(len, problem.unary)])
    costs, rows = list(problem.unary), [(dict.fromkeys(range(a, b), 1), 1) for a, b in itertools.pairwise(starts)]
    count = starts[-1]
    for pair, table in problem.pairwise.items():
        cells = count + np.arange(table.size).reshape(table.shape)
        count += table.size
        costs.append(table.flatten())
        for variable, lines in zip(pair, (cells, cells.T), strict=True):
            rows += [(dict.fromkeys(line, 1) | {starts[variable] + i: -1}, 0) for i, line in enumerate(lines)]
    entries = [(value, index, column) for index, (row, _) in enumerate(rows) for column, value in row.items()]
    values, *where = zip(*entries, strict=True)
    totals, costs = [total for _, total in rows], np.minimum(np.concatenate(costs), 1e3) * 1e6
    constraint = optimize.LinearConstraint(sparse.coo_array((values, where)), totals, totals)
    whole = np.arange(count) < starts[-1]
    found = optimize.milp(costs, constraints=constraint, integrality=whole, options={"time_limit": SECONDS})
    return found.fun / 1e6 if found.success else None


def gap(traced, ranks, placements, **options):
    """The plan's cost over the exact optimum of all mesh axes at once, among the options that any sweep has found."""
    namespace, found, solved = vars(propagate), {}, {}
    find_options, solve = namespace["find_options"], namespace["solve"]

    def finding(vertices, mesh, axis, pins):
        options = find_options(vertices, mesh, axis, pins)
        for vertex, each in options.items():
            found.setdefault(vertex, [{} for _ in ranks])[axis].update(dict.fromkeys(each))
        return options

    def solving(program, pricing, order):
        solved.update(pricing=pricing, cost=solve(program, pricing, order), program=program)

    with mock.patch.dict(namespace, find_options=finding, solve=solving):
        traced.plan(ranks, placements, **options)

    best = optimum(solved["pricing"].problem(namespace["joint_strategies"](solved["program"], found))[0])
    return None if best is None else solved["cost"] / best if best > 1e-9 else 1.0
