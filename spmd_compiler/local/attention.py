"""Calls the fused attention kernels, which take the same tensors in different orders, on blocks of queries and keys."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmd_compiler.local.tile import pad_dim

aten = torch.ops.aten

BIAS_ALIGNMENT = 8  # elements
ROWS_ALIGNMENT = 32
# The kernels that want a bias whose strides are multiples of the first, and a logsumexp padded to the second.
ALIGN_BIAS = {
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
}


def call_kernel(op: Any, given: dict[str, Any]) -> Any:
    """With those of the named arguments that it takes."""
    given = given | {"max_q": given["query"].shape[2], "max_k": given["key"].shape[2]}
    if op in ALIGN_BIAS and given.get("attn_bias") is not None:
        given["attn_bias"] = _aligned(given["attn_bias"])
    by_keyword = {x.name: given[x.name] for x in op._schema.arguments if x.kwarg_only and x.name in given}
    return op(*(given.get(x.name, x.default_value) for x in op._schema.arguments if not x.kwarg_only), **by_keyword)


def _aligned(bias: Tensor) -> Tensor:
    """With rows that start on boundaries, as torch pads them before the call. A shard has lost that padding."""
    length = bias.shape[-1]
    if statically_known_true(length % BIAS_ALIGNMENT == 0) and statically_known_true(bias.stride(-1) == 1):
        return bias
    distinct = bias
    for dim, stride in enumerate(bias.stride()[:-1]):
        if statically_known_true(stride == 0):
            distinct = distinct.narrow(dim, 0, 1)
    padded = F.pad(distinct, (0, BIAS_ALIGNMENT - length % BIAS_ALIGNMENT)).contiguous()
    return padded[..., :length].expand(bias.shape)


def as_kernel_has_it(op: Any, logsumexp: Tensor) -> Tensor:
    """From a value for each query."""
    if op in ALIGN_BIAS and (spare := -logsumexp.shape[2] % ROWS_ALIGNMENT):
        return pad_dim(logsumexp, 2, 0, spare, torch.inf)
    return logsumexp.contiguous()[..., None] if "cudnn" in op.name() else logsumexp.contiguous()


def by_query(logsumexp: Tensor, query: Tensor) -> Tensor:
    return logsumexp.flatten(2).narrow(2, 0, query.shape[2])


def results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, heads, length = q.shape[:3]
    out = q.new_empty(rows, length, heads, v.shape[3]).transpose(1, 2)
    return out, q.new_empty(rows, heads, length, dtype=torch.promote_types(q.dtype, torch.float32))


def _block(q: Tensor, k: Tensor, v: Tensor, rows: slice, keys: slice, bias: Tensor | None) -> dict[str, Any]:
    return {"query": q[:, :, rows], "key": k[:, :, keys], "value": v[:, :, keys], "attn_mask": bias, "attn_bias": bias}


def forward(
    op: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: slice,
    keys: slice,
    scale: Any,
    is_causal: bool = False,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = _block(q, k, v, rows, keys, bias) | {"scale": scale, "is_causal": is_causal, "compute_log_sumexp": True}
    out, logsumexp, *_ = call_kernel(op, given)
    return out, by_query(logsumexp, given["query"])


@dataclasses.dataclass
class Gradients:
    """Adds up those of blocks, given the result and the logsumexp over all keys."""

    op: Any
    scale: Any
    seeds: Sequence[Tensor]  # without dropout no kernel reads them
    grad: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    logsumexp: Tensor

    def __post_init__(self) -> None:
        self.sums = [torch.zeros_like(x, dtype=self.logsumexp.dtype) for x in (self.q, self.k, self.v)]

    def add(self, rows: slice, keys: slice, is_causal: bool = False, bias: Tensor | None = None) -> None:
        given = _block(self.q, self.k, self.v, rows, keys, bias) | dict.fromkeys(
            ("grad_out", "grad_out_"), self.grad[:, :, rows]
        )
        given |= {"out": self.out[:, :, rows], "logsumexp": as_kernel_has_it(self.op, self.logsumexp[:, :, rows])}
        given |= {
            "scale": self.scale,
            "is_causal": is_causal,
            "dropout_p": 0.0,
            "grad_input_mask": [True, True, True, False],
        }
        made = call_kernel(self.op, given | dict(zip(("philox_seed", "philox_offset"), self.seeds, strict=False)))
        for total, term, span in zip(self.sums, made, (rows, keys, keys), strict=False):
            total[:, :, span] += term

    def totals(self) -> tuple[Tensor, ...]:
        return tuple(total.to(self.q.dtype) for total in self.sums)


def register(
    library: torch.library.Library, name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> None:
    """An op that takes the query, the key and the value first, and its backward, which takes a gradient before them."""
    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"spmd::{name}", results)
    torch.library.register_fake(f"spmd::{name}_backward", lambda grad, *xs: tuple(map(torch.empty_like, xs[:3])))
