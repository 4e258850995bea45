"""A step that runs in micro-batches or on stages: programs of its own, and each rank's order of them.

Values are named by the nodes of the undivided graph, and by a turn if each micro-batch has its own.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from torch import fx

if TYPE_CHECKING:
    from spmd_compiler.ir.program import Program

_TITLES = {"O": "once", "M": "a micro-batch", "F": "forward", "I": "backward", "W": "the weights' gradients"}

type Turn = int | None
type Key = tuple[fx.Node, Turn]


@dataclasses.dataclass(eq=False)
class Section:
    """Its program takes the sizes, the turn if it has one, `reads` and `sums`, and gives `makes` and the new `sums`."""

    kind: str  # one of _TITLES
    stage: int | None
    program: Program
    reads: list[fx.Node]
    makes: list[fx.Node]
    sums: list[fx.Node]

    @property
    def title(self) -> str:
        return _TITLES[self.kind] + ("" if self.stage is None else f" of stage {self.stage}")


class Run(NamedTuple):
    section: Section
    turn: Turn


class Begin(NamedTuple):
    """Makes an empty sum."""

    total: fx.Node


class Collect(NamedTuple):
    """Stacks what the turns have made."""

    parts: fx.Node


class Message(NamedTuple):
    value: fx.Node
    turn: Turn
    peer: int  # along the pipeline's axis


@dataclasses.dataclass(eq=False)
class Post:
    """Starts messages between stages."""

    sends: list[Message]
    receives: list[Message]


class Finish(NamedTuple):
    post: Post


class Meet(NamedTuple):
    """No stage writes its weights before all have come this far."""


type Event = Run | Begin | Collect | Post | Finish | Meet


@dataclasses.dataclass
class Course:
    by_rank: list[list[Event]]  # along the pipeline's axis. Each ends with the section that gives the results.
    by_turn: set[fx.Node]

    def key(self, value: fx.Node, turn: Turn) -> Key:
        return value, turn if value in self.by_turn else None

    @property
    def sections(self) -> list[Section]:
        return list(dict.fromkeys(x.section for events in self.by_rank for x in events if isinstance(x, Run)))
