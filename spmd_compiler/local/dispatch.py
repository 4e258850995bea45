"""Sends tokens to the ranks that have their experts, and back. How many go where is known only at run time.

Every rank makes room for as many tokens as the busiest gets, so all shards still have one shape. The rest is padding.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_compiler.local.envelope import c10d
from spmd_compiler.sharding.mesh import axis_name

ROUNDING = 16  # rows, so that the allocator sees few sizes

_library = torch.library.Library("spmd", "FRAGMENT")
_library.define("local_routes(Tensor ends, int[] place) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define("exchange_rows(Tensor x, Tensor counts, SymInt rows, bool back, str group) -> Tensor")

local_routes = torch.ops.spmd.local_routes.default
exchange_rows = torch.ops.spmd.exchange_rows.default  # a functional collective


def _routes(ends: Tensor, place: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`ends` is [ranks before, ranks that share the experts, ranks after, experts], and `place` is this rank's.

    Gives the counts that leave for each rank and that arrive from it, on the host; the indices that put what arrives
    in the order of the experts, and that undo this; and where each of this rank's experts ends.
    """
    (before, me, after), device = place, ends.device
    counts = ends.long().diff(prepend=ends.new_zeros(*ends.shape[:-1], 1, dtype=torch.int64))
    counts = counts.unflatten(-1, (ends.shape[1], -1))
    by_rank = counts.sum(-1).cpu()  # the one wait for the device
    rows = -(-max(int(by_rank.sum(1).max()), 1) // ROUNDING) * ROUNDING
    leaving, arriving = by_rank[before, me, after], by_rank[before, :, after, me]

    own, total = counts[before, :, after, me], int(arriving.sum())  # by the rank that sends, and by expert
    experts = torch.arange(own.shape[1], device=device).repeat(len(own))
    order = torch.arange(rows, device=device)
    order[:total] = experts.repeat_interleave(own.flatten(), output_size=total).argsort(stable=True)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(rows, device=device))
    return torch.stack([leaving, arriving]), order, back, own.sum(0).cumsum(0).int()


def new_row_count() -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=ROUNDING)


@torch.library.register_fake(local_routes)
def _(ends: Tensor, place: list[int]) -> tuple[Tensor, ...]:
    ranks, rows = ends.shape[1], new_row_count()
    order, back = (ends.new_empty(rows, dtype=torch.int64) for _ in range(2))
    counts = torch.empty(2, ranks, dtype=torch.int64, device="cpu")
    return counts, order, back, ends.new_empty(ends.shape[-1] // ranks, dtype=torch.int32)


def _exchange(x: Tensor, counts: Tensor, rows: int, back: bool, group: str) -> Tensor:
    leaving, arriving = counts.tolist()[:: -1 if back else 1]
    arrived = x.new_empty(rows, *x.shape[1:])
    arrived[sum(arriving) :].zero_()
    pair = (
        each.flatten(1).view(torch.uint8)
        for each in (arrived[: sum(arriving), None], x.contiguous()[: sum(leaving), None])
    )
    work = dist.distributed_c10d._resolve_process_group(group).alltoall_base(*pair, arriving, leaving)
    torch._C._distributed_c10d._register_work(arrived, work)
    return arrived


_library.impl("local_routes", _routes, "CompositeExplicitAutograd")
_library.impl("exchange_rows", _exchange, "CompositeExplicitAutograd")
torch.library.register_fake(exchange_rows, lambda x, counts, rows, *_: x.new_empty(rows, *x.shape[1:]))


def start(axis: int, x: Tensor, counts: Tensor, order: Tensor, rows: Any, back: bool) -> Any:
    """On shards of one block. Returns what waits for the result."""
    if back:
        pending = exchange_rows(x[0].index_select(0, order[0]), counts[0], rows, True, axis_name(axis))
        return lambda: c10d.wait_tensor(pending)[None]
    pending = exchange_rows(x[0].contiguous(), counts[0], order.shape[1], False, axis_name(axis))
    return lambda: c10d.wait_tensor(pending).index_select(0, order[0])[None]
