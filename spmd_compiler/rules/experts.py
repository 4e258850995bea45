"""Grouped matrix products, as mixtures of experts use them. Labels: tokens `t`, sorted by their group `g`.

`offsets` says where each group's tokens end. With the groups cut, a rank multiplies only the tokens of its own experts.
No shape depends on the routing, and the host never waits for it.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch._library.utils import lookup_op

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import along
from spmd_compiler.rules.notation import NAMED_RULES, Dims, Part, Rule, rule_for
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import TensorType, floor_div, is_static

aten = torch.ops.aten

_KERNEL: dict[str, Any] = {"contraction": True, "even": True, "exact_strides": True}
_KERNEL["aligned"] = dict.fromkeys("tmkn", 16)
_BY_ROWS = "t k, g k n, ends! -> t n"


def _grouped(formula: str, offsets: TensorType) -> Rule | None:
    """The offsets are the third operand."""
    dims = Rule.parse(formula)
    tokens_in, tokens_out = token_dims(dims.operands), token_dims(dims.results)

    def local(site: Site, *args: Any, **kwargs: Any) -> Any:
        operands, ends, coordinate = list(args), args[2], site.mesh.coordinate
        count = args[0].shape[tokens_in[0]]
        for axis in site.axes("t"):
            ends = (ends - count * coordinate[axis]).clamp(0, count)
        if not site.axes("g"):
            return site.op(*args[:2], ends, *args[3:], **kwargs)
        (axis,) = site.axes("g")
        own = len(ends) // site.mesh.ranks[axis]
        bounds = torch.cat([ends.new_zeros(1), ends]).narrow(0, own * coordinate[axis], own + 1)
        rows, first, operands[2] = torch.arange(count, device=ends.device), bounds[:1], bounds[1:] - bounds[:1]
        for index, dim in tokens_in.items():
            operands[index] = _rows(operands[index], dim, (rows + first).clamp(max=count - 1))
        result = site.op(*operands, **kwargs)
        made, foreign = listed(result), (rows < first) | (rows >= bounds[-1:])
        for index, dim in tokens_out.items():
            made[index] = _rows(made[index], dim, (rows - first).clamp(min=0)).masked_fill(along(foreign, dim, 2), 0)
        return tuple(made) if isinstance(result, tuple) else made[0]

    (groups,) = offsets.shape
    if not (is_static(groups) and groups):
        return None
    return Rule.parse(formula, local=local, density=1 / groups, chunked={"t", "g"}, **_KERNEL)


def token_dims(tensors: Any) -> dict[int, int]:
    return {index: words.index("t") for index, each in enumerate(tensors) if "t" in (words := each.split())}


def _rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.movedim(dim, 0)[index].contiguous().movedim(0, dim)


def _grouped_mm(a: TensorType, b: TensorType, offsets: Any = None, bias: Any = None, *_: Any, **__: Any) -> Rule | None:
    if bias:
        return None
    if a.ndim == 2:
        return _grouped(_BY_ROWS if b.ndim == 3 else "m t, t n, ends! -> g m n", offsets)
    return Rule.parse("g m k, g k n -> g m n" if b.ndim == 3 else "g! m k, k t!, ends! -> m t!", **_KERNEL)


GROUPED: dict[str, Any] = {
    "aten::_grouped_mm": _grouped_mm,
    # Hugging Face's stand-ins for that kernel, which it uses in every dtype but bfloat16.
    "transformers::grouped_mm_fallback": lambda a, b, offsets: _grouped(_BY_ROWS, offsets),
    "transformers::grouped_mm_fallback_backward": lambda a, b, offsets, grad: _grouped(
        "t k, g k n, ends!, t n -> t k, g k n", offsets
    ),
}
NAMED_RULES.update(GROUPED)


def listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


@torch.library.register_fake(ops.grouped_in_blocks)
def _(name: str, operands: list[Tensor]) -> list[Tensor]:
    return listed(lookup_op(name)(*operands[:2], operands[2][0], *operands[3:]))


@rule_for(ops.grouped_in_blocks)
def _grouped_in_blocks(name: str, operands: list[TensorType]) -> Rule:
    """The tokens are sorted within each of several equal blocks, and can be cut only between blocks."""
    blocks, groups = operands[2].shape
    rule = GROUPED[name](*operands[:2], operands[2]._replace(shape=(groups,)), *operands[3:])
    tokens_in, tokens_out = token_dims(rule.operands), token_dims(rule.results)
    tokens = (Part("block", blocks), Part(None, floor_div(operands[0].shape[tokens_in[0]], blocks)))

    def relabelled(formula: str) -> Dims:
        return ["block", None] if "ends!" in formula else [tokens if word == "t" else word for word in formula.split()]

    def local(site: Site, name: str, operands: list[Tensor]) -> list[Tensor]:
        site, count, found = dataclasses.replace(site, op=lookup_op(name)), len(operands[2]), []
        for block in range(count):
            own = [*operands[:2], operands[2][block], *operands[3:]]
            for index, dim in tokens_in.items():
                own[index] = own[index].unflatten(dim, (count, -1)).select(dim, block)
            found.append(listed(rule.local(site, *own)))
        return [
            torch.cat(parts, tokens_out[index]) if index in tokens_out else functools.reduce(torch.add, parts)
            for index, parts in enumerate(zip(*found, strict=True))
        ]

    formulas = {side: list(map(relabelled, getattr(rule, side))) for side in ("operands", "results")}
    return dataclasses.replace(rule, local=local, **formulas)
