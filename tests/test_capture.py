"""Dynamo's side: graph breaks, modules, guards, and leaving the rest of torch alone."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.ir.nodes import is_random
from tests.compare import assert_close, check, spread, trainable
from tests.ranks import on_ranks


def test_importing_the_package_patches_nothing_and_the_backend_needs_no_import():
    script = """
import torch, torch._dynamo.convert_frame as frames
stock = frames._compile
import spmd_compiler.backend
assert frames._compile is stock
assert torch.compile(lambda x: x + 1, backend="spmd_eager")(torch.ones(2)).tolist() == [2, 2]
assert frames._compile is not stock
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("version", ["2.15.1", "2.17.0a0+git1", "3.0.0"])
def test_an_untested_torch_is_refused(version):
    from spmd_compiler.capture.patches import check_version

    with pytest.raises(spmd.SpmdError, match=r"tested with torch 2\.16"):
        check_version(version)


@on_ranks(2)
def test_eager_dtensor_and_other_backends_are_untouched(mesh):
    def program(x, plain):
        return x + plain

    x, plain = spread(torch.randn(4), mesh, Shard(0)), torch.ones(4)
    assert_close(torch.compile(program, backend="spmd_eager")(x, plain), x.full_tensor() + 1)
    assert DTensor.__torch_function__ is torch._C._disabled_torch_function_impl
    for stock in (program, torch.compile(program, backend="aot_eager")):
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            stock(x, plain)


@on_ranks(3)
def test_graph_breaks(mesh):
    def program(x, weight):
        hidden = (x @ weight).tanh()
        torch._dynamo.graph_break()
        if hidden.sum() > 1e3:
            return hidden
        return hidden.softmax(0) * len(hidden.tolist())

    check(mesh, program, (trainable(7, 5), Shard(1)), (trainable(5, 4), Shard(0)), fullgraph=False)


@on_ranks(2)
def test_a_break_in_a_loop_leaves_no_op_to_stock_dtensor(mesh):
    def program(x, scale):
        for index in range(2):
            torch._dynamo.graph_break()
            x = F.scaled_dot_product_attention(x, x, x) + scale * index
            x[:, :, 1:3] = 0.5
        return x.flatten(1) * 2

    check(mesh, program, (trainable(1, 2, 5, 8), Shard(2)), torch.randn(8), fullgraph=False)


@on_ranks(2)
def test_a_module_that_another_backend_gave_up_on_is_one_graph(mesh):
    class Looping(torch.nn.Module):
        def forward(self, x):
            for _ in range(3):
                x = x.cumsum(0) * (2 if not isinstance(x, DTensor) and torch._dynamo.graph_break() else 1)
            return x

    torch.compile(Looping(), backend="eager")(torch.ones(3))
    assert len(check(mesh, Looping(), (torch.randn(5), Shard(0)), fullgraph=False).graphs) == 1


@on_ranks(2)
def test_modules_with_plain_buffers(mesh):
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6))

    reference, model = make(), spmd.distribute(make(), mesh, {"0.*": Shard(0)})
    model.compile(backend="spmd_eager")
    x = torch.randn(5, 4)
    assert_close(model(spread(x, mesh, Shard(0))), reference(x))
    assert not isinstance(model[1].running_mean, DTensor)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


@on_ranks(2)
def test_the_global_shape_and_the_placements_are_guarded(mesh):
    def program(x):
        return x * x.shape[0]

    compiled = torch.compile(program, backend="spmd_eager", dynamic=False)
    for size, placement in [(7, Shard(0)), (8, Shard(0)), (8, Shard(1)), (8, Partial()), (8, Replicate())]:
        assert check(mesh, program, (torch.randn(size, 2), placement), compiled=compiled).graphs
    assert not check(mesh, program, (torch.randn(7, 2), Shard(0)), compiled=compiled).graphs


@on_ranks(2)
def test_local_strides_need_not_match_the_global_ones(mesh):
    def program(x):
        return x.mul_(2).view(-1).sum()

    compiled, local = torch.compile(program, backend="spmd_eager"), torch.arange(6.0).view(3, 2).t()
    x = DTensor.from_local(local, mesh, [Shard(0)], shape=(4, 3), stride=(3, 1))
    assert_close(compiled(x), torch.tensor(60.0))
    assert_close(local, 2 * torch.arange(6.0).view(3, 2).t())


@on_ranks(2)
def test_past_the_recompile_limit_no_op_is_left_to_stock_dtensor(mesh):
    def program(x, plain, name):
        return (x + plain * len(name)).flatten().cumsum(0)

    compiled = torch.compile(program, backend="spmd_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for name in ("a", "bb", "ccc", "dddd"):
            check(mesh, program, (trainable(3, 5), Shard(1)), torch.randn(5), name, compiled=compiled)


def uses_every_patch(mesh):
    weight = torch.nn.Parameter(spread(torch.randn(4, 4), mesh, Shard(0)))
    optimizer = torch.optim.Adam([weight])
    logger = transformers.logging.get_logger("transformers.test")
    torch._dynamo.mark_static_address(weight, guard=True)

    def step(x):
        hidden = x @ weight
        logger.warning_once("as Hugging Face models do")
        assert isinstance(hidden, DTensor) and isinstance(weight, torch.nn.Parameter) and hasattr(hidden, "to_local")
        assert x.placements == (Shard(0),)
        again = DTensor.from_local(spmd.constrain(hidden, Shard(1)).to_local(), mesh, [Shard(1)])
        (again + torch.ones(4) + dtensor.ones(4, device_mesh=mesh)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return spmd.constrain(x * 2, Replicate())

    step = torch.compile(step, backend="spmd_eager", fullgraph=True, dynamic=False)
    with watching() as graphs:
        for rows, rate in [(7, 0.1), (7, 0.1), (7, 0.05), (7, 0.02), (8, 0.01)]:  # rank 0 holds 4 rows either way
            optimizer.param_groups[0]["lr"] = rate
            assert step(spread(torch.randn(rows, 4), mesh, Shard(0))).placements == (Replicate(),)
    assert len(graphs) == 2 and optimizer.state
    weight.grad = weight.detach().clone()
    assert torch.compile(lambda: optimizer.zero_grad() or weight.sum().backward(), backend="spmd_eager")() is None
    x = spread(torch.zeros(4, 6), mesh, Shard(1))
    torch.compile(lambda whole, row: whole + row.add_(1), backend="spmd_eager")(x, x[2])
    assert x.to_local()[:, 0].tolist() == [0, 0, 1, 0]
    x = spread(trainable(4), mesh, Shard(0))
    torch.compile(torch.sin, backend="spmd_eager")(x).full_tensor().sum().backward()
    uses_the_patches_for_autograd_state(mesh)
    uses_the_patches_for_repeats(mesh)


TRACED = []


def uses_the_patches_for_repeats(mesh):
    class Layer(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.scale = nn.Buffer(torch.tensor(value))

        def forward(self, x, logs):
            torch._dynamo.comptime.comptime(lambda _: TRACED.append(1))
            if logs:
                logged.append(1)
            return x.relu().abs() * self.scale

    layers, x = nn.ModuleList(Layer(value) for value in (2.0, 3.0)), spread(torch.ones(4), mesh, Shard(0))
    for logs in (False, True):
        TRACED.clear()
        logged = []
        with mock.patch("spmd_compiler.capture.layers.FEWEST_OPS", 1):
            y = torch.compile(lambda logs: layers[1](layers[0](x * 1, logs), logs), backend="spmd_eager")(logs)
        assert (y.to_local().tolist(), len(TRACED), len(logged)) == ([6, 6], 1 + logs, 2 * logs)


def uses_the_patches_for_autograd_state(mesh):
    def compiled(function, **settings):
        return torch.compile(function, backend="spmd_eager", **settings)

    def ones(**settings):
        return spread(torch.ones(4, **settings), mesh, Shard(0))

    def rebind(x, y):
        x.data = y * 2

    def retained(x):
        hidden = x * 2
        result = hidden * 3
        hidden.retain_grad()
        return hidden, result

    x = ones()
    compiled(rebind)(x, ones())
    assert x.to_local().tolist() == [2, 2]
    hidden, result = compiled(retained)(ones(requires_grad=True))
    result.backward(ones())
    assert hidden.grad.to_local().tolist() == [3, 3]
    x, region = ones(requires_grad=True), torch.compiler.nested_compile_region(lambda x: x * 2)
    compiled(lambda: region(region(x * 1)).sum().backward())()
    assert x.grad.to_local().tolist() == [4, 4]
    x = ones(requires_grad=True, dtype=torch.bfloat16)
    x.grad_dtype = torch.float32
    x.grad = ones()
    compiled(lambda: x.sum().backward(), fullgraph=True)()
    pending = ones().redistribute(placements=[Replicate()], async_op=True)
    assert isinstance(compiled(torch.sin)(pending), DTensor)

    double = compiled(lambda x: x * 2)
    with watching() as graphs, torch._functorch.config.patch(activation_memory_budget=0):
        for shard in (torch.ones(2, 2), torch.ones(2, 2).t()):
            double(DTensor.from_local(shard, mesh, [Shard(0)], shape=(4, 2), stride=(2, 1)))
        x = spread(trainable(2, 1, 4, 8), mesh, Shard(0))
        compiled(lambda x: x * torch.rand_like(x))(x).sum().backward()
    assert len(graphs) == 3 and not any(map(is_random, graphs[2].program.graph.nodes))


def test_each_patch_is_needed(fake_mesh):
    from spmd_compiler.capture.patches import PATCHES

    mesh = fake_mesh(dp=2)
    uses_every_patch(mesh)
    unneeded = []
    for name in list(PATCHES):
        torch.compiler.reset()
        with mock.patch.dict(PATCHES):
            del PATCHES[name]
            try:
                uses_every_patch(mesh)
            except Exception:
                continue
        unneeded.append(name)
    assert not unneeded


@pytest.mark.long
def test_a_second_process_reuses_the_graph_and_another_rank_does_not(tmp_path):
    script = """
import sys, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, init_device_mesh, ones
from torch.testing._internal.distributed.fake_pg import FakeStore
for rank in map(int, sys.argv[1]):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    x = ones(5, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    torch.compile(lambda x: x.softmax(0), backend="spmd")(x)
    print(torch._dynamo.utils.counters["aot_autograd"].pop("autograd_cache_hit", 0))
    dist.destroy_process_group()
    torch.compiler.reset()
"""
    environment = os.environ | {"TORCH_COMPILE_CACHE_KEY_TAG": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", script, each], env=environment) for each in ("0", "01")]
    assert b"".join(hits).split() == [b"0", b"1", b"0"]


@on_ranks(2)
def test_ops_that_dynamo_cannot_trace_run_on_whole_tensors(mesh):
    def program(x, y):
        return x * torch.allclose(x, y) + torch.equal(x, x) + float(x.sum()), *torch.broadcast_tensors(x[:1, :1], y)

    check(mesh, program, (torch.randn(5, 3), Shard(0)), (torch.randn(5, 3), Shard(1)), fullgraph=False)


@on_ranks(2)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_graph_break_inside_a_checkpoint(mesh, use_reentrant):
    def layer(x):
        x = x.softmax(0) * torch.arange(3)
        torch._dynamo.graph_break()
        return x.sin()

    def program(x):
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=use_reentrant)
        return x

    check(mesh, program, (trainable(5, 3), Shard(0)), fullgraph=False)


def test_no_patch_outlives_our_frames_in_dynamos_tables(fake_mesh):
    torch.compile(lambda x, k: x * k, backend="spmd_eager")(spread(torch.ones(4), fake_mesh(dp=2), Shard(0)), 2.0)
    methods = torch._dynamo.variables.builder.VariableBuilder._type_dispatch().values()
    assert all(method.__module__.startswith("torch.") for method in methods)
