"""Tokens travel to their experts."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.base.profiles import PROFILES
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from tests.compare import check, spread, trainable
from tests.loops import loop_test
from tests.ranks import on_ranks
from tests.test_micro_batches import decoder, text, train

EXPERTS, WIDTH, HIDDEN = 4, 16, 8192


def mixture(x, chosen, up, down):
    experts, order = chosen.sort(stable=True)
    ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0).int()
    values, gates = F.grouped_mm(x[order], up.mT, offs=ends).chunk(2, -1)
    return F.grouped_mm(values * F.silu(gates), down.mT, offs=ends)[order.argsort()]


def arguments(chosen, batch, experts):
    weights = [(torch.randn(EXPERTS, *shape) / 30).requires_grad_() for shape in [(2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]]
    return [(trainable(len(chosen), WIDTH), *batch), (chosen, *batch), *((x, *experts) for x in weights)]


def dispatches(graphs):
    return [each for graph in graphs for each in graph.transfers if each.kind == "dispatch"]


@on_ranks(2)
def test_no_token_is_dropped_however_skewed_the_routing(mesh):
    compiled = torch.compile(mixture, backend="spmd", fullgraph=True)
    routings = [torch.randint(EXPERTS, (64,)), torch.full((64,), 3), torch.arange(64) // 63]
    reports = [check(mesh, mixture, *arguments(x, [Shard(0)], [Shard(0)]), compiled=compiled) for x in routings]
    assert len(dispatches(reports[0].graphs)) == 4 and reports[0].sent_bytes < 5 * 16 * WIDTH * 4
    assert not reports[1].graphs


@on_ranks(2, 2)
@pytest.mark.long
@pytest.mark.parametrize(
    ("batch", "experts"),
    [([Shard(0), Shard(0)], [Shard(1), Shard(0)]), ([Shard(0), Replicate()], [Shard(0), Shard(2)])],
    ids=["sharded over the rest", "beside tensor parallelism"],
)
def test_experts_cut_over_some_ranks(mesh, batch, experts):
    assert dispatches(check(mesh, mixture, *arguments(torch.randint(EXPERTS, (64,)), batch, experts)).graphs)


MODELS = {
    "mixtral": dict(num_local_experts=4, intermediate_size=8192),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8192, head_dim=8),
    "deepseek_v3": dict(
        **dict(n_routed_experts=4, num_experts_per_tok=2, n_group=2, topk_group=1, first_k_dense_replace=0),
        **dict(moe_intermediate_size=8192, q_lora_rank=8, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4),
        v_head_dim=8,
    ),
}


@loop_test(tolerance=1e-3)
@pytest.mark.parametrize(
    ("kind", "layers", "count"),
    [
        ("mixtral", 1, 2),
        pytest.param("qwen3_moe", 4, 1, marks=pytest.mark.long),
        pytest.param("deepseek_v3", 1, 1, marks=pytest.mark.long),
    ],
)
def test_hugging_face_mixtures_as_they_are(devices, kind, layers, count):
    model = devices.distribute(decoder(kind, layers, experts_implementation="grouped_mm", **MODELS[kind]))
    batches = [{name: devices.place(x) for name, x in text(4).items()} for _ in range(2)]
    with watching() as graphs:
        found = train(devices, model, lambda batch: model(**batch, use_cache=False).loss, batches, micro_batches=count)
    assert not devices.mesh or dispatches([report_on(each.program, "") for each in graphs])
    return found


def test_a_token_is_priced_for_its_own_expert_alone(fake_mesh):
    mesh, given = fake_mesh(dp=2), arguments(torch.randint(EXPERTS, (1024,)), [Shard(0)], [Shard(0)])
    with torch.no_grad():
        (report,) = spmd.explain(mixture, *(spread(x, mesh, *placements) for x, *placements in given)).graphs
    arithmetic = 2 * 512 * 3 * WIDTH * HIDDEN / PROFILES["cpu"].flops
    assert (
        arithmetic
        < sum(x.seconds for x in report.events if x.name in ("at_experts", "grouped_in_blocks"))
        < 1.6 * arithmetic
    )


def test_tokens_that_need_a_gradient_show_the_batch(fake_mesh):
    mesh, (tokens, _, *weights) = fake_mesh(dp=2), arguments(torch.empty(64), [Shard(0)], [Shard(0)])
    placed = [spread(x, mesh, *placements) for x, *placements in (tokens, *weights)]
    assert dispatches(spmd.explain(lambda x, *ws: mixture(x, x[:, :EXPERTS].argmax(1), *ws), *placed).graphs)
