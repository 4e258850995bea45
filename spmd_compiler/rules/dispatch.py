"""The ops of an expert dispatch. Their tensors are [block, row, ...], with a block for each rank and micro-batch.

`blocks` factors their number: the ranks before the experts' axis, along it and after it, and the turns.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch._library.utils import lookup_op

from spmd_compiler.local import dispatch
from spmd_compiler.local.site import Site
from spmd_compiler.rules.experts import GROUPED, listed, token_dims
from spmd_compiler.rules.notation import Dim, Part, Rule, labels, rule_for
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.sizes import TensorType


@torch.library.register_fake(ops.routes)
def _(ends: Tensor, axes: list[int], axis: int) -> tuple[Tensor, ...]:
    """`ends` is [*blocks, expert]."""
    count, ranks, rows = math.prod(ends.shape[:-1]), ends.shape[1], dispatch.new_row_count()
    order, back = (ends.new_empty(count, rows, dtype=torch.int64) for _ in range(2))
    counts = torch.empty(count, 2, ranks, dtype=torch.int64, device="cpu")
    return counts, order, back, ends.new_empty(count, ends.shape[-1] // ranks)


@torch.library.register_fake(ops.send_rows)
def _(x: Tensor, counts: Tensor, order: Tensor, rows: Any, back: bool, axes: list[int], axis: int) -> Tensor:
    return x.new_empty(x.shape[0], rows if back else order.shape[1], *x.shape[2:])


torch.library.register_fake(ops.rows_like, lambda x, like: x.new_empty(*like.shape, *x.shape))


@rule_for(ops.rows_like)
def _rows_like(x: TensorType, like: TensorType) -> Rule:
    dims = labels(x.ndim)
    local = lambda site, x, like: x.expand(*like.shape, *x.shape)  # noqa: E731
    return Rule([dims, ["block", None]], [["block", None, *dims]], local=local)


def _of_one_block(operands: list[Any], tokens: dict[int, int], index: int, experts: Any) -> list[Any]:
    """The operands as the stock op takes them."""
    return [
        (x[index].T if tokens[at] else x[index]) if at in tokens else x[index] if at == 2 else experts(x)
        for at, x in enumerate(operands)
    ]


def _stock_rule(name: str, operands: list[Any], transposed: bool) -> Rule:
    matrix, ranks = TensorType((2, 2), torch.float32), operands[2].shape[1]
    second = matrix if transposed else matrix._replace(shape=(ranks, 2, 2))
    return GROUPED[name](matrix, second, TensorType((ranks,), torch.int32), *[matrix] * (len(operands) - 3))


@torch.library.register_fake(ops.at_experts)
def _(name: str, operands: list[Tensor], blocks: list[int], transposed: bool) -> list[Tensor]:
    rule, (count, rows, _) = _stock_rule(name, operands, transposed), operands[0].shape
    own = _of_one_block(operands, token_dims(rule.operands), 0, lambda x: x.chunk(blocks[1])[0])
    return [
        x.new_empty(count, rows, x.shape[1])
        if at in token_dims(rule.results)
        else x.new_empty(blocks[1] * x.shape[0], *x.shape[1:])
        for at, x in enumerate(listed(lookup_op(name)(*own)))
    ]


@rule_for(ops.at_experts)
def _at_experts(name: str, operands: list[TensorType], blocks: list[int], transposed: bool) -> Rule:
    """A block meets only the experts of its rank."""
    rule = _stock_rule(name, operands, transposed)
    tokens_in, tokens_out = token_dims(rule.operands), token_dims(rule.results)
    by_block = (Part("before", blocks[0]), Part("rank", blocks[1]), Part("after", blocks[2] * blocks[3]))
    by_expert = (Part("rank", blocks[1]), Part("own", operands[2].shape[1]))

    def relabelled(formula: str) -> list[Dim]:
        words = formula.split()
        if "ends!" in words:
            return [by_block, None]
        return [by_block, "t", *(x for x in words if x != "t")] if "t" in words else [by_expert, *words[1:]]

    def local(site: Site, name: str, operands: list[Tensor], *_: Any) -> list[Tensor]:
        before, ranks = (
            part.size // math.prod(site.mesh.ranks[a] for a in site.axes(str(part.label))) for part in by_block[:2]
        )
        places = list(itertools.product(range(before), range(ranks), range(operands[2].shape[0] // before // ranks)))
        found = [
            listed(lookup_op(name)(*_of_one_block(operands, tokens_in, index, lambda x: x.chunk(ranks)[rank])))  # noqa: B023
            for index, (_, rank, _) in enumerate(places)
        ]

        def joined(at: int, parts: tuple[Tensor, ...]) -> Tensor:
            if len(parts) == 1:
                return parts[0][None] if at in tokens_out else parts[0]
            by_rank = [[x for x, place in zip(parts, places, strict=True) if place[1] == r] for r in range(ranks)]
            return (
                torch.stack(parts) if at in tokens_out else torch.cat([functools.reduce(torch.add, x) for x in by_rank])
            )

        return list(itertools.starmap(joined, enumerate(zip(*found, strict=True))))

    formulas: dict[str, Any] = {side: list(map(relabelled, getattr(rule, side))) for side in ("operands", "results")}
    aligned = dict.fromkeys("mkn", 16)
    return dataclasses.replace(rule, local=local, whole={"own"}, chunked=(), aligned=aligned, **formulas)
