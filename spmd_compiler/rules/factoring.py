"""The one consumer of rules: a rule, bound to the shapes of one call, lists what each mesh axis can do."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.rules.notation import Dim, Dims, Part, Rule
from spmd_compiler.sharding.layout import SUM, Cut, Layout, Pending, State, cuts, is_valid, make_cut
from spmd_compiler.sharding.routes import MOST_RUNS
from spmd_compiler.sharding.sizes import Size, TensorType, divides, is_data_dependent, is_static, product, quotient

SHORTEST_RUN = 128  # positions; below this the kernels lose more than balance gains


class LabelCut(NamedTuple):
    """A cut of a rule's factor. A `size` of None chunks all of it."""

    label: str
    outer: Size = 1
    size: Size | None = None


class Option(NamedTuple):
    """What a node does along one mesh axis."""

    cut: LabelCut | None
    operands: tuple[State, ...]
    results: tuple[State, ...]


class Span(NamedTuple):
    """Where a factor lies in a tensor."""

    dim: int
    outer: Size
    size: Size


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    factoring: Factoring | None
    options: tuple[Option, ...]  # one for each mesh axis

    @functools.cached_property
    def operands(self) -> tuple[Layout, ...]:
        return tuple(zip(*(option.operands for option in self.options), strict=True))

    @functools.cached_property
    def results(self) -> tuple[Layout, ...]:
        return tuple(zip(*(option.results for option in self.options), strict=True))

    @functools.cached_property
    def is_valid(self) -> bool:
        layouts = self.operands + self.results
        if len(self.options) > 1 and not all(map(is_valid, layouts)):
            return False
        return not self.factoring or self.factoring.is_aligned(layouts)

    @property
    def is_heavy(self) -> bool:
        return bool(self.factoring and self.factoring.rule.contraction)

    @property
    def exchanging_axes(self) -> list[int]:
        """The axes along which the op itself communicates."""
        exchanged = self.factoring.rule.exchanged if self.factoring else {}
        return [axis for axis, option in enumerate(self.options) if option.cut and option.cut.label in exchanged]

    @staticmethod
    def fixed(operands: Sequence[Layout], results: Sequence[Layout], axes: int) -> Strategy:
        options = [Option(None, tuple(x[a] for x in operands), tuple(x[a] for x in results)) for a in range(axes)]
        return Strategy(None, tuple(options))


class Factoring:
    """Tensors are numbered through the operands and on through the results."""

    def __init__(self, rule: Rule, operands: Sequence[TensorType], results: Sequence[TensorType | None]) -> None:
        if (len(rule.operands), len(rule.results)) != (len(operands), len(results)):
            raise SpmdError(
                f"a rule has {len(rule.operands)} operands and {len(rule.results)} results, "
                f"but its op has {len(operands)} tensor operands and {len(results)} results"
            )
        self.rule, self.count = rule, len(operands)
        self.tensors = [x if dims is not None else None for x, dims in zip(results, rule.results, strict=True)]
        self.tensors[:0] = operands
        whole = set(rule.whole)
        self.spans = [
            _spans(dims or [], x, rule.spanning, whole) if x else {}
            for x, dims in zip(self.tensors, (*rule.operands, *rule.results), strict=True)
        ]
        self.labels = [label for label in dict.fromkeys(k for spans in self.spans for k in spans) if label not in whole]
        self.whole = Option(None, (None,) * len(operands), (None,) * len(results))
        self.option = functools.cache(self._option)
        self.option_through = functools.cache(self._option_through)

    def _option(self, cut: LabelCut, ranks: int) -> Option | None:
        if cut.label not in self.labels or (cut.size is not None and cut.label in self.rule.chunked):
            return None
        states: list[State] = []
        for spans in self.spans:
            span = spans.get(cut.label)
            states.append(span and make_cut(span.dim, product([span.outer, cut.outer]), cut.size or span.size, ranks))
        if cut.label in self.rule.causal and not is_static(cut.outer):  # each run takes kernel calls of its own
            return None
        if self.rule.even and any(isinstance(state, Cut) and state.size != ranks for state in states):
            return None
        if cut.label not in self.rule.combined:
            reduced = [i for i in range(self.count, len(states)) if self.tensors[i] and not states[i]]
            if reduced and not any(states[: self.count]):
                return None
            for index in [*reduced, *(self.rule.addends if reduced else ())]:
                states[index] = Pending(self.rule.reduce)
        return Option(cut, tuple(states[: self.count]), tuple(states[self.count :]))

    def _option_through(self, tensor: int, cut: Cut, ranks: int) -> Option | None:
        """The option in which `tensor` has this cut."""
        for label, span in self.spans[tensor].items():
            if span.dim != cut.dim or (outer := quotient(cut.outer, span.outer)) is None:
                continue
            if cut == make_cut(span.dim, span.outer, span.size, ranks):
                return self.option(LabelCut(label), ranks)
            if divides(outer * cut.size, span.size):
                return self.option(LabelCut(label, outer, cut.size), ranks)
        return None

    def is_aligned(self, layouts: Sequence[Layout]) -> bool:
        for label, multiple in self.rule.aligned.items():
            for x, spans, layout in zip(self.tensors, self.spans, layouts, strict=True):
                if x and (span := spans.get(label)):
                    shards = product(cut.size for _, cut in cuts(layout) if cut.dim == span.dim)
                    if shards != 1 and not divides(shards * multiple, span.size * x.dtype.itemsize):
                        return False
        return True

    def interleaved(self, label: str, others: Sequence[Option], ranks: int) -> Option | None:
        """A cut that deals out many runs of positions, which balances causal work. `others` are those of other axes."""
        index, span = next((index, spans[label]) for index, spans in enumerate(self.spans) if label in spans)
        taken = [(x.operands + x.results)[index] for x in others if x.cut and x.cut.label == label]
        outer = max([cut.outer * cut.size for cut in taken if isinstance(cut, Cut) and is_static(*cut)], default=1)
        for runs in range(MOST_RUNS, 1, -1) if outer == 1 else [1]:
            if (
                divides(parts := outer * runs * ranks, span.size)
                and is_static(span.size)
                and span.size >= parts * SHORTEST_RUN
            ):
                return self.option(LabelCut(label, outer * runs, ranks), ranks)
        return None

    def chunking_options(self, ranks: int) -> list[Option]:
        return [option for label in self.labels if (option := self.option(LabelCut(label), ranks))]

    @functools.cached_property
    def linear_options(self) -> list[Option]:
        """The ways in which a pending sum can pass through."""
        options, results = [], self.tensors[self.count :]
        for entry in self.rule.linear:
            group = (entry,) if isinstance(entry, int) else entry
            if all(_keeps_sums(self.tensors[i], result) for i in group for result in results):
                operands = tuple(SUM if i in group else None for i in range(self.count))
                options.append(Option(None, operands, (SUM,) * len(results)))
        return options


def _keeps_sums(operand: Any, result: Any) -> bool:
    """Rounding each term differs from rounding their sum, so the dtype may only widen."""
    if result is None or operand.dtype is torch.bool:
        return False
    widens = operand.dtype.is_floating_point and torch.promote_types(operand.dtype, result.dtype) == result.dtype
    return operand.dtype == result.dtype or (widens and result.dtype.is_floating_point)


def _spans(
    dims: Dims, tensor: TensorType, spanning: Mapping[str, tuple[Part, ...]], whole: set[str]
) -> dict[str, Span]:
    """Also adds to `whole` the labels that this tensor does not allow to be cut."""
    entries = _expand(dims, tensor.ndim) if isinstance(dims, str) else list(dims)
    if len(entries) < tensor.ndim:
        raise SpmdError(f"a rule gives the dims {dims!r} for a tensor with {tensor.ndim} dims")
    spans: dict[str, Span] = {}
    for dim, entry in enumerate(entries[len(entries) - tensor.ndim :]):
        outer: Size = 1
        for label, size in entry if isinstance(entry, tuple) else [Part(entry, tensor.shape[dim])]:
            if label and size != 1 and tensor.shape[dim] != 1:
                if label in spans or size == 0 or is_data_dependent(size) or 0 in tensor.shape:
                    whole.add(label)
                spans[label] = Span(dim, outer, size)
            outer = product([outer, size])
        for label, parts in spanning.items():
            if entry == parts and tensor.shape[dim] != 1:
                spans[label] = Span(dim, 1, tensor.shape[dim])
    return spans


def _expand(formula: str, ndim: int) -> list[Dim]:
    words = formula.split()
    if "..." in words:
        at = words.index("...")
        words[at : at + 1] = [f"...{index}" for index in range(ndim - len(words), -1, -1)]
    return [None if word.endswith("!") else word for word in words]
