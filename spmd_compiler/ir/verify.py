"""What holds of a program after a pass, and from then on. Each check yields a node and its fault."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from torch import fx

from spmd_compiler.ir.nodes import (
    changes_layout,
    communicates,
    exchanges,
    is_getitem,
    is_input_write,
    is_tensor,
    operands,
    sent_value,
    start_bucket,
    updates_in_place,
    wait_for,
)
from spmd_compiler.ir.notes import Follows, Notes, Unpinned, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding.layout import is_valid

type Faults = Iterator[tuple[fx.Node, str]]
type Check = Callable[[Program], Faults]


def verify(program: Program, checks: Iterable[Check], after: str) -> None:
    program.graph.lint()
    for node, fault in itertools.chain.from_iterable(check(program) for check in checks):
        raise AssertionError(f"after {after}, %{node.name} {fault}")


def regions_are_closed(program: Program) -> Faults:
    for node in program.graph.nodes:
        from_dtensor = Notes(node).placed or (is_getitem(node) and Notes(node.args[0]).distributed)
        if from_dtensor and not Notes(node).distributed:
            yield node, "is a DTensor that would not be partitioned"


def layouts_are_chosen(program: Program) -> Faults:
    if any(isinstance(demand, Unpinned) for demand in program.demands):
        yield program.graph.output_node(), "has a result that is not placed"
    for node in filter(is_tensor, program.graph.nodes):
        notes = Notes(node)
        if isinstance(notes.placed, Follows) or (notes.distributed and notes.layout is None):
            yield node, "has no layout"
        if not is_valid(program.layout_of(node)) or (any(program.layout_of(node)) and not notes.distributed):
            yield node, f"cannot have the layout {notes.layout}"


def layouts_meet(program: Program) -> Faults:
    """Only a step changes a layout."""
    for node in program.graph.nodes:
        if changes_layout(node):
            source = sent_value(node) if node.target is wait_for else node.args[0]
            if (program.layout_of(source), program.layout_of(node)) != step_of(node)[2:]:
                yield node, "is a step between other layouts than its own and its operand's"
            continue
        strategy = None if node.op == "placeholder" or is_getitem(node) else Notes(node).strategy
        if strategy and tuple(map(program.layout_of, operands(node))) != strategy.operands:
            yield node, "has an operand in a layout that its strategy does not take"


def collectives_are_bucketed(program: Program) -> Faults:
    has_written = False
    for node in program.graph.nodes:
        if communicates(node) and node.target is not wait_for:
            yield node, "communicates outside a bucket"
        if node.target is start_bucket and sorted(w.args[1] for w in node.users) != [*range(len(node.args[0]))]:
            yield node, "has a value that is not waited for exactly once"
        if has_written and (communicates(node) or exchanges(node)):
            yield node, "comes after a write to an input, which a dead rank would then leave torn"
        if is_input_write(node) and not (Notes(node).piece and updates_in_place(node)):
            has_written = True
