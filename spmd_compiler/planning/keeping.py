"""Chooses, op by op, which products of the recomputed layers to keep."""

import collections

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.ir.nodes import communicates, is_backward, is_getitem, is_heavy, is_tensor, is_view
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.recomputation import site_of
from spmd_compiler.sharding.layout import Pending


def worth_keeping(program: Program, spare_bytes: float) -> dict[str, int]:
    """From a step that repeats them all: the callers whose products save the most time for their bytes, with those."""
    seconds: dict[str, float] = collections.defaultdict(float)
    sizes: dict[str, int] = collections.Counter()
    for node in program.graph.nodes:
        is_repeated = is_backward(node) and Notes(node).ac_graph_id and is_heavy(node)
        if is_repeated and (site := site_of(node, program.options.recompute)):
            time, size = _price(program, node)
            seconds[site.caller] += time * Notes(node).repeats
            sizes[site.caller] += size * Notes(node).repeats
    kept = {}
    for caller in sorted(seconds, key=lambda caller: -seconds[caller] / max(sizes[caller], 1)):
        if sizes[caller] <= spare_bytes:
            spare_bytes -= sizes[caller]
            kept[caller] = sizes[caller]
    return kept


def _price(program: Program, product: fx.Node) -> tuple[float, int]:
    """Its seconds and bytes. A pending sum is kept as it is after its reduction, which is then saved too."""
    seconds, value = node_time(program, product), product
    if not is_tensor(product):
        return seconds, sum(local_bytes(program, user) for user in product.users if is_getitem(user))
    while any(isinstance(state, Pending) for state in program.layout_of(value)) and len(value.users) == 1:
        (user,) = value.users
        if not (communicates(user) or is_view(user)):
            break
        value = user
        seconds += cost_model(program).step_time(program.type_of(user), step_of(user)) if communicates(user) else 0
    return seconds, local_bytes(program, value)
