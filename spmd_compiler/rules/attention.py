"""The fused attention kernels.

Labels: batch `b`, key head `g`, query head within its group `r`, queries `m` and keys `n`. With fewer key heads than
ranks, a cut of the query heads `h` lies in neither `g` nor `r`. Each rank then picks the key heads that it needs.
With the queries cut, a rank has all the keys, and causal attention runs in blocks.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local import causal
from spmd_compiler.local.attention import ALIGN_BIAS, ROWS_ALIGNMENT, as_kernel_has_it, by_query, call_kernel
from spmd_compiler.local.site import Site
from spmd_compiler.local.tile import Tile
from spmd_compiler.rules.notation import Dim, Part, Rule, rule_for
from spmd_compiler.sharding.sizes import TensorType, divides, floor_div, is_static

aten = torch.ops.aten

KERNEL: dict[str, Any] = {"contraction": True, "exact_strides": True, "attends": True}
TILE = 128  # positions. A causal kernel computes the tiles on the diagonal whole.


# They are tagged as random for their dropout, which capture takes out of them.
NEVER_DRAW = {
    getattr(aten, f"_scaled_dot_product_{kernel}{end}").default
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    for end in ("", "_backward")
}


class AttentionDims:
    def __init__(self, query: TensorType, key: TensorType, m: str | None = None, n: str | None = None) -> None:
        self.group = floor_div(query.shape[1], key.shape[1])
        self.heads = (Part("g", key.shape[1]), Part("r", self.group))
        self.query: list[Dim] = ["b", self.heads, m, None]
        self.key: list[Dim] = ["b", "g", n, None]
        self.rows = self.query[:3]  # a value per query, such as the logsumexp
        self.scores = [*self.rows, n]

    def rule(self, operands: list, results: list, local: Callable[..., Any] | None = None, **traits: Any) -> Rule:
        """The operands start with the query, or with a gradient and then the query."""
        at = operands.index(self.key)

        def with_key_heads(site: Site, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(local, site) if local else site.op
            if not site.axes("h"):
                return run(*args, **kwargs)
            keys = args[at : at + 2]
            picked = site.operands[0].positions(1, args[0].device) // site.operands[0].evaluate(self.group)
            picked = picked.clamp(max=keys[0].shape[1] - 1)
            made = list(run(*args[:at], *(x.index_select(1, picked) for x in keys), *args[at + 2 :], **kwargs))
            if self.key in results:
                made[1:3] = [torch.zeros_like(x).index_add(1, picked, g) for x, g in zip(keys, made[1:3], strict=True)]
            return tuple(made)

        spanning = {"h": self.heads} if 1 not in (size for _, size in self.heads) else {}
        return Rule(operands, results, local=with_key_heads, spanning=spanning, chunked={"h"}, **KERNEL, **traits)


def arguments_by_name(op: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """By name. The kernels take the same tensors in different orders."""
    named = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False))
    return named | kwargs


def bias_of(given: dict[str, Any]) -> Any:
    return given.get("attn_mask", given.get("attn_bias"))


def _is_triangular(given: dict[str, Any]) -> bool:
    is_square = given["query"].shape[2] == given["key"].shape[2]
    return bool(given.get("is_causal")) and is_square and bias_of(given) is None


def _forward_in_blocks(site: Site, given: dict[str, Any]) -> tuple:
    q, k, v = (given[name] for name in ("query", "key", "value"))
    out, logsumexp = causal.causal_runs(q, k, v, causal.starts_of(site.operands[0]), site.op.name(), given.get("scale"))
    extras = [tile and q.new_zeros(tile.shape, dtype=tile.tensor.dtype) for tile in site.results[2:]]
    return out, as_kernel_has_it(site.op, logsumexp) if given.get("compute_log_sumexp", True) else None, *extras


def _backward_in_blocks(site: Site, given: dict[str, Any]) -> tuple:
    tensors = [given[name] for name in (next(iter(given)), "query", "key", "value", "out")]
    seeds = [given[name] for name in ("philox_seed", "philox_offset") if name in given]
    runs = causal.starts_of(site.operands[1]), site.op.name(), given.get("scale")
    gradients = causal.causal_runs_backward(*tensors, by_query(given["logsumexp"], given["query"]), seeds, *runs)
    return *gradients, *[None] * (len(site.results) - 3)


def _masked_by_bias(site: Site, query: Tile, key: Tile, given: dict[str, Any]) -> dict[str, Any]:
    """The kernel counts positions from the start of the shard, so a bias masks where blocks do not serve."""
    x, is_causal, bias = given["query"], given.get("is_causal"), given.get("attn_mask")
    if not site.axes("n") and not (is_causal and site.axes("m")):
        return given
    rows, columns = query.positions(2, x.device)[:, None], key.positions(2, x.device)[None]
    hidden = columns >= key.evaluate(key.tensor.shape[2])
    hidden = hidden | (columns > rows) if is_causal else hidden
    bias = x.new_zeros(()) if bias is None else bias
    return given | {"is_causal": False, "attn_mask": torch.where(hidden, -torch.inf, bias)}


def _forward(is_triangular: bool, site: Site, *args: Any, **kwargs: Any) -> tuple:
    given = arguments_by_name(site.op, args, kwargs)
    if is_triangular and site.axes("m"):
        return _forward_in_blocks(site, given)
    given = _masked_by_bias(site, site.operands[0], site.operands[1], given)
    made = call_kernel(site.op, given)
    return _merged(site, made[0], made[1], given["attn_mask"]) if site.axes("n") else made


def _merged(site: Site, out: Tensor, logsumexp: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """From each rank's attention over its own keys."""
    # For a row that sees no key, the kernel gives a logsumexp of 0.
    logsumexp = logsumexp.masked_fill(bias.amax(-1) == -torch.inf, -torch.inf)
    both = torch.cat([out.to(logsumexp.dtype), logsumexp[..., None]], -1)[None]
    for axis in site.axes("n"):
        both = site.gather(both, 0, axis)
    total = both[..., -1].logsumexp(0)
    total = total.masked_fill(total == -torch.inf, 0)
    return (both[..., :-1] * (both[..., -1] - total).exp()[..., None]).sum(0).to(out.dtype), total


def _backward(is_triangular: bool, site: Site, *args: Any, **kwargs: Any) -> tuple:
    given = arguments_by_name(site.op, args, kwargs)
    if is_triangular and site.axes("m"):
        return _backward_in_blocks(site, given)
    return call_kernel(site.op, _masked_by_bias(site, site.operands[1], site.operands[2], given))


def _dims_and_traits(op: Any, given: dict[str, Any], products: int) -> tuple[AttentionDims, dict[str, Any]]:
    """Each of the kernel's products pairs a query with every key, or with half of them on average if it is causal."""
    query, key, is_triangular = given["query"], given["key"], _is_triangular(given)
    on_cpu, length = "cpu" in op.name(), query.shape[2]
    takes_rows = on_cpu or is_triangular or not given.get("is_causal")
    diagonal = min(TILE / max(length, 1), 1) if is_static(length) else 0
    traits: dict[str, Any] = {
        "density": (1 + diagonal) / 2 if given.get("is_causal") else 1.0,
        "causal": {"m"} if is_triangular else (),
    }
    if op in ALIGN_BIAS:  # it pads its logsumexp
        takes_rows = takes_rows and divides(ROWS_ALIGNMENT, length)
        traits["aligned"] = {"m": ROWS_ALIGNMENT * 4}
    dims = AttentionDims(query, key, "m" if takes_rows else None, "n" if on_cpu and not is_triangular else None)
    return dims, traits | {"passes": products * (1 if takes_rows else key.shape[2])}


def _rule(op: Any, *args: Any, **kwargs: Any) -> Rule:
    given = arguments_by_name(op, args, kwargs)
    d, traits = _dims_and_traits(op, given, products=2)
    operands = [d.query, d.key, d.key, *[d.scores] * isinstance(bias_of(given), TensorType)]
    rows = d.query if "cudnn" in op.name() else d.rows
    results = [d.query, rows if given.get("compute_log_sumexp", True) else None]
    results += [None] * (len(op._schema.returns) - 2)
    exchanged = {"n": lambda ranks: (ranks - 1) * given["query"].shape[2] * d.group}
    local = functools.partial(_forward, _is_triangular(given))
    return d.rule(operands, results, local, fill={1: 0, 2: 0}, exchanged=exchanged, combined={"n"}, **traits)


def _gradient_rule(op: Any, *args: Any, **kwargs: Any) -> Rule:
    given = arguments_by_name(op, args, kwargs)
    d, traits = _dims_and_traits(op, given, products=5)
    by_name = {"key": d.key, "value": d.key, "attn_bias": d.scores, "attn_mask": d.scores}
    by_name |= dict.fromkeys(("grad_out", "grad_out_", "query", "out", "logsumexp"), d.query)
    operands = [
        dims if (dims := by_name.get(name, [None] * x.ndim)) is d.scores else dims[: x.ndim]
        for name, x in given.items()
        if isinstance(x, TensorType)
    ]
    results = [d.query, d.key, d.key, d.scores][: len(op._schema.returns)]
    return d.rule(operands, results, functools.partial(_backward, _is_triangular(given)), **traits)


for _op in sorted(NEVER_DRAW, key=str):  # the same order in every process
    rule_for(_op)(functools.partial(_gradient_rule if "backward" in _op.name() else _rule, _op))
