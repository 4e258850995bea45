"""Grouped matrix products, as mixtures of experts use them. Labels: tokens `t`, sorted by their group `g`.

`offsets` says where each group's tokens end. With the groups cut, a rank multiplies only the tokens of its own experts.
No shape depends on the routing, and the host never waits for it.
"""

from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import along
from spmd_compiler.rules.notation import NAMED_RULES, Rule, rule_for
from spmd_compiler.sizes import TensorType, is_static

aten = torch.ops.aten

_KERNEL: dict[str, Any] = {"contraction": True, "even": True, "exact_strides": True, "alignment": 16}
_BY_ROWS = "t k, g k n, ends! -> t n"


def _grouped(formula: str, offsets: TensorType) -> Rule | None:
    """The offsets are the third operand."""
    dims = Rule.parse(formula)
    tokens_in, tokens_out = (
        {index: words.index("t") for index, each in enumerate(side) if "t" in (words := str(each).split())}
        for side in (dims.operands, dims.results)
    )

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
        made, foreign = list(result) if isinstance(result, tuple) else [result], (rows < first) | (rows >= bounds[-1:])
        for index, dim in tokens_out.items():
            made[index] = _rows(made[index], dim, (rows - first).clamp(min=0)).masked_fill(along(foreign, dim, 2), 0)
        return tuple(made) if isinstance(result, tuple) else made[0]

    (groups,) = offsets.shape
    if not (is_static(groups) and groups):
        return None
    return Rule.parse(formula, local=local, density=1 / groups, chunked={"t", "g"}, **_KERNEL)


def _rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.movedim(dim, 0)[index].contiguous().movedim(0, dim)


@rule_for(aten._grouped_mm.default)
def _grouped_mm(a: TensorType, b: TensorType, offsets: Any = None, bias: Any = None, *_: Any, **__: Any) -> Rule | None:
    if bias:
        return None
    if a.ndim == 2:
        return _grouped(_BY_ROWS if b.ndim == 3 else "m t, t n, ends! -> g m n", offsets)
    return Rule.parse("g m k, g k n -> g m n" if b.ndim == 3 else "g! m k, k t!, ends! -> m t!", **_KERNEL)


# Hugging Face's stand-ins for that kernel, which it uses in every dtype but bfloat16.
NAMED_RULES["transformers::grouped_mm_fallback"] = lambda a, b, offsets: _grouped(_BY_ROWS, offsets)
NAMED_RULES["transformers::grouped_mm_fallback_backward"] = lambda a, b, offsets, grad: _grouped(
    "t k, g k n, ends!, t n -> t k, g k n", offsets
)
