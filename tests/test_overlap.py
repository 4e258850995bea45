"""Communication is hidden behind compute, and the values stay those of one device."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spmd_compiler as spmd
from spmd_compiler.base.profiles import PROFILES, Link
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.ir.nodes import is_heavy, join_chunks, start_bucket
from spmd_compiler.passes import outline
from tests.loops import follow_one_device
from tests.ranks import on_ranks
from tests.simulated import Traced
from tests.test_repeats import Stack

R = Replicate()
LINK = Link(1e-6, 2e7)
# Toy sizes are then worth cutting and hiding, as real ones are on a cluster.
SLOW = dataclasses.replace(PROFILES["cpu"], flops=4e7, inside_node=LINK, interference=0)


def layers(x, *weights, between=lambda h: F.rms_norm(h, h.shape[-1:])):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + F.linear(F.silu(F.linear(between(x), up)), down)
    return x


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 96), nn.Linear(96, 12)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def inputs(rows, depth=3):
    shapes = [(*rows, 12), *[(96, 12), (12, 96)] * depth]
    return [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]


def megatron(x, depth=3):
    return [x, *[Shard(0), Shard(1)] * depth]


def hidden_share(program):
    report = report_on(program, "")
    return 1 - report.exposed_seconds / report.communication_seconds


def products_during_each_collective(program):
    nodes = list(program.graph.nodes)
    starts = program.graph.find_nodes(op="call_function", target=start_bucket)
    return [sum(map(is_heavy, nodes[nodes.index(start) : nodes.index(min(start.users))])) for start in sorted(starts)]


@pytest.mark.parametrize("x", [R, Shard(0), Shard(1)])
@pytest.mark.parametrize("rows", [(4, 6), (1, 24), (3, 8)])
def test_tensor_parallel_collectives_hide_behind_chunks_and_weight_gradients(rows, x):
    program = Traced(layers, inputs(rows)).check((2,), list(zip(megatron(x))), profile=SLOW)
    assert program.graph.find_nodes(op="call_function", target=join_chunks)
    assert hidden_share(program) > 0.5


@pytest.mark.parametrize("mesh", [(2, 2), (3, 2), (2, 3)])
@pytest.mark.parametrize("rows", [(8, 6), (5, 12)])
def test_chunks_of_a_batch_that_is_also_cut(mesh, rows):
    placements = list(zip([Shard(0), *[R] * 6], megatron(Shard(1)), strict=True))
    Traced(layers, inputs(rows)).check(mesh, placements, profile=SLOW)


@pytest.mark.parametrize(
    "between",
    [lambda h: h - h.mean((0, 1)), lambda h: h.cumsum(0), lambda h: h + h.flip(0), lambda h: h * h.transpose(0, 1)],
)
def test_rows_that_need_each_other(between):
    traced = Traced(lambda *each: layers(*each, between=between), inputs((4, 4)))
    traced.check((2,), list(zip(megatron(R))), profile=SLOW)


def test_a_link_without_latency():
    profile = dataclasses.replace(SLOW, inside_node=Link(0, 2e7))
    Traced(layers, inputs((64, 8), 2)).check((2,), [(Shard(0),)] * 5, profile=profile)


def test_small_collectives_are_not_cut():
    program = Traced(layers, inputs((4, 6))).plan((2,), list(zip(megatron(R))))
    assert not program.graph.find_nodes(op="call_function", target=join_chunks)


@pytest.mark.parametrize("weights", [R, Shard(0)])
def test_weights_and_gradients_travel_while_other_layers_compute(weights, monkeypatch):
    monkeypatch.setattr(outline, "SMALLEST_TOTAL_SAVING", 1 << 30)
    program = Traced(layers, inputs((64, 8), 6)).check((2,), list(zip([Shard(0), *[weights] * 12])), profile=SLOW)
    counts = products_during_each_collective(program)
    assert len(counts) > 6 and all(counts[1:-1]) and hidden_share(program) > 0.7


def test_compute_that_shares_its_cores_with_the_transfers_hides_nothing():
    profile = dataclasses.replace(SLOW, interference=1)
    program = Traced(layers, inputs((4, 6))).plan((2,), list(zip(megatron(R))), profile=profile)
    assert hidden_share(program) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("rows", "budget", "is_cut"), [(4096, 1 << 20, False), (2, 1 << 20, True), (4096, 1000, True)])
def test_the_update_stays_replicated_if_backward_can_hide_all_bytes_and_the_state_is_small(
    fake_mesh, rows, budget, is_cut
):
    mesh = fake_mesh(dp=2)
    model = spmd.distribute(torch.nn.Linear(256, 256), mesh, {})
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile = dataclasses.replace(PROFILES["cpu"], inside_node=LINK, keep_gathered_bytes=budget)
    x = distribute_tensor(torch.ones(rows * 2, 256), mesh, [Shard(0)])
    torch.compile(step, backend="spmd_eager", options={"profile": profile})(x)
    assert optimizer.state[model.weight]["exp_avg"].placements[0].is_shard() == is_cut


@on_ranks(2)
def test_inductor_keeps_a_product_between_the_waits_for_two_chunks(mesh):
    x, *weights = (each.detach() for each in inputs((4, 6), depth=2))
    placed = [distribute_tensor(each, mesh, [p]) for each, p in zip([x, *weights], megatron(R, 2), strict=True)]
    result, (code,) = run_and_get_code(torch.compile(layers, backend="spmd", options={"profile": SLOW}), *placed)
    torch.testing.assert_close(result.full_tensor(), layers(x, *weights))
    calls = re.findall(r"^ +(?:\w+ = )?\S*(all_to_all_single|wait_tensor|mm)\S*\(", code, re.MULTILINE)
    assert calls[calls.index("wait_tensor") :][:4] == ["wait_tensor", "mm", "mm", "wait_tensor"]


@on_ranks(2)
def test_a_deep_tensor_parallel_step_in_chunks_and_pieces(mesh):
    def loop(devices):
        model = Stack(Wide, depth=5)
        rules = {"*.up.weight": Shard(0), "*.up.bias": Shard(0), "*.down.weight": Shard(1)}
        optimizer = torch.optim.AdamW(devices.distribute(model, rules).parameters(), lr=0.01)

        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        compiled = devices.compile(step, options={"profile": SLOW})
        return [compiled(devices.place(torch.randn(4, 6, 12), R)) for _ in range(2)], model.state_dict()

    with watching() as graphs:
        follow_one_device(loop, mesh, tolerance=1e-3)
    ((_, program, executable),) = graphs
    assert executable.driver and program.graph.find_nodes(op="call_function", target=join_chunks)
