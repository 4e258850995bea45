"""What Inductor is taught about local graphs: our own ops, and where not to fuse."""

import bisect
import functools
from typing import Any

import torch
from torch import fx
from torch._inductor import comm_lowering, inductor_prims, ir, lowering
from torch._inductor.choices import InductorChoices

from spmd_compiler.ir.nodes import is_pointwise, is_tensor
from spmd_compiler.local import causal
from spmd_compiler.local.dispatch import exchange_rows
from spmd_compiler.rules import masked
from spmd_compiler.runtime import polling
from spmd_compiler.runtime.checksums import source_digest
from spmd_compiler.sharding import ops

aten = torch.ops.aten

_CHEAP = {aten.add, aten.sub, aten.mul, aten.neg, aten.clone, torch.ops.prims.convert_element_type}


class KeepingOverlap(InductorChoices):
    """A kernel fused across a collective would delay its start, or make earlier work wait for it."""

    def __init__(self) -> None:
        self.collectives = functools.cache(_positions_of_collectives)

    def can_fuse(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
        positions = self.collectives(scheduler)
        is_across = bisect.bisect(positions, node1.min_order) != bisect.bisect(positions, node2.min_order)
        return not is_across and super().can_fuse(scheduler, node1, node2, shared_data_score)

    def uuid(self) -> str:
        return source_digest()  # it enters the key of Inductor's cache, and so stands for our lowerings too


def _positions_of_collectives(scheduler: Any) -> list[int]:
    return sorted(each.min_order for each in scheduler.nodes if isinstance(each.node, ir._CollectiveKernel))


def compute_scalars_once(graph: fx.Graph) -> None:
    """Inductor would inline a scalar's arithmetic, such as Adam's powers, into the innermost loop of its readers."""
    dear: set[fx.Node] = set()
    for node in [each for each in graph.nodes if is_pointwise(each) and not each.meta["val"].ndim]:
        if node.target.overloadpacket in _CHEAP and dear.isdisjoint(node.all_input_nodes):
            continue
        dear.add(node)
        if readers := [user for user in node.users if is_tensor(user) and user.meta["val"].ndim]:
            with graph.inserting_after(node):
                stored = graph.call_function(ops.stored, (node, []))
            stored.meta["val"] = node.meta["val"]
            for reader in readers:
                reader.replace_input_with(node, stored)


@lowering.register_lowering(ops.stored, type_promotion_kind=None)
def _store(x: Any, strides: list[Any]) -> Any:
    x.realize()
    return lowering.lowerings[inductor_prims.force_stride_order](x, strides)


for _op in (polling.all_to_all_single, exchange_rows):  # collectives, whose input must stay untouched until the wait
    lowering.add_layout_constraint(_op, lowering.constrain_to_fx_strides)
    lowering.register_lowering(_op, type_promotion_kind=None)(
        functools.partial(comm_lowering._create_out_of_place, _op)
    )

for _op in (causal.causal_runs, causal.causal_runs_backward, masked.masked_attention, masked.masked_attention_backward):
    lowering.add_layout_constraint(_op, lowering.constrain_to_fx_strides)  # the kernels want whole rows
