"""The ops that carry layouts through Dynamo and AOTAutograd. They name a `Placed` by its index in a table."""

from typing import Any

import torch

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.shards import shard_shape

FREE = -1  # in place of an index: the solver chooses

_table: list[Placed] = []

_library = torch.library.Library("spmd", "DEF")
_library.define("constrain(Tensor x, int placed, int grad_placed) -> Tensor")
_library.define("to_local(Tensor x, int placed, int grad_placed) -> Tensor")
_library.define("from_local(Tensor x, SymInt[] shape, int placed, int grad_placed) -> Tensor")
_library.define("reshard(Tensor x, int step) -> Tensor")  # `step` keeps different steps from looking alike
_library.define("random(Tensor seed, SymInt[] shape, str kind, ScalarType dtype) -> Tensor")
_library.define("suffix_sum(Tensor x, int dim) -> Tensor")
_library.define("grouped_in_blocks(str op, Tensor[] operands) -> Tensor[]")  # the offsets have a row for each block
# An expert dispatch. `axes` cut the batch, and `axis` also cuts the experts.
_library.define("routes(Tensor ends, int[] axes, int axis) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define(
    "send_rows(Tensor x, Tensor counts, Tensor order, SymInt rows, bool back, int[] axes, int axis) -> Tensor"
)
_library.define("at_experts(str op, Tensor[] operands, int[] blocks, bool transposed) -> Tensor[]")
_library.define("rows_like(Tensor row, Tensor order) -> Tensor")
_library.define("stack(Tensor[] alike) -> Tensor")
_library.define("unstack(Tensor x) -> Tensor[]")
_library.define("seam(Tensor x, str layer, bool enters) -> Tensor")  # at each end of a layer that stands for many
_library.define("stored(Tensor x, SymInt[] strides) -> Tensor")  # Inductor is not to fuse `x` into its readers
_library.define("pieces(Tensor(a) buffer, SymInt[] sizes) -> Tensor(a)[]")

constrain = torch.ops.spmd.constrain.default
to_local = torch.ops.spmd.to_local.default
from_local = torch.ops.spmd.from_local.default
reshard = torch.ops.spmd.reshard.default
random = torch.ops.spmd.random.default
suffix_sum = torch.ops.spmd.suffix_sum.default
grouped_in_blocks = torch.ops.spmd.grouped_in_blocks.default
routes = torch.ops.spmd.routes.default
send_rows = torch.ops.spmd.send_rows.default
at_experts = torch.ops.spmd.at_experts.default
rows_like = torch.ops.spmd.rows_like.default
stack = torch.ops.spmd.stack.default
unstack = torch.ops.spmd.unstack.default
seam = torch.ops.spmd.seam.default
stored = torch.ops.spmd.stored.default
# A split that Inductor cannot see through. Kernels then take a pointer to each piece and no offset, so the layers of a
# model share their kernels, and the fusion search does not pair up all the readers of a bucket.
pieces = torch.ops.spmd.pieces.default


def index_of(placed: Placed) -> int:
    # Meshes are compared by identity: an equal mesh of a later process group has other groups.
    for index, known in enumerate(_table):
        if known.mesh is placed.mesh and known.placements == placed.placements:
            return index
    _table.append(placed)
    return len(_table) - 1


def placed_at(index: int) -> Placed:
    return _table[index]


def _refuse_inside_control_flow(x: torch.Tensor, *_: Any) -> torch.Tensor:
    raise SpmdError("to_local, from_local and full_tensor cannot be used inside the branches of control-flow operators")


torch.library.register_fake(constrain, lambda x, *_: torch.empty_like(x))
torch.library.register_fake(reshard, lambda x, _: torch.empty_like(x))
torch.library.register_fake(stored, lambda x, strides: x.new_empty_strided(x.shape, strides))
torch.library.register_fake(suffix_sum, lambda x, _: x.new_empty(x.shape))
torch.library.register_fake(to_local, lambda x, placed, _: x.new_empty(shard_shape(x.shape, placed_at(placed))))
torch.library.register_fake(from_local, lambda x, shape, *_: x.new_empty(shape))
torch.library.register_fake(random, lambda seed, shape, kind, dtype: seed.new_empty(shape, dtype=dtype))
_library.impl("pieces", lambda buffer, sizes: buffer.split_with_sizes(sizes, -1), "CompositeExplicitAutograd")
_library.impl("stack", torch.stack, "CompositeExplicitAutograd")
_library.impl("unstack", lambda x: [each.clone() for each in x.unbind()], "CompositeExplicitAutograd")
_library.impl("seam", lambda x, *_: x.clone(), "CompositeExplicitAutograd")
for _device in ("CPU", "CUDA"):  # only the bodies of control-flow operators, which run whole, ever call these
    _library.impl("constrain", lambda x, *_: x.clone(), _device)
    _library.impl("to_local", _refuse_inside_control_flow, _device)
    _library.impl("from_local", _refuse_inside_control_flow, _device)


def _keep_for_backward(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.shape, ctx.arguments = inputs[0].shape, (inputs[-1], inputs[-2])


def _constrain_backward(ctx: Any, grad: torch.Tensor) -> tuple:
    return grad if ctx.arguments[0] == FREE else constrain(grad, *ctx.arguments), None, None


for _op, _backward in (
    (constrain, _constrain_backward),
    (seam, lambda ctx, grad: (seam(grad, ctx.arguments[1], not ctx.arguments[0]), None, None)),
    (to_local, lambda ctx, grad: (from_local(grad, ctx.shape, *ctx.arguments), None, None)),
    (from_local, lambda ctx, grad: (to_local(grad, *ctx.arguments), None, None, None)),
):
    torch.library.register_autograd(_op, _backward, setup_context=_keep_for_backward)
