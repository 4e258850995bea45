"""Emits this rank's sections, and lists the calls that run them and pass values between the stages."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.base.errors import SpmdError, source_line
from spmd_compiler.ir import course
from spmd_compiler.ir.course import Key, Message, Section
from spmd_compiler.ir.nodes import is_tensor
from spmd_compiler.ir.program import Program
from spmd_compiler.local.tile import neutral
from spmd_compiler.passes.emit import emit
from spmd_compiler.passes.signature import signature_of, sizes_of
from spmd_compiler.runtime import executable
from spmd_compiler.runtime.executable import Action, Blank, Call, Driver, Executable, Nested
from spmd_compiler.sharding.layout import Pending, local_shape
from spmd_compiler.sharding.mesh import axis_name
from spmd_compiler.sharding.sizes import is_data_dependent


def link(program: Program) -> Executable:
    linker, signature = _Linker(program), signature_of(program)
    results = linker.follow()
    return Executable(program.where, linker.modules, Driver(linker.calls, results), signature, program.agreement)


class _Linker:
    def __init__(self, program: Program) -> None:
        assert program.course
        self.program, self.course, self.pipeline = program, program.course, program.mesh.pipeline
        self.slots: dict[Any, int] = {(node, None): slot for slot, node in enumerate(program.inputs)}
        appended = itertools.count(len(program.inputs))
        self.sizes = [index if dim is None else next(appended) for index, dim, _ in sizes_of(program)]
        self.symbols = tuple(size.node.expr for _, _, size in sizes_of(program))
        self.count = next(appended)
        self.calls: list[Call] = []
        self.modules: list[fx.GraphModule] = []
        self.emitted: dict[Section, tuple[Nested, int]] = {}

    def follow(self) -> list[int | None]:
        made: Sequence[int] = ()
        for event in self.course.by_rank[self.program.mesh.coordinate[self.pipeline.axis] if self.pipeline else 0]:
            match event:
                case course.Run(section, turn):
                    made = self._run(section, turn)
                case course.Begin(total):
                    state = self.program.layout_of(total)[-1]
                    assert isinstance(state, Pending)
                    self.slots[total, None] = self._blank(total, neutral(state.op, total.meta["val"].dtype))
                case course.Collect(parts):
                    turns = [self.slots[parts.args[0], turn] for turn in range(self.program.mesh.ranks[-1])]
                    (self.slots[parts, None],) = self._add(executable.Stack(), turns, 1)
                case course.Post():
                    self._post(event)
                case course.Finish(post):
                    self._add(executable.Finish(), [self.slots[post]], 0)
                case course.Meet():
                    assert self.pipeline
                    self._add(executable.Meet(axis_name(self.pipeline.axis)), [], 0)
        return list(made)

    def _add(self, action: Action, reads: list[int], count: int) -> range:
        self.calls.append(Call(action, reads))
        self.count += count
        return range(self.count - count, self.count)

    def _run(self, section: Section, turn: int | None) -> range:
        if section not in self.emitted:
            own = emit(section.program)
            count = len(own.driver.results if own.driver else own.pieces[0].graph.output_node().args[0])
            self.emitted[section] = Nested(len(self.modules), own.driver), count
            self.modules += own.pieces
        leading = list(self.sizes)
        if turn is not None:
            device = section.program.inputs[len(leading)].meta["val"].device
            leading += self._add(Blank((), (), (), torch.int64, device, turn), [], 1)
        sums: list[Key] = [(node, None) for node in section.sums]
        reads = [self.slots[key] for key in [*(self.course.key(x, turn) for x in section.reads), *sums]]
        nested, count = self.emitted[section]
        made = self._add(nested, leading + reads, count)
        self.slots.update(zip([*((node, turn) for node in section.makes), *sums], made, strict=False))
        return made

    def _blank(self, node: fx.Node, fill: Any = None) -> int:
        program = self.program
        if not is_tensor(node) or any(map(is_data_dependent, program.type_of(node).shape)):
            raise SpmdError(
                f"At {source_line(node)}, a number or a size that depends on the data would pass between stages or "
                "micro-batches. Keep it in a tensor of a fixed size."
            )
        shape = local_shape(program.type_of(node).shape, program.layout_of(node), program.mesh.ranks)
        shape = tuple(x if isinstance(x, int) else program.fake_mode.shape_env.replace(x) for x in shape)
        value = node.meta["val"]
        blank = Blank(self.symbols, shape, program.order_of(node), value.dtype, value.device, fill)
        return self._add(blank, self.sizes, 1)[0]

    def _post(self, post: course.Post) -> None:
        assert self.pipeline
        ranks = self.program.mesh.group_ranks(self.pipeline.axis)
        sent = [self.slots[value, turn] for value, turn, _ in post.sends]
        for value, turn, _ in post.receives:
            self.slots[value, turn] = self._blank(value)
        buffers = [self.slots[value, turn] for value, turn, _ in post.receives]

        def peers(messages: list[Message]) -> list[int]:
            return [ranks[message.peer] for message in messages]

        action = executable.Post(axis_name(self.pipeline.axis), peers(post.sends), peers(post.receives))
        (self.slots[post],) = self._add(action, sent + buffers, 1)
