"""Attention on a cut sequence."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.notes import Notes
from spmd_compiler.rules.attention import NEVER_DRAW
from spmd_compiler.rules.masked import masked_attention
from tests.compare import check, trainable
from tests.loops import gradients, loop_test
from tests.ranks import on_ranks
from tests.simulated import Traced
from tests.test_micro_batches import decoder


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


LENGTH = 2101
POSITIONS = torch.arange(LENGTH)
MASKS = {
    "padding": ("llama", {}, {"attention_mask": torch.stack([POSITIONS >= 700, POSITIONS < 1500]).long()}),
    "a window": ("mistral", {"sliding_window": 300}, {}),
    "documents": ("llama", {}, {"position_ids": torch.stack([POSITIONS % 800, POSITIONS % 333])}),
}


@loop_test()
@pytest.mark.parametrize(
    "name", ["documents", *(pytest.param(name, marks=pytest.mark.long) for name in ("padding", "a window"))]
)
def test_no_rank_holds_a_mask(devices, name):
    kind, settings, inputs = MASKS[name]
    model = devices.distribute(decoder(kind, 1, num_key_value_heads=1, **settings), {})
    inputs = inputs | {"input_ids": torch.randint(1, 48, (2, LENGTH))}
    inputs = {key: devices.place(x, Shard(1)) for key, x in inputs.items()}
    with watching() as graphs:
        logits = devices.compile(model)(**inputs, use_cache=False).logits
        logits.square().sum().backward()
    if devices.mesh:
        values = [node.meta.get("val") for each in graphs for node in each.program.graph.nodes]
        assert graphs[0].program.graph.find_nodes(op="call_function", target=masked_attention)
        assert max(x.numel() for x in values if isinstance(x, torch.Tensor)) < LENGTH**2
    return logits, [x / LENGTH for x in gradients(model)]


def test_a_short_sequence_sends_only_its_keys_and_values():
    inputs = [trainable(1, 16, 512, 32), trainable(1, 1, 512, 32)]
    traced = Traced(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True), inputs)
    assert report_on(traced.plan((2,), [[Shard(2)]] * 2), "").sent_bytes <= 2 * inputs[1].nbytes
