"""Attention on a cut sequence."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.notes import Notes
from spmd_compiler.rules.attention import NEVER_DRAW
from tests.compare import check, trainable
from tests.ranks import on_ranks
from tests.simulated import Traced


def attend(x, weight):
    q, k, v = (x @ weight).unflatten(-1, (3, -1)).transpose(1, 2).chunk(3, 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).sum(1)


def query_layouts(program):
    kernels = [node for node in program.graph.nodes if node.target in NEVER_DRAW]
    return {Notes(node).strategy.operands[0] for node in kernels}


@pytest.mark.parametrize(
    ("ranks", "length", "runs"), [((2,), 2048, 8), ((3,), 3 * 640, 5), ((3,), 2047, 1), ((2, 2), 4096, 8)], ids=str
)
def test_causal_work_is_dealt_out_in_runs(ranks, length, runs):
    traced = Traced(attend, [trainable(1, length, 8), (torch.randn(8, 3 * 96) / 8).requires_grad_()])
    program = traced.check(ranks, [[Shard(1)] * len(ranks), [Replicate()] * len(ranks)])
    (cuts,) = query_layouts(program)
    assert min((cut.dim, cut.outer) for cut in cuts) == (2, runs)


def test_memory_grows_with_the_length_and_not_its_square():
    def peak(length):
        traced = Traced(attend, [trainable(1, length, 8), trainable(8, 3 * 8)])
        return report_on(traced.plan((8,), [[Shard(1)], [Replicate()]]), "").peak_bytes

    assert peak(10240) <= 11 * peak(1024)


@on_ranks(2)
def test_symbolic_lengths_run_in_blocks(mesh):
    def program(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    compiled = torch.compile(program, backend="spmd_eager", dynamic=True)
    for length in (300, 301, 77):
        check(mesh, program, *[(trainable(1, 1, length, 8), Shard(2)) for _ in range(2)], compiled=compiled)
