"""What a report holds. All of it is plain data."""

import dataclasses
from typing import NamedTuple


class Transfer(NamedTuple):
    kind: str
    axis: str
    tensor: str  # with its layout before the transfer
    cause: str  # the op that needs it
    line: str
    sent_bytes: int
    seconds: float  # predicted, with its share of the collective's latency
    repeats: int = 1  # in a plan, one layer stands for all that are like it; the two figures above cover them all


class Collective(NamedTuple):
    transfers: list[Transfer]

    @property
    def seconds(self) -> float:
        return sum(transfer.seconds for transfer in self.transfers)

    @property
    def repeats(self) -> int:
        return max(transfer.repeats for transfer in self.transfers)


class Event(NamedTuple):
    """An op or a collective, in the order in which they are issued."""

    name: str
    axis: str | None  # None: compute
    line: str
    start: float
    seconds: float
    usage: dict[str, int]  # bytes of memory by kind
    turn: int | None = None  # the micro-batch


class Slot(NamedTuple):
    """A stretch of one rank's time in a schedule."""

    kind: str  # F, B, I or W as in torch's schedules; M for all of a micro-batch; O for what runs once
    start: float
    end: float


@dataclasses.dataclass
class GraphReport:
    title: str
    inputs: dict[str, str]
    collectives: list[Collective]
    fallbacks: list[tuple[str, str]]  # ops without a rule that ran on gathered operands, and their lines
    events: list[Event]
    seconds: float  # from the first op until all has arrived
    schedule: list[list[Slot]] = dataclasses.field(default_factory=list)  # for each rank of a pipeline

    @property
    def transfers(self) -> list[Transfer]:
        return [transfer for collective in self.collectives for transfer in collective.transfers]

    @property
    def sent_bytes(self) -> int:
        return sum(transfer.sent_bytes for transfer in self.transfers)

    @property
    def compute_seconds(self) -> float:
        return sum(event.seconds for event in self.events if event.axis is None)

    @property
    def communication_seconds(self) -> float:
        return sum(collective.seconds for collective in self.collectives)

    @property
    def exposed_seconds(self) -> float:
        """What communication adds to the compute."""
        return max(self.seconds - self.compute_seconds, 0)

    def memory_over_time(self) -> list[tuple[float, float, dict[str, int]]]:
        """From when until when each usage holds."""
        issued = [event for event in self.events if event.axis is None]
        ends = [*(event.start for event in issued[1:]), self.seconds]
        return [(event.start, end, event.usage) for event, end in zip(issued, ends, strict=True)]

    @property
    def peak_usage(self) -> dict[str, int]:
        return max((event.usage for event in self.events), key=lambda usage: sum(usage.values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak_usage.values())
