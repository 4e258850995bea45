"""Higher-order ops, data-dependent shapes, random ops and odd dtypes."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from tests.compare import assert_close, check, full, spread, trainable
from tests.ranks import on_ranks, run


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.cumsum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].mean()


@on_ranks(2)
def test_autograd_function(mesh):
    check(mesh, lambda x: ScaledGradient.apply(x).sin(), (trainable(5, 3), Shard(0)))


@on_ranks(2)
@pytest.mark.parametrize("backend", ["spmd_eager", "spmd"])
def test_cond(mesh, backend):
    def program(x, weight):
        return torch.cond(x.sum() > 0, lambda x: (x @ weight).sin(), lambda x: x.softmax(0) @ weight, (x,))

    compiled = torch.compile(program, backend=backend, fullgraph=True)
    for sign in (1, -1):
        x = (torch.rand(5, 4) * sign).requires_grad_()
        check(mesh, program, (x, Shard(0)), (trainable(4, 3), Shard(1)), compiled=compiled)


@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_flex_attention(mesh, dim):
    slopes = torch.rand(4)
    mask = create_block_mask(lambda b, h, q, k: q + b >= k, 2, None, 16, 16, device="cpu")

    def program(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + slopes[h] * (q - k) / (b + 1), mask)

    report = check(mesh, program, *[(torch.randn(2, 4, 16, 16), Shard(dim)) for _ in range(3)])
    assert report.sent_bytes == 0 or dim == 2


@on_ranks(2)
def test_autocast(mesh):
    def program(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight).relu()

    check(mesh, program, (trainable(6, 8), Shard(0)), (trainable(4, 8), Shard(0)), tolerance=5e-2)


@on_ranks(3)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_data_dependent_shapes_and_values(mesh, fullgraph):
    def program(x, ids):
        kept = x[x[:, 0] > 0]
        return kept.softmax(1), x.nonzero(), ids.unique(), x * ids.max().item(), ids.repeat_interleave(ids)

    check(mesh, program, (trainable(7, 4), Shard(0)), (torch.randint(4, (8,)), Shard(0)), fullgraph=fullgraph)


@on_ranks(2)
def test_a_mask_on_uncut_dims_sends_nothing(mesh):
    assert check(mesh, lambda x, keep: x[keep] * 2, (trainable(6, 64), Shard(1)), torch.randn(6) > 0).sent_bytes == 0


@on_ranks(3)
@pytest.mark.parametrize("backend", ["spmd_eager", "spmd"])
def test_every_dtype_travels(mesh, backend):
    dtypes = [torch.bool, torch.int8, torch.int16, torch.bfloat16, torch.float64, torch.complex64]

    def program(x):
        return [spmd.constrain(spmd.constrain(x.to(dtype), Shard(1)), Replicate()) for dtype in dtypes]

    check(mesh, program, (torch.randn(5, 4).round(), Shard(0)), backend=backend)


@on_ranks(2)
def test_a_maximum_keeps_nan_and_an_index_out_of_range_fails_everywhere(mesh):
    check(mesh, lambda x: x.amax(0), (torch.tensor([[1.0, torch.nan], [torch.nan, 0.0]]).repeat(1, 4096), Shard(0)))
    table = spread(torch.randn(4096, 64), mesh, Shard(0))
    with pytest.raises(IndexError):
        torch.compile(F.embedding, backend="spmd_eager")(torch.tensor([4096]), table)


def draws(mesh, placement, backend):
    def program(x):
        counted = torch.multinomial(x.exp(), 2), torch.randint_like(x, 3, 9), torch.bernoulli(x + 0.5)
        return F.dropout(x + 1, 0.5), x + torch.randn(x.shape), torch.rand_like(x), x.clone().uniform_(2, 3), *counted

    torch.manual_seed(dist.get_rank())
    compiled = torch.compile(program, backend=backend, fullgraph=True)
    x = spread(torch.zeros(50, 40), mesh, *[placement] * mesh.ndim)
    return [[y.numpy() for y in full(compiled(x))] for _ in range(2)]


def test_random_values_depend_only_on_the_first_ranks_seed():
    first, second = expected = run((2,), draws, placement=Replicate(), backend="spmd_eager")[0]
    for shape, placement in [((2,), Shard(0)), ((3,), Shard(1)), ((2, 2), Shard(0))]:
        for actual in run(shape, draws, placement=placement, backend="spmd_eager"):
            torch.testing.assert_close(actual, expected)
    dropped, normal, uniform, shifted, _, integers, coins = first
    assert set(dropped.flat) == {0, 2} and set(integers.flat) == {3, 4, 5, 6, 7, 8} and (uniform != second[2]).all()
    assert [x.mean() for x in (dropped, normal, uniform, shifted, coins)] == pytest.approx(
        [1, 0, 0.5, 2.5, 0.5], abs=0.07
    )
    assert [normal.std(), uniform.std()] == pytest.approx([1, 12**-0.5], rel=0.05)


def test_random_values_under_inductor_do_not_depend_on_the_layout():
    cut, whole = (run((2,), draws, placement=each, backend="spmd") for each in (Shard(1), Replicate()))
    torch.testing.assert_close(cut, [whole[0]] * 2)


@on_ranks(2)
def test_each_rank_draws_only_its_shard(mesh):
    with watching() as graphs:
        torch.compile(lambda x: F.dropout(x, 0.5), backend="spmd_eager")(spread(torch.ones(64, 64), mesh, Shard(0)))
    values = [node.meta.get("val") for node in graphs[0].executable.pieces[0].graph.nodes]
    assert max(x.numel() for x in values if isinstance(x, torch.Tensor)) == 32 * 64
    assert report_on(graphs[0].program, "").sent_bytes == 8  # the seed


@on_ranks(2)
def test_fallback_random_equals_eager(mesh):
    torch.manual_seed(0)
    expected = F.dropout(torch.ones(5, 6), 0.5)
    torch.manual_seed(dist.get_rank())
    with torch._inductor.config.patch(fallback_random=True):
        actual = torch.compile(F.dropout, backend="spmd_eager")(spread(torch.ones(5, 6), mesh, Shard(1)), 0.5)
    assert_close(actual, expected)


@on_ranks(2)
def test_local_code_draws_from_its_own_generator(mesh):
    torch.manual_seed(dist.get_rank())
    noise = torch.compile(lambda: DTensor.from_local(torch.rand(4), mesh, [Shard(0)]), backend="spmd_eager")()
    assert noise.full_tensor().unique().numel() == 8


@on_ranks(2)
def test_foreach_ops_over_mixed_layouts(mesh):
    def program(a, b, c, scale):
        torch._foreach_mul_([a, b, c], scale)
        torch._foreach_addcdiv_([a, b], [a, b], [a.exp(), b.exp()], [0.5, 2.0])
        return torch._foreach_norm([a, b, c]), torch._foreach_maximum([a, c], 0.1), torch._foreach_pow(2.0, [b])

    arguments = (torch.randn(5, 3), Shard(0)), (torch.randn(4), Replicate()), (torch.randn(3), Partial())
    check(mesh, program, *arguments, torch.tensor(0.5))


@on_ranks(2)
def test_an_op_with_a_side_effect(mesh):
    check(mesh, lambda x: torch.linalg.cholesky(x @ x.mT + torch.eye(3)), (trainable(5, 3, 3), Shard(0)))


@on_ranks(2)
def test_function_transforms(mesh):
    check(mesh, torch.vmap(torch.func.grad(lambda row: row.softmax(0) @ row)), (torch.randn(5, 4), Shard(0)))


@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ops_whose_values_depend_on_strides(mesh, dim):
    def program(x):
        views = x[..., :3], x[..., 1:].mT, x[..., :3].contiguous(), x[:1, :, :3].expand(2, 3, 3)
        return *map(torch.linalg.det, views), (x * 2)[1:].as_strided((2, 2), (1, 2), 13) * 1

    check(mesh, program, (trainable(4, 3, 4), Shard(dim)), tolerance=1e-3)
