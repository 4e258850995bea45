"""FlexAttention, cut by batch or by head. The user's score and mask functions still see global indices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.rules.attention import KERNEL, AttentionDims
from spmd_compiler.rules.notation import Dim, Rule, rule_for
from spmd_compiler.sharding.sizes import TensorType

flex = torch.ops.higher_order


def _rule(
    q: TensorType, k: TensorType, dims: Callable[[AttentionDims], tuple], extras: tuple, local: Any, products: int
) -> Rule:
    """The block mask is data, and is priced as a causal one."""
    block_mask, *captured = extras
    d = AttentionDims(q, k)
    operands, results = dims(d)
    operands += [d.query[:2] + [None] * (x.ndim - 2) for x in block_mask if isinstance(x, TensorType)]
    operands += [_whole(x) for group in captured for x in group if isinstance(x, TensorType)]
    traits: dict[str, Any] = KERNEL | {"passes": products * k.shape[2], "density": 0.5}
    return Rule(operands, results, even=True, local=local, chunked={"b", "g"}, whole={"r"}, **traits)


def _whole(x: TensorType) -> list[Dim]:
    return [None] * x.ndim


def _shifted(site: Site, function: Callable[..., Any], at: int, q: Tensor) -> Callable[..., Any]:
    """`function`, whose arguments `at` and `at + 1` are a batch and a head index, for indices within the shard."""
    offsets = [
        sum(site.mesh.coordinate[axis] * int(q.shape[d]) for axis in site.axes(label)) for d, label in enumerate("bg")
    ]
    return lambda *args: function(*args[:at], args[at] + offsets[0], args[at + 1] + offsets[1], *args[at + 2 :])


def _shifted_mask(site: Site, block_mask: tuple, q: Tensor) -> tuple:
    return *block_mask[:-1], _shifted(site, block_mask[-1], 0, q)


@rule_for(flex.flex_attention)
def _forward(q: Any, k: Any, v: Any, score: Any, block_mask: Any, scale: Any, options: Any, *captured: Any) -> Rule:
    def local(site: Site, q: Tensor, k: Tensor, v: Tensor, score: Any, block_mask: tuple, *rest: Any) -> Any:
        return site.op(q, k, v, _shifted(site, score, 1, q), _shifted_mask(site, block_mask, q), *rest)

    return _rule(
        q, k, lambda d: ([d.query, d.key, d.key], [d.query, d.rows, d.rows]), (block_mask, *captured), local, 2
    )


@rule_for(flex.flex_attention_backward)
def _backward(q: Any, k: Any, v: Any, out: Any, lse: Any, grad: Any, grad_lse: Any, *rest: Any) -> Rule:
    def dims(d: AttentionDims) -> tuple:
        gradients = [d.query] * bool(grad) + [d.rows] * bool(grad_lse)
        return [d.query, d.key, d.key, d.query, d.rows, *gradients], [d.query, d.key, d.key, None]

    def local(site: Site, q: Tensor, *args: Any) -> Any:
        score, joint, block_mask = args[6:9]
        shifted = _shifted(site, score, 1, q), _shifted(site, joint, 1, q), _shifted_mask(site, block_mask, q)
        return site.op(q, *args[:6], *shifted, *args[9:])

    return _rule(q, k, dims, (rest[2], *rest[5:]), local, 5)
