import re
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn.attention.flex_attention import flex_attention

import spmd_compiler as spmd
from tests.compare import assert_close, spread
from tests.ranks import on_ranks


@on_ranks(2)
def test_a_step_is_explained_by_source_line_without_being_run(mesh):
    model = spmd.distribute(nn.Linear(16, 8, bias=False), mesh, {"*": Shard(0)})
    optimizer, before = torch.optim.SGD(model.parameters(), momentum=0.9), model.weight.full_tensor().detach()

    def step(batch):
        torch.linalg.qr(model(batch).t().tanh() @ batch).R.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    report = spmd.explain(torch.compile(step, backend="spmd"), spread(torch.randn(65536, 16), mesh, Shard(0)))
    text = str(report)
    assert re.search(r"batch +f32\[65536/dp, 16\]", text) and re.search(r"weight +f32\[8/dp, 16\]", text), text
    assert re.search(r"test_explain.py:\d+ +all_gather over dp +f32\[.*8/dp.*\] +mm +1 +256 B", text), text
    assert 256 < report.sent_bytes < 2048 and report.graphs[0].peak_bytes > 65536 * 16 * 2
    assert_close(model.weight, before)
    assert not any(optimizer.state.values()) and model.weight.grad is None


@on_ranks(2)
def test_graph_breaks_backward_and_fallbacks_are_reported(mesh):
    def program(x):
        y = x.softmax(0)
        torch._dynamo.graph_break()
        return torch.linalg.qr(y).Q

    x = spread(torch.randn(65536, 4, requires_grad=True), mesh, Shard(0))
    for _ in range(2):
        report = spmd.explain(program, x)
        assert [graph.title.split()[-3] for graph in report.graphs] == ["forward", "backward"] * 2
    assert re.search(r"no rule, so gathered.*\n +linalg_qr +test_explain.py:\d+", str(report)), report


@pytest.fixture(scope="module")
def page():
    """Of a model whose names are markup."""
    model = nn.Sequential(OrderedDict({"<b>bold<i>": nn.Linear(64, 256), "out": nn.Linear(256, 64)}))
    return spmd.plan(model, torch.ones(4096, 64), {"<u>dp": 2}, hardware="cpu").report.html()


def test_the_page_is_self_contained_and_names_stay_text(page):
    assert "&lt;b&gt;bold" in page and not re.search(r"<[bu]>|<script|src=|href=|url\(", page)


def test_the_time_of_flex_attention_grows_with_the_square_of_its_length(fake_mesh):
    def seconds(length):
        x = spread(torch.empty(2, 2, length, 32), mesh, Shard(0))
        return spmd.explain(lambda x: flex_attention(x, x, x), x).graphs[0].compute_seconds

    mesh = fake_mesh(dp=2)
    assert seconds(8192) == pytest.approx(4 * seconds(4096), rel=0.05)
