"""The schedules of `torch.distributed.pipelining`, as lists of actions."""

import collections
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

lazy from torch.distributed.pipelining import schedules as stock

# By name: torch's class, and the stages on each rank.
SCHEDULES = {
    "zero-bubble-v": ("ScheduleZBVZeroBubble", 2),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", 1),
    "interleaved-zero-bubble": ("ScheduleInterleavedZeroBubble", 2),
    "1f1b": ("Schedule1F1B", 1),
    "interleaved": ("ScheduleInterleaved1F1B", 2),
    "gpipe": ("ScheduleLoopedBFS", 1),
}


class Action(NamedTuple):
    kind: str  # F, B, or B's parts I and W; SEND_F, RECV_F and WAIT_SEND_F, and the same for B
    stage: int
    turn: int  # the micro-batch


class Schedule(NamedTuple):
    name: str
    ranks: int

    @property
    def stages(self) -> int:
        return self.ranks * SCHEDULES[self.name][1]

    @property
    def defers_weight_gradients(self) -> bool:
        return "zero-bubble" in self.name

    def rank_of(self, stage: int) -> int:
        return min(stage, self.stages - 1 - stage) if self.name == "zero-bubble-v" else stage % self.ranks

    def actions(self, turns: int) -> list[list[Action]]:
        """For each rank."""
        return _actions(self, turns)


@functools.lru_cache(maxsize=32)
def _actions(schedule: Schedule, turns: int) -> list[list[Action]]:
    """Some schedules take only a multiple of the ranks. The actions of the surplus are left out."""
    ranks, stages = schedule.ranks, schedule.stages
    made: Any = getattr(stock, SCHEDULES[schedule.name][0])
    outline = {"num_stages": stages, "group_size": ranks, "group_rank": 0, "submod": None}
    own = [types.SimpleNamespace(**outline) for _ in range(stages // ranks)]
    count = -(-turns // ranks) * ranks
    if issubclass(made, stock.PipelineScheduleSingle):
        order = {rank: _renumbered(each) for rank, each in made(*own, count).pipeline_order.items()}
        by_rank = stock._add_wait_send(stock._add_send_recv(order, schedule.rank_of, stages))
    else:
        by_rank = made(own, count).pipeline_order_with_comms
    return [
        [
            Action(action.computation_type.value, action.stage_index, action.microbatch_index)
            for action in by_rank[rank]
            if action.microbatch_index in range(turns)
        ]
        for rank in range(ranks)
    ]


def _renumbered(actions: list[Any]) -> list[Any]:
    """Torch has this order only for display, and there the last rank counts its forwards from 1."""
    counters: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
    computing = [action for action in actions if action and action.is_compute_op]
    return [action._replace(microbatch_index=next(counters[action.computation_type])) for action in computing]
