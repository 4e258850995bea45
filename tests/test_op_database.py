"""A seeded sample of PyTorch's operator database. `tools/sweep_ops.py` runs all of it."""

import random

import pytest

from tests import op_database
from tests.ranks import run

SAMPLE = random.Random(0).sample(sorted(op_database.entries()), 24)


@pytest.mark.long
def test_simulated_ranks():
    seen = {}
    assert sum(op_database.check_simulated(name, seen, count=1)["layouts"] for name in SAMPLE) > 100


@pytest.mark.parametrize("name", SAMPLE[:12])
def test_real_ranks(name):
    first, second = run((2,), op_database.check_compiled, name=name)
    assert first == second
