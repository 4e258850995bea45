"""Forces every candidate of every rule, and compares it with the whole op."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from spmd_compiler.rules import masked
from spmd_compiler.rules.factoring import Factoring, LabelCut
from spmd_compiler.rules.notation import RULES
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import Symbols
from tests.compare import check, trainable
from tests.ranks import on_ranks
from tests.simulated import Traced

aten, prims = torch.ops.aten, torch.ops.prims
r = torch.randn


def h(*shape):
    return r(shape).bfloat16()


def ints(high, *shape):
    return torch.randint(high, shape)


def attention_calls():
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    hidden = torch.zeros(3, 1, 5, 7).masked_fill(r(3, 1, 5, 7) > 0, -torch.inf)
    hidden[0, 0, 1] = -torch.inf
    for heads, causal, mask in [(4, False, None), (2, True, None), (2, False, hidden), (1, False, r(5, 7))]:
        q, k, v = r(3, 4, 5, 8), r(3, heads, 7, 8), r(3, heads, 7, 8)
        yield forward, (q, k, v, 0.0, causal), {"attn_mask": mask}
        saved = forward(q, k, v, 0.0, causal, attn_mask=mask)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        yield backward, (r(3, 4, 5, 8), q, k, v, *saved, 0.0, causal), {"attn_mask": mask}

    q, k, v = r(2, 4, 6, 8), r(2, 2, 6, 8), r(2, 2, 6, 8)
    yield forward, (q, k, v, 0.0, True), {}
    yield backward, (r(2, 4, 6, 8), q, k, v, *forward(q, k, v, 0.0, True), 0.0, True), {}
    mask = [torch.arange(6)[:, None], ints(4, 2, 1, 1, 6), torch.tensor(0.0), torch.tensor(-torch.inf)]
    mask = mask, masked.encoded([(aten.ge.Tensor, [[0], [1]]), (aten.where.self, [[4], [2], [3]])]), None
    yield masked.masked_attention, (q, k, v, *mask), {}
    yield (
        masked.masked_attention_backward,
        (r(2, 4, 6, 8), q, k, v, *masked.masked_attention(q, k, v, *mask), *mask),
        {},
    )


def stacked_calls():
    yield ops.stack, ([r(4, 5), r(4, 5)],), {}
    yield ops.unstack, (r(2, 4, 5),), {}
    yield aten.addmm.default, (r(4, 6), r(4, 5), r(5, 6)), {"beta": 2}
    yield aten.baddbmm.default, (r(3, 4, 6), r(3, 4, 5), r(3, 5, 6)), {"alpha": 2}


def convolution_calls():
    for x, weight, settings in [
        (r(3, 4, 9, 8), r(5, 4, 3, 2), ([1, 2], [1, 0], [1, 1], False, [0, 0], 1)),
        (r(2, 6, 11), r(12, 2, 3), ([3], [2], [2], False, [0], 3)),
        (r(2, 3, 10), r(4, 3, 1), ([3], [0], [1], False, [0], 1)),
        (r(3, 4, 5), r(4, 3, 2), ([2], [1], [1], True, [1], 2)),
    ]:
        y = aten.convolution(x, weight, None, *settings)
        yield aten.convolution.default, (x, weight, r(y.shape[1]), *settings), {}
        yield aten.convolution_backward.default, (r(y.shape), x, weight, None, *settings, [True, True, False]), {}


def image_calls():
    """Pools, pads and upsampling in 1 to 3 dims, with the arguments that autograd gives their backward ops."""
    calls = []

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in RULES and any(word in op.name() for word in ("pool", "pad1", "pad2", "upsample")):
                calls.append((op, args, kwargs or {}))
            return op(*args, **(kwargs or {}))

    for dims, smooth in [(1, ["linear"]), (2, ["bilinear", "bicubic"]), (3, ["trilinear"])]:
        x = trainable(3, 5, *[5] * dims)
        with Recording():
            results = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", *smooth)]
            results += [F.pad(x, [1, 2] * dims, mode) for mode in ("reflect", "replicate")]
            for name in ("avg", "max", "adaptive_avg", "adaptive_max") if dims > 1 else ():
                results.append(getattr(F, f"{name}_pool{dims}d")(x, 2))
            if dims == 2:
                results += [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 2, 0, 2, True)]
                results += [F.avg_pool2d(x, 3, 2, 1, ceil, pad) for ceil in (False, True) for pad in (False, True)]
                results += [F.avg_pool2d(x, 2, None, 0, True), F.avg_pool2d(x, 2, 1, divisor_override=3)]
            torch.autograd.grad(results, x, [r(y.shape) for y in results])
    return calls


def calls():
    torch.manual_seed(0)
    x, y, z, ties = r(6, 5), r(6, 5), r(4, 12, 5), ints(3, 7, 6).float()
    ties[2, 3], ties[:, 0] = torch.nan, -torch.inf
    rows, square, whole, pool = ints(6, 7), r(3, 5, 5), ints(9, 6, 5) + 1, ([2, 2], [2, 2], [0, 0], [1, 1])
    offsets, complex_x = torch.tensor([5, 5, 19, 32], dtype=torch.int32), torch.complex(x, y)
    definite = (r(4, 3, 1) * r(4, 1, 3)).mT.square().sum(1).diag_embed() + torch.eye(3) + 0.1
    cpu = {"device": torch.device("cpu")}
    table = {
        "add.Tensor sub.Tensor mul.Tensor div.Tensor": [(x, y), (x, r(5)), (x, r(6, 1)), (x, 2.0), (x, 0)],
        "mul.Scalar div.Scalar fill.Scalar": [(x, 2.0)],
        "fill.Tensor": [(x, r(()))],
        "floor_divide.default remainder.Tensor fmod.Tensor prims.div prims.fmod prims.remainder": [(whole * 7, whole)],
        "div.Tensor_mode": [(whole * 7, whole, {"rounding_mode": "floor"})],
        "remainder.Scalar_Tensor": [(7, whole)],
        "complex.default polar.default copy.default maximum.default": [(x, y)],
        "log_sigmoid_backward.default": [(x, y, aten.log_sigmoid_forward(y)[1])],
        "hardtanh_backward.default": [(x, y, -1, 1)],
        "where.self": [(x > 0, x, r(5))],
        "alias clone detach neg lift_fresh_copy _neg_view prims.view_of frexp.Tensor prims.frexp prims.sin": [(x,)],
        "_conj _conj_physical view_as_real": [(complex_x,)],
        "view_as_complex": [(r(6, 5, 2),)],
        "prims.convert_element_type": [(x, torch.float64), (x, torch.int32), (x, torch.bool), (x, torch.bfloat16)],
        "_to_copy": [(x, {"dtype": torch.float64})],
        "view.dtype": [(x, torch.int32), (x, torch.uint8)],
        "view _unsafe_view reshape": [
            (z, [48, 5]),
            (z, [4, 3, 4, 5]),
            (z, [6, -1]),
            (r(5, 7), [35]),
            (r(7, 1, 4), [7, 2, 2]),
        ],
        "permute": [(z, [2, 0, -2])],
        "unsqueeze": [(x, 1), (x, -1)],
        "squeeze.default": [(r(2, 1, 3),)],
        "squeeze.dim": [(r(2, 1, 3), 0), (r(2, 1, 3), 1)],
        "squeeze.dims": [(r(2, 1, 3), [0, 1])],
        "expand": [(r(6, 1), [4, -1, 5])],
        "repeat": [(x, [2, 3, 1]), (r(1, 5), [4, 2])],
        "diagonal": [(square, 1, 1, 2)],
        "diagonal_scatter": [(square, r(3, 4), 1, 1, 2)],
        "unfold": [(z, 1, 3, 2)],
        "full": [([6, 5], 2.0, cpu)],
        "prims.iota": [(7, {"start": 3, "step": 2, "dtype": torch.int64, "requires_grad": False} | cpu)],
        "mm": [(x, r(5, 7))],
        "_int_mm": [(whole.to(torch.int8), whole.t().to(torch.int8).contiguous())],
        "bmm": [(z, r(4, 5, 3))],
        "dot": [(r(7), r(7))],
        "_grouped_mm": [
            (h(32, 16), h(4, 16, 16), offsets),
            (h(32, 16).t(), h(32, 16), offsets),
            (h(2, 8, 16), h(2, 16, 16)),
        ],
        "sum.default prod.default max.default min.default": [(x,), (whole % 2 + 1,), (ties,)],
        "sum.dim_IntList amax amin": [(z, [0, 2]), (z, [-2], True), (ties, [0]), (x > 0, [1])],
        "prims.sum": [(z, [1])],
        "prod.dim_int argmax argmin max.dim min.dim": [(ties, 0), (ties, -1, True), (whole % 2 + 1, 1)],
        "any.default": [(x > 2,)],
        "any.dim": [(x > 1, 0)],
        "any.dims": [(z > 2, [0, 2])],
        "topk": [(z, 3, 1), (r(7, 2), 5, 0, False), (torch.randperm(14).view(2, 7), 7)],
        "cumsum cumprod logcumsumexp cummax cummin sort.default median.dim nanmedian.dim": [(x, 0), (x, -1)],
        "mode": [(x, 1)],
        "sort.stable": [(ties, {"stable": True, "dim": 0})],
        "cholesky_inverse linalg_matrix_exp linalg_cholesky_ex linalg_inv_ex linalg_qr geqrf": [(definite,)],
        "_linalg_eigh _linalg_svd linalg_lu_factor_ex": [(definite,)],
        "cholesky_solve": [(definite, definite.flip(0))],
        "linalg_solve_triangular": [(definite, r(4, 3, 2), {"upper": True})],
        "grid_sampler_2d_backward": [(r(3, 2, 4, 4), r(3, 2, 5, 5), r(3, 4, 4, 2), 0, 0, False, [True, True])],
        "kthvalue": [(z, 2, 1)],
        "_fft_r2c": [(z, [1], 0, True)],
        "_fft_c2c": [(complex_x, [0], 0, True)],
        "_fft_c2r": [(complex_x, [1], 0, 8)],
        "slice.Tensor": [(z, 1, 4, 8), (z, 1, 1, -2), (z, 1, 2, 11, 3), (z, 1, 7, 8), (z, 1), (z, 0, -9, 99)],
        "slice_scatter": [
            (z, r(4, 4, 5), 1, 4, 8),
            (z, r(4, 7, 5), 1, 3, 10),
            (z, r(4, 1, 5), 1, 7, 8),
            (x, r(3, 5), 0, 0, 6, 2),
        ],
        "cat": [([x, y, x],), ([x, r(1, 5), r(4, 5)],), ([x, r(6, 2)], -1), ([r(1, 3), r(1, 3)],)],
        "constant_pad_nd": [(x, [1, 2, -1, 3], 0.5), (x, [0, 0, 2, -5]), (r(1, 4), [0, 0, 2, 1])],
        "roll": [(x, [1], [0]), (x, [-7], [1])],
        "prims.rev": [(x, [0, 1])],
        "embedding": [(r(7, 4), ints(7, 3, 5))],
        "index.Tensor _unsafe_index.Tensor": [
            (x, [rows - 3]),
            (z, [ints(4, 3, 1), None, ints(5, 5)]),
            (z, [None, ints(12, 5), ints(5, 5)]),
        ],
        "index_put _unsafe_index_put": [
            (x, [rows], r(7, 5), True),
            (x, [rows], r(5), True),
            (x, [torch.tensor([5, 0, -3])], r(3, 1)),
            (z, [torch.tensor([3, 0, 1]), None, torch.tensor([4, 4, 0])], r(3, 12)),
            (z, [r(4, 12) > 0], r(5)),
        ],
        "gather": [(x, 1, ints(5, 6, 3)), (x, 0, ints(6, 7, 4))],
        "scatter.src scatter_add": [(x, 1, r(6, 5).argsort(1)[:, :3], r(6, 3)), (x, 0, y.argsort(0)[:4], y)],
        "scatter.value": [(x, 1, ints(5, 6, 2), 1.5)],
        "scatter.reduce": [(x, 1, ints(5, 6, 2), y, {"reduce": "add"})],
        "scatter.value_reduce": [(x, 1, ints(5, 6, 2), 2.0, {"reduce": "multiply"})],
        "scatter_reduce.two": [(x, 0, ints(6, 7, 5), r(7, 5), "mean", {"include_self": False})],
        "select.int": [(z, 1, -2), (z, 0, 1)],
        "select_scatter": [(z, r(4, 5), 1, -2)],
        "prims._low_memory_max_pool_with_offsets": [(r(3, 5, 4, 7), *pool, ceil) for ceil in (False, True)],
        "prims._low_memory_max_pool_offsets_to_indices": [
            (ints(4, 3, 5, 2, 2).to(torch.int8), pool[0], [4, 4], *pool[1:])
        ],
    }
    for names, samples in table.items():
        for name in names.split():
            namespace, name = (prims, name[6:]) if name.startswith("prims.") else (aten, name)
            packet, _, overload = name.partition(".")
            for sample in samples:
                args, kwargs = (sample[:-1], sample[-1]) if isinstance(sample[-1], dict) else (sample, {})
                yield getattr(getattr(namespace, packet), overload or "default"), args, kwargs
    yield aten.index.Tensor, (z, [r(4, 12) > 0]), {}
    yield ops.seam, (z, "layer", True), {}
    in_blocks = torch.tensor([[8, 8, 16, 16], [0, 8, 8, 16]], dtype=torch.int32)
    for pair in [(h(32, 16), h(4, 16, 16)), (h(32, 16).t(), h(32, 16))]:
        yield ops.grouped_in_blocks, ("aten::_grouped_mm", [*pair, in_blocks]), {}
    yield from (*attention_calls(), *stacked_calls(), *convolution_calls(), *image_calls())


@torch.library.impl("spmd::grouped_in_blocks", "CPU")
def grouped_in_blocks_on_one_device(name, operands):
    a, b, offsets = operands
    if b.ndim == 3:
        return [torch.cat([aten._grouped_mm(x, b, ends) for x, ends in zip(a.chunk(2), offsets, strict=True)])]
    return [sum(map(aten._grouped_mm, a.chunk(2, 1), b.chunk(2), offsets, strict=True))]


CALLS = list(calls())
CUDA_ATTENTION = [op for op in RULES if "scaled_dot_product" in op.name() and "cpu" not in op.name()]


@pytest.mark.parametrize(("op", "args", "kwargs"), CALLS, ids=[str(op) for op, _, _ in CALLS])
def test_every_candidate(op, args, kwargs):
    assert spmd.check_rule(op, *args, **kwargs) > 0


def test_every_rule_is_covered():
    tested_in_programs = {aten.empty.memory_format, aten.empty_strided.default, ops.random, ops.suffix_sum}
    tested_in_programs |= {ops.rows_like, ops.at_experts}
    built_in = {
        op for op in RULES if op.namespace in ("aten", "prims", "spmd") and torch._C._dispatch_has_kernel(op.name())
    }
    untested = built_in - {op for op, _, _ in CALLS} - tested_in_programs - set(CUDA_ATTENTION)
    assert not untested


@pytest.mark.parametrize("op", CUDA_ATTENTION, ids=str)
def test_cuda_attention_rules_give_the_shapes_of_the_kernels(op):
    """Without a GPU only shapes can be checked: the kernel on shards must return shards."""
    forward = getattr(aten, op.overloadpacket.__name__.removesuffix("_backward")).default

    def call(batch, heads):
        q, k, v = (torch.empty(batch, heads, 32, 64, dtype=torch.bfloat16, device="meta") for _ in range(3))
        bias = q.new_empty(batch, heads, 32, 32)
        args = (q, k, v) if "flash" in op.name() else (q, k, v, bias, True)
        out, lse, *rest = results = forward(*args)
        if op is not forward:
            if "efficient" in op.name():
                args = (out, q, k, v, bias, out, lse, *rest, 0.0, [True] * 4)
            elif "flash" in op.name():
                args = (out, q, k, v, out, lse, *rest[:4], 0.0, False, *rest[4:6])
            else:
                args = (out, q, k, v, out, lse, *rest[4:6], bias, *rest[:4], 0.0, False)
            results = op(*args)
        return torch.utils._pytree.tree_map_only(torch.Tensor, Symbols().type_of, (args, tuple(results)))

    def tensors(args, results):
        return [x for x in args if hasattr(x, "shape")], [x if hasattr(x, "shape") else None for x in results]

    from spmd_compiler.sharding.layout import local_shape

    with FakeTensorMode():
        args, results = call(4, 6)
        factoring = Factoring(RULES[op](*args), *tensors(args, results))
        for label, sizes in [("b", (2, 6)), ("g", (4, 3))]:
            option, (operands, made) = factoring.option(LabelCut(label), 2), tensors(*call(*sizes))
            for x, state, shard in zip(
                factoring.tensors, option.operands + option.results, operands + made, strict=True
            ):
                assert x is None or local_shape(x.shape, (state,), (2,)) == shard.shape


def test_a_transformer_block_with_every_rule_forced():
    def block(tokens, table, gain, fused):
        x = F.layer_norm(F.embedding(tokens, table), (8,), gain)
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in F.linear(x, fused).chunk(3, -1))
        x = F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return F.cross_entropy(F.linear(x, table).flatten(0, 1), tokens.flatten(), label_smoothing=0.1)

    seen = {}
    Traced(block, [ints(7, 3, 5), trainable(7, 8), trainable(8), trainable(24, 8)]).force_rules(seen, meshes=[(2,)])
    assert sum(seen.values()) > 100


@torch.library.custom_op("tests::scaled_rows", mutates_args=())
def scaled_rows(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x.softmax(1) * scale[:, None]


scaled_rows.register_fake(lambda x, scale: torch.empty_like(x))


def test_the_checker_names_the_wrong_candidate():
    spmd.register_rule(scaled_rows, "m n, m -> m n")
    with pytest.raises(spmd.SpmdError, match=r"tests.scaled_rows.* wrong for f32\[4, 6/m0\], f32\[4\] ->"):
        spmd.check_rule(scaled_rows, r(4, 6), r(4))
    spmd.register_rule(scaled_rows, "m n!, m -> m n!", linear=(1,))
    assert spmd.check_rule(scaled_rows, r(4, 6), r(4)) > 0


@on_ranks(2)
def test_a_custom_op_is_gathered_until_it_has_a_rule(mesh):
    arguments = (r(5, 6), Shard(0)), (r(5), Shard(0))
    (graph,) = check(mesh, lambda x, scale: scaled_rows(x, scale), *arguments).graphs
    assert [op for op, _ in graph.fallbacks] == ["scaled_rows"]
    spmd.register_rule(scaled_rows, "m n!, m -> m n!")
    assert check(mesh, lambda x, scale: scaled_rows(x, scale), *arguments).sent_bytes == 0
