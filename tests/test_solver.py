"""The solver against exact answers, and the plans that it must find."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard

from spmd_compiler.base.profiles import PROFILES, Link
from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.passes import propagate as propagate_pass
from spmd_compiler.sharding.layout import SUM, Cut, Pending, describe, is_valid, make_cut
from spmd_compiler.sharding.routes import route
from spmd_compiler.sharding.sizes import TensorType
from spmd_compiler.solver import elimination
from spmd_compiler.solver.elimination import Problem, minimise
from tests.compare import trainable
from tests.oracle import optimum
from tests.simulated import Traced

R = Replicate()


@pytest.mark.parametrize("seed", range(10))
def test_elimination_is_exact_on_narrow_graphs(seed):
    draw, values, problem = random.Random(seed), np.random.default_rng(seed), Problem()
    for variable in range(30):
        problem.add_variable(values.random(draw.randint(1, 4)))
        for other in draw.sample(range(max(variable - 5, 0), variable), min(variable, 2)):
            problem.add_edge(variable, other, values.random((len(problem.unary[variable]), len(problem.unary[other]))))
    assert problem.cost(minimise(problem)) == pytest.approx(optimum(problem), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_holding_variables_improves_on_split_tables(seed, monkeypatch):
    draw, values, problem = random.Random(seed), np.random.default_rng(seed), Problem()
    for variable in range(24):
        problem.add_variable(values.random(3))
        for other in draw.sample(range(variable), min(variable, 3)):
            problem.add_edge(variable, other, values.random((3, 3)))
    improved = problem.cost(minimise(problem, 81))
    monkeypatch.setattr(elimination, "IMPROVEMENTS", 0)
    assert improved <= min(problem.cost(minimise(problem, 81)) + 1e-9, 1.05 * optimum(problem))


def test_alike_layers_get_one_plan():
    def deep(x, *weights):
        for up, down in itertools.batched(weights, 2, strict=True):
            x = x + F.linear(F.silu(F.linear(F.rms_norm(x, x.shape[-1:]), up)), down)
        return x

    program = Traced(deep, [torch.randn(shape) for shape in [(64, 256), *[(512, 256), (256, 512)] * 12]]).plan(
        (2,), [(Shard(0),)] * 25
    )
    products = program.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert len(products) == 24 and len({node.meta["strategy"] for node in products}) == 2


@pytest.mark.parametrize(("length", "density"), [(128, 1), (1024, 9 / 16)])
def test_causal_attention_is_priced_by_its_tiles_and_at_its_own_rate(length, density):
    traced = Traced(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), [torch.empty(2, 4, length, 64)])
    profile = dataclasses.replace(PROFILES["cpu"], memory_bandwidth=1e30, attention_efficiency=0.5)
    seconds = report_on(traced.plan((2,), [(Shard(0),)], profile=profile), "").compute_seconds
    assert seconds == pytest.approx(2 * 2 * 4 * length**2 * 64 * density / (0.5 * profile.flops))


def block(x, gain, q, k, v, o, up, down):
    h = F.rms_norm(x, x.shape[-1:], gain)
    heads = (F.linear(h, weight).unflatten(-1, (8, -1)).transpose(1, 2) for weight in (q, k, v))
    x = x + F.linear(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2), o)
    return x + F.linear(F.gelu(F.linear(x, up)), down)


def traced_block():
    shapes = [(8, 64, 256), (256,), *[(256, 256)] * 4, (1024, 256), (256, 1024)]
    return Traced(block, [(torch.randn(shape) / 16).requires_grad_() for shape in shapes])


transformer = pytest.fixture(traced_block, scope="module", name="transformer")

DATA = [Shard(0), *[R] * 7]
FULLY_SHARDED = [Shard(0)] * 8
MEGATRON = [R, R, Shard(0), Shard(0), Shard(0), Shard(1), Shard(0), Shard(1)]
LAYOUTS = [[DATA], [FULLY_SHARDED], [MEGATRON], [DATA, MEGATRON]]


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_each_axis_of_a_transformer_is_solved_within_one_percent(transformer, layouts, monkeypatch):
    ratios = []

    def compared(problem, largest_table):
        choice = minimise(problem, largest_table)
        ratios.append(problem.cost(choice) / optimum(problem))
        return choice

    monkeypatch.setitem(vars(propagate_pass), "minimise", compared)
    transformer.plan((2,) * len(layouts), list(zip(*layouts, strict=True)))
    assert ratios and max(ratios) < 1.01


def transfers(program):
    report = report_on(program, "")
    return len(report.collectives), sorted({transfer.kind for transfer in report.transfers})


@pytest.mark.parametrize("profile", ["cpu", "h100"])
def test_data_parallel_gradients_share_a_bucket_unless_compute_pays_for_another(transformer, profile):
    program = transformer.check((2,), list(zip(DATA)), 1e-3, profile=profile)
    paid_for = report_on(program, "").compute_seconds // cost_model(program).pace(0)
    assert transfers(program)[0] <= min(2 + paid_for, 3)
    unhurried = dataclasses.replace(PROFILES["cpu"], inside_node=Link(0.01, 1e9))
    assert transfers(transformer.plan((2,), list(zip(DATA)), profile=unhurried))[0] <= 1


def test_tensor_parallel_reduces_twice_each_way_and_gathers_no_weight(transformer):
    report = report_on(transformer.check((2,), list(zip(MEGATRON)), 1e-3), "")
    assert report.sent_bytes <= 4.01 * 8 * 64 * 256 * 4 and len(report.collectives) <= 6


def test_full_buckets_are_split_and_gathers_start_ahead(transformer):
    program = transformer.plan((2,), list(zip(FULLY_SHARDED)), bucket_bytes=1 << 18)
    names = [node.name.rstrip("_0123456789") for node in program.graph.nodes if node.op == "call_function"]
    assert names[: names.index("mm")].count("bucket") == 2 and transfers(program)[0] > 6


LITTLE_TRAFFIC = {
    "softmax": lambda x: x.log_softmax(0),
    "norm": lambda x: F.layer_norm(x.t(), x.shape[:1]),
    "loss": lambda x: F.cross_entropy(x.t(), torch.arange(8)),
    "top-k": lambda x: (*x.topk(3, 0), x.argmin(0), x.argmax()),
    "scan": lambda x: x.cumsum(0),
    "shift": lambda x: (x.roll(2, 0), F.pad(x, (0, 0, 1, 1)), x[1:-1], torch.cat([x[:1], x])),
    "convolution": lambda x: F.conv1d(x.t()[None], torch.ones(3, 8, 5), stride=2, padding=2),
    "pooling": lambda x: (F.max_pool2d(x[None], 3, 2, 1), F.avg_pool2d(x[None], 3, 1, 1)),
    "lookup": lambda x: (x[torch.tensor([0, 9000])], x.gather(0, torch.full((2, 8), 77))),
    "write": lambda x: x.index_add(0, torch.tensor([0, 9000]), torch.ones(2, 8)),
    "reshape": lambda x: x.flatten().sin(),
    "attention": lambda x: F.scaled_dot_product_attention(torch.ones(1, 1, 2, 8), x[None, None], x[None, None]),
}


@pytest.mark.parametrize("name", LITTLE_TRAFFIC)
def test_ops_over_a_cut_dim_send_little(name):
    x = trainable(200_003, 8)
    program = Traced(LITTLE_TRAFFIC[name], [x]).check((3,), [(Shard(0),)], 2e-3)
    assert report_on(program, "").sent_bytes < 2000


def test_with_fewer_key_heads_than_ranks_the_queries_stay_put():
    q, k = trainable(1, 16, 256, 32), trainable(1, 2, 4, 32)
    traced = Traced(lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), [q, k])
    assert report_on(traced.check((4,), [(Shard(1),), (R,)], 1e-3), "").sent_bytes < 4000


states = st.one_of(
    st.sampled_from([None, SUM, Pending("max")]),
    st.builds(make_cut, st.integers(0, 1), st.sampled_from([1, 2]), st.sampled_from([2, 3]), st.just(2)),
)
layouts = st.tuples(states, states, states).filter(is_valid)


@settings(derandomize=True, database=None, deadline=None)
@given(layouts, layouts)
def test_a_route_leads_through_valid_layouts_to_its_target(source, target):
    steps = route((12, 12), source, target)
    assert [source, *(step.target for step in steps)] == [*(step.source for step in steps), target]
    assert len(steps) <= 6 and all(is_valid(step.target) for step in steps)


def test_layouts_print_their_factors():
    layout = (Cut(0, 1, 5), Cut(1, 3, 2), SUM)
    assert describe(TensorType((5, 24), torch.bfloat16), layout, ("a", "b", "c"), (2, 2, 2)) == "bf16[5/a, 3*8/b] +c"
