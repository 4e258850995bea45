"""Mixtures of experts: each rank sorts its own tokens, unless the program could tell."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.distributed.tensor import Replicate, Shard
from transformers.integrations import moe  # noqa: F401  (it registers the op)

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.sharding import ops
from tests import models
from tests.compare import assert_close, check, spread, trainable
from tests.ranks import on_ranks

EXPERTS, CHOSEN, WIDTH, TOKENS = 4, 2, 8, 96

# What may happen to the rows while they are sorted, and whether it hides their order.
BETWEEN = {
    "gating": (lambda rows: torch.cat([F.silu(rows[:, :4]), rows[:, 4:]], 1), True),
    "a norm": (lambda rows: F.layer_norm(rows, [WIDTH]), True),
    "centring": (lambda rows: rows - rows.mean(0), False),  # its gradient is the same for all rows, but not a fill
    "positions": (lambda rows: rows * torch.arange(len(rows))[:, None] / 99, False),
    "a running sum": (lambda rows: rows.cumsum(0) / 9, False),
    "a flip": (lambda rows: rows.flip(0), False),
    "the first row": (lambda rows: rows + rows[0], False),
    "a slice": (lambda rows: torch.cat([rows[5:], rows[:5]]), False),
    "a triangle": (lambda rows: rows.tril(-40), False),
    "a lookup": (lambda rows: rows[(rows[:, 0] > 0).long()], False),
    "pairs": (lambda rows: rows.view(-1, 2, WIDTH).softmax(1).flatten(0, 1), False),
}


def mixture(x, chosen, weights, biases, between):
    experts, places = chosen.flatten().sort(stable=True)
    ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = torch.ops.transformers.grouped_mm_fallback(x[places // CHOSEN], weights, ends) + biases[experts]
    return torch.zeros_like(x).index_add(0, places // CHOSEN, between(rows)), ends


def arguments(batch, weights):
    chosen = torch.randint(EXPERTS, (TOKENS, CHOSEN))
    pairs = (trainable(TOKENS, WIDTH), batch), (chosen, batch), (trainable(EXPERTS, WIDTH, WIDTH), weights)
    return [(x, *placements) for x, placements in (*pairs, (trainable(EXPERTS, WIDTH), weights))]


@on_ranks(2)
@pytest.mark.parametrize("name", BETWEEN)
def test_tokens_are_sorted_in_blocks_only_where_the_order_is_hidden(mesh, name):
    between, hidden = BETWEEN[name]
    with watching() as graphs:
        check(mesh, lambda *xs: mixture(*xs, between), *arguments([Shard(0)], [Shard(0)]), tolerance=1e-3)
    assert any(node.target is ops.grouped_in_blocks for node in graphs[0].program.graph.nodes) == hidden


@on_ranks(2)
def test_sorted_rows_that_leave_the_graph_are_in_the_global_order(mesh):
    def program(*xs):
        seen = []
        return mixture(*xs, lambda rows: seen.append(rows) or rows), seen

    check(mesh, program, *arguments([Shard(0)], [Shard(0)]), tolerance=1e-3)


@on_ranks(2, 2)
@pytest.mark.parametrize("second", [(Shard(0), Replicate()), (Replicate(), Shard(0)), (Replicate(), Shard(1))], ids=str)
def test_blocks_beside_a_second_mesh_dimension(mesh, second):
    placed = arguments([Shard(0), second[0]], [Replicate(), second[1]])
    check(mesh, lambda *xs: mixture(*xs, torch.tanh), *placed, tolerance=1e-3)


@on_ranks(2)
@pytest.mark.parametrize(("checkpointing", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_mixtral_sends_no_more_for_more_tokens(mesh, checkpointing, dtype):
    def make():
        torch.manual_seed(0)
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**models.DECODER, num_local_experts=4))
        if checkpointing:
            model.gradient_checkpointing_enable()
        return model.to(dtype)

    reference, model, sent = make(), spmd.distribute(make(), mesh, {"*": Shard(0)}), []
    compiled = torch.compile(model, backend="spmd_eager")
    for length in (512, 1024):  # the second is symbolic
        tokens = torch.randint(3, 50, (4, length))
        with watching() as graphs:
            (loss := compiled(input_ids=(ids := spread(tokens, mesh, Shard(0))), labels=ids).loss).backward()
        (expected := reference(input_ids=tokens, labels=tokens).loss).backward()
        gradients = [[p.grad for p in each.parameters()] for each in (model, reference)]
        assert_close([loss, gradients[0]], [expected, gradients[1]], 1e-5 if dtype is torch.float32 else 2e-3)
        sent.append(sum(report_on(each.program, "").sent_bytes for each in graphs))
    assert sent[1] <= 1.05 * sent[0]
