"""The CUDA path, through Inductor and Triton's interpreter, on two ranks that each have a stand-in for a GPU."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler import compiler
from spmd_compiler.compiler import watching
from spmd_compiler.ir.nodes import is_heavy
from spmd_compiler.ir.notes import strategy_of
from spmd_compiler.local import noise
from tests import test_dispatch
from tests.compare import full, spread, trainable
from tests.test_optimizers import NAMES as OPTIMIZERS
from tools.gpu_stand_in import cubins, log, sweeps
from tools.gpu_stand_in.ranks import Gpus
from tools.gpu_stand_in.training import KERNELS, MUON_TOLERANCE, PROFILE, Training

SHARDED = {"*": Shard(0)}
MEGATRON = {"[qkv].weight": Shard(0), "o.weight": Shard(1)}


@pytest.fixture(scope="module")
def gpus():
    with Gpus(2) as pair:
        yield pair


def on_gpus(body):
    @functools.wraps(body)
    def test(gpus, **kwargs):
        gpus.run(body, **kwargs)

    mesh, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([mesh.replace(name="gpus"), *others])
    return test


class Attention(nn.Module):
    """Four query heads of size 8."""

    def __init__(self, key_heads=4, bias_shape=None):
        super().__init__()
        self.q, self.o = (nn.Linear(32, 32, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(32, 8 * key_heads, bias=False) for _ in range(2))
        self.bias = bias_shape and nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        is_grouped = k.shape[1] != q.shape[1]
        mixed = F.scaled_dot_product_attention(q, k, v, self.bias, is_causal=self.bias is None, enable_gqa=is_grouped)
        return (self.o(mixed.transpose(1, 2).flatten(2)) - x).square().sum(-1).mean()


class Network(nn.Sequential):
    def __init__(self, layers, width, bias=False):
        super().__init__(*(nn.Linear(width, width, bias=bias) for _ in range(layers)))

    def forward(self, x):
        for layer in self:
            x = x + layer(x).tanh()
        return x.square().mean()


def adamw(parameters):
    return [torch.optim.AdamW(parameters, lr=0.01)]


def assert_close(actual, expected):
    torch.testing.assert_close(full(actual), expected, rtol=1e-4, atol=1e-4, check_device=False)


def collectives(entries):
    return {each.op for each in entries.only(log.Start)}


def ran(entries, name):
    return any(name in kernel.name for kernel in entries.only(log.Kernel))


@on_gpus
def test_the_stand_in_notices_what_a_gpu_would(mesh):
    x = torch.arange(5.0, device="cuda")
    with log.recording() as entries:
        x.sum().item(), x.nonzero(), x.cpu(), torch.ones(2).cuda(), x.to("cpu", non_blocking=True)
    assert len(entries.only(log.Stall)) == 4
    with pytest.raises(RuntimeError, match="on the host"):
        x + torch.ones(5)

    functional = torch.ops._c10d_functional
    start = functools.partial(functional.all_gather_into_tensor, x, 2, mesh.get_group().group_name)
    with log.recording() as entries:
        assert (pending := start()).cpu().isnan().all()
        assert functional.wait_tensor(pending).tolist() == 2 * x.tolist()
    assert [each.size for each in entries.exposed()] == [40]
    pending = start()
    x += 1
    with pytest.raises(RuntimeError, match="written before its wait"):
        functional.wait_tensor(pending)

    double = torch.compile(lambda x: 2 * x)
    double(nn.Parameter(x[:4], requires_grad=False))
    with pytest.raises(RuntimeError, match="misaligned address"):  # stock Inductor trusts a parameter to stay aligned
        double(nn.Parameter(x[1:], requires_grad=False))


@on_gpus
def test_fully_sharded_attention_under_autocast(mesh):
    """The second kernel finds the first one's step in the cache, and must not take it."""
    model, batch = Attention(key_heads=2), {"x": torch.randn(32, 13, 32)}
    for kernel in ("flash", "cudnn"):
        torch.compiler.reset()
        entries = Training(model, batch, SHARDED, autocast=True, kernel=kernel).check(mesh)
        assert ran(entries, f"{kernel}_attention_backward")
        assert collectives(entries) >= {"all_gather_into_tensor", "reduce_scatter_tensor"}


@on_gpus
@pytest.mark.parametrize(
    ("kernel", "settings"), [("flash", {"key_heads": 2}), ("efficient", {"bias_shape": (4, 13, 13)})]
)
def test_tensor_parallel_attention_under_autocast(mesh, kernel, settings):
    model, batch = Attention(**settings), {"x": torch.randn(4, 13, 32)}
    entries = Training(model, batch, MEGATRON, cuts_batch=False, autocast=True, kernel=kernel).check(mesh)
    assert ran(entries, f"{kernel}_attention_backward") and "all_reduce" in collectives(entries)


@on_gpus
@pytest.mark.parametrize(
    ("backend", "placement", "bias_rows"),
    [("spmd", Shard(1), 2), ("spmd", Shard(0), 1), ("spmd", Replicate(), 2), ("spmd_eager", Shard(1), 1)],
    ids=str,
)
def test_efficient_attention_gets_an_aligned_bias(mesh, backend, placement, bias_rows):
    def attend(q, bias):
        return F.scaled_dot_product_attention(q, q, q, bias).square().sum()

    q, bias = trainable(2, 4, 5, 8), trainable(bias_rows, 4, 5, 5)
    placed = spread(q, mesh, placement), spread(bias, mesh, Replicate() if placement.is_shard(0) else placement)
    with log.recording() as entries:
        torch.compile(attend, backend=backend, options={"profile": PROFILE})(*placed).backward()
    attend(q, bias).backward()
    assert_close([x.grad for x in placed], [q.grad, bias.grad])
    assert ran(entries, "efficient_attention_backward")


@on_gpus
@pytest.mark.parametrize(
    ("name", "layout"), [("llama", "tensor parallel"), ("gpt2", "fully sharded"), ("vit", "fully sharded")]
)
def test_a_hugging_face_step_stays_on_the_device(mesh, name, layout):
    entries = sweeps.train_model(mesh, name, layout, sweeps.Settings("spmd_eager", autocast=True))
    assert ran(entries, "attention_backward") and entries.only(log.Start)


@on_gpus
def test_an_outlined_step_hides_its_collectives_and_takes_parts_of_buckets_at_any_address(mesh):
    """Shards of 7 and 7 x 13 elements leave the next part of a bucket off a 16-byte boundary."""
    bucket_bytes = 700
    training = Training(Network(16, 13, bias=True), {"x": torch.randn(768, 13)}, SHARDED, optimizers=adamw)
    training.options = {"bucket_bytes": bucket_bytes}
    with compiler.watching() as graphs:
        entries = training.check(mesh)
    assert [bool(graph.executable.driver) for graph in graphs] == [True]

    large = [each for each in entries.only(log.Start) if each.size >= bucket_bytes]
    assert {each.op for each in large} == {"all_gather_into_tensor", "reduce_scatter_tensor"}
    exposed = [each for each in entries.exposed() if each.size >= bucket_bytes]
    assert exposed == large[:1], exposed  # no product can run before the first weights have come


@on_gpus
@pytest.mark.parametrize(
    ("names", "tolerance"),
    [([name for name in OPTIMIZERS if name != "Muon"], None), (["Muon"], MUON_TOLERANCE)],
    ids=["others", "Muon"],
)
def test_every_optimizer_stays_in_the_graph_and_on_the_device(mesh, names, tolerance):
    def one_for_each_layer(parameters):
        return [getattr(torch.optim, name)([x], lr=0.01) for name, x in zip(names, parameters, strict=True)]

    model, batch = Network(len(names), 4), {"x": torch.randn(8, 4)}
    Training(model, batch, SHARDED, optimizers=one_for_each_layer, tolerance=tolerance).check(mesh)


@on_gpus
def test_an_adam_step_is_replayed_from_a_cuda_graph_as_its_rate_falls(mesh):
    training = Training(Network(1, 6), {"x": torch.randn(4, 6)}, SHARDED, optimizers=adamw, steps=4)
    training.options = torch._inductor.list_mode_options("reduce-overhead")
    entries = training.check(mesh)
    assert entries.replayed, "Inductor skips CUDA graphs"
    first = entries.index(entries.replayed[0])  # before it, inputs are copied in and compared between the ranks
    assert entries[first:] == entries.replayed and not log.Log(entries[:first]).sources()


@on_gpus
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inputs_that_are_not_aligned(mesh, mode):
    def update(weight, scale, count):
        weight.mul_(scale)
        count.add_(1)

    compiled = torch.compile(torch.no_grad(update), backend="spmd", mode=mode)
    expected = [torch.arange(8.0) for _ in range(3)]
    buffers = [each.cuda() for each in expected]
    for offset in (0, 0, 0, 1, 0, 2):
        update(*(each[offset : offset + 4] for each in expected))
        *shards, count = (each[offset : offset + 4] for each in buffers)
        compiled(*(nn.Parameter(DTensor.from_local(x, mesh, [Shard(0)])) for x in shards), count)
        assert_close(buffers, expected)


@on_gpus
def test_dropout_does_not_depend_on_the_layout(mesh):
    compiled, masks = torch.compile(lambda x: F.dropout(x, 0.25), backend="spmd"), []
    for placement in (Shard(0), Shard(1)):
        x = spread(torch.full((63, 63), 3.0, requires_grad=True), mesh, placement)
        compiled(x)
        torch.manual_seed(torch.distributed.get_rank())
        with log.recording() as entries:
            dropped = compiled(x)
            dropped.backward(x.detach())
        masks.append(full(dropped).cpu() != 0)
        assert_close([dropped, x.grad], [4.0 * masks[-1]] * 2)
        assert not entries.only(log.Stall), entries.only(log.Stall)
    assert torch.equal(*masks) and len(masks[0].unique(dim=0)) == 63
    assert masks[0].float().mean().item() == pytest.approx(0.75, abs=0.03)


@on_gpus
def test_random_values_do_not_repeat_after_32_bits(mesh):
    def corner(seed):
        positions = [torch.arange(count, device=seed.device) for count in (3, 8)]
        return noise.draw(seed, (3, 1 << 32), positions, "uniform", torch.float32)

    drawn = torch.compile(corner)(torch.tensor(5, device="cuda")).cpu()
    assert torch.equal(drawn, corner(torch.tensor(5))) and len(drawn.unique()) == 24


@on_gpus
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_host_never_waits_for_a_batch_or_for_the_comparison_of_the_ranks(mesh, device):
    step = torch.compile(lambda x, y, scale: (x + y) * scale, backend="spmd")
    rows, scale = torch.ones(2, 3, device=device), torch.ones(3, device="cuda")

    def run(rows, scale):
        return step(*(spmd.shard_batch(rows, mesh, [Replicate()]) for _ in range(2)), scale)

    run(rows, scale)
    with log.recording() as entries:
        results = [run(rows, scale) for _ in range(2)]
    assert not entries.only(log.Stall), entries.only(log.Stall)
    assert_close(results, [torch.full((2, 3), 2.0)] * 2)

    rank = torch.distributed.get_rank()
    for name, arguments in {"argument scale": (rows, scale + rank), "rows of batch": (rows + rank, scale)}.items():
        with pytest.raises(spmd.SpmdError, match=f"disagree on the {name}"):
            run(*arguments)
            run(rows, scale)


def sources_of_a_step(mesh):
    return Training(Network(1, 6), {"x": torch.randn(4, 6)}, SHARDED, autocast=True).check(mesh).sources()


def test_the_kernels_of_a_step_compile_for_an_h100(gpus):
    sources, _ = gpus.run(sources_of_a_step)
    binaries = cubins.compile_all(sources)
    assert len(binaries) == len(sources) > 1 and all(each.startswith(b"\x7fELF") for each in binaries)


@on_gpus
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn", "masked"])
def test_attention_on_a_cut_sequence(mesh, kernel):
    length = 2048 if kernel == "masked" else 512

    def attend(q, k):
        at = torch.arange(length, device=q.device)
        mask = (at[:, None] >= at) & (at[:, None] < at + 300) if kernel == "masked" else None
        return F.scaled_dot_product_attention(q, k, k.flip(3), mask, is_causal=mask is None)

    operands = [torch.randn(1, 1, length, 8).bfloat16() for _ in range(2)]
    placed, plain = [spread(x.requires_grad_(), mesh, Shard(2)) for x in operands], [x.float() for x in operands]
    with watching() as graphs, torch.nn.attention.sdpa_kernel(KERNELS.get(kernel, KERNELS["efficient"])):
        out = torch.compile(attend, backend="spmd_eager", options={"profile": PROFILE})(*placed)
        out.backward(out.detach())
    (expected := attend(*plain)).backward(expected.detach())
    for x, y in zip(full([out, *(x.grad for x in placed)]), [expected, *(x.grad for x in operands)], strict=True):
        assert (x.cpu() - y).float().norm() < 0.02 * y.float().norm()
    (node,) = [node for node in graphs[0].program.graph.nodes if is_heavy(node)]
    assert strategy_of(node).options[0].cut.label == "m"


@on_gpus
def test_tokens_travel_to_their_experts(mesh):
    with log.recording() as entries:
        given = test_dispatch.arguments(torch.randint(4, (64,)), [Shard(0)], [Shard(0)])
        placed = [spread(x, mesh, *placements) for x, *placements in given]
        step = torch.compile(test_dispatch.mixture, backend="spmd_eager", options={"profile": PROFILE})
        (out := step(*placed)).backward(out.detach())
    (expected := test_dispatch.mixture(*(x for x, *_ in given))).backward(expected.detach())
    assert_close([out, placed[0].grad, placed[2].grad], [expected, given[0][0].grad, given[2][0].grad])
    assert sum(each.op == "alltoall_base" for each in entries.only(log.Start)) == 4
