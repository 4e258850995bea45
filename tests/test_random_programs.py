"""Random programs equal one device. Set SPMD_EXAMPLES to draw more of them, and fresh ones."""

import contextlib
import os
from unittest import mock

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spmd_compiler.ir.nodes import is_getitem
from spmd_compiler.passes import outline
from tests.compare import check, trainable
from tests.loops import follow_one_device
from tests.random_loops import LOOPS
from tests.random_programs import cases
from tests.ranks import run
from tests.simulated import Traced
from tests.test_overlap import SLOW

EXAMPLES = int(os.environ.get("SPMD_EXAMPLES", "0"))
BACKENDS = ["spmd_eager"] * 15 + ["spmd"] * bool(EXAMPLES)  # Inductor takes most of the time even so


def drawing(count):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=EXAMPLES or count, derandomize=not EXAMPLES, **quiet)


@drawing(80)
@given(
    cases([(2,), (3,), (5,), (2, 2), (2, 3), (2, 2, 2)]),
    st.sampled_from(["cpu", "h100", SLOW]),
    st.sampled_from([1, 1 << 20]),
)
def test_on_simulated_ranks(case, profile, bucket_bytes):
    program, ranks, shape, placements = case
    torch.manual_seed(0)
    traced = Traced(program, [trainable(*shape), trainable(*shape)])
    traced.check(ranks, placements, 1e-3, profile=profile, bucket_bytes=bucket_bytes)


def compare(mesh, program, shape, placements, **settings):
    arguments = [(trainable(*shape), *each) for each in placements]
    check(mesh, program, *arguments, tolerance=2e-3, **settings)


@drawing(20)
@given(cases([(2,), (3,), (2, 2)]), st.booleans(), st.sampled_from(["cpu", "h100"]), st.sampled_from(BACKENDS))
def test_on_real_ranks(case, dynamic, profile, backend):
    program, ranks, shape, placements = case
    settings = {"dynamic": dynamic, "backend": backend, "options": {"profile": profile}}
    run(ranks, compare, program=program, shape=shape, placements=placements, **settings)


def cut_every(count):
    """Makes `outline` cut any graph into pieces of this many nodes, which must cost no value."""

    class Cutter(outline._Cutter):
        def cuts(self, start, stop):
            return [at for at in range(start, stop, count) if not is_getitem(self.nodes[at])]

    return mock.patch.multiple(outline, SMALLEST_TOTAL_SAVING=0, _Cutter=Cutter) if count else contextlib.nullcontext()


def compare_loop(mesh, loop, backend, piece_length=0):
    with cut_every(piece_length):
        follow_one_device(loop, mesh, backend, tolerance=2e-3)


@drawing(8)
@given(LOOPS, st.sampled_from([0, 3, 7]))
def test_loops(loop, piece_length):
    run((2,), compare_loop, loop=loop, backend="spmd_eager", piece_length=piece_length)
