"""Whether each rank should update replicated weights whole, or a shard of them that is then gathered.

The state is placed before there is a graph to schedule, so the step is sketched on the timeline from its sizes.
"""

from spmd_compiler.cost.collectives import CostModel
from spmd_compiler.cost.timeline import Timeline

UPDATE_TRAFFIC = 7  # times the weights' bytes: Adam reads four tensors and writes three
MOMENTS = 2


def is_better_replicated(cost: CostModel, axis: int, size: int, products: int) -> bool:
    """Both send the same bytes. Replicated, all of them can hide behind backward, but the update and its state grow.

    `size` is the bytes of the weights, and `products` counts the multiplications by them in a forward pass.
    """
    ranks, link = cost.ranks[axis], cost.links[axis]
    others = (ranks - 1) / ranks
    one_way = size * others / link.bandwidth
    if one_way < cost.pace(axis) or MOMENTS * size * others > cost.profile.keep_gathered_bytes:
        return False

    def seconds(is_replicated: bool) -> float:
        timeline = Timeline(cost)
        _, reduced = timeline.send(axis, one_way * (2 if is_replicated else 1))
        timeline.compute(cost.arithmetic_time(4 * products, itemsize=2))  # backward at its fastest
        timeline.wait(reduced)
        timeline.compute(cost.memory_time(UPDATE_TRAFFIC * size / (1 if is_replicated else ranks)))
        if not is_replicated:
            timeline.compute(cost.memory_time(size / ranks + size))
            timeline.wait(timeline.send(axis, link.latency + one_way)[1])
        return timeline.now

    return seconds(is_replicated=True) < seconds(is_replicated=False)
