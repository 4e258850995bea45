"""Compares the solver's plans with the exact integer program's, on random graphs and on a transformer layer.

python -m tools.solver_gap [COUNT]
"""

import collections
import statistics
import sys

import torch
from hypothesis import HealthCheck, given, settings

from tests import test_solver
from tests.compare import trainable
from tests.oracle import gap
from tests.random_programs import cases
from tests.simulated import Traced


def main(count=200):
    gaps = collections.defaultdict(list)

    @settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases([(2,), (3,), (4,), (2, 2), (2, 4)]))
    def sample(case):
        program, ranks, shape, placements = case
        shape = [size * 8 if size > 1 else 1 for size in shape]  # large enough for bytes to count beside latency
        traced = Traced(program, [trainable(*shape), trainable(*shape)])
        gaps[f"random graphs on {len(ranks)} mesh dimensions"].append(gap(traced, ranks, placements))

    torch.set_num_threads(1)
    sample()
    layer = test_solver.traced_block()
    for layouts in test_solver.LAYOUTS:
        for profile in ("cpu", "h100"):
            placements = list(zip(*layouts, strict=True))
            gaps["a transformer layer"].append(gap(layer, (2,) * len(layouts), placements, profile=profile))
    for name, tried in gaps.items():
        each = [ratio - 1 for ratio in tried if ratio]
        print(f"{name}: {len(each)} cases, {statistics.mean(each):.2%} above on average, {max(each):.2%} at worst")
        if len(each) < len(tried):
            print(f"  the integer program did not finish on {len(tried) - len(each)} more")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
