"""A rule says how the dims of an op's operands and results correspond, in the manner of einsum."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from spmd_compiler.sharding.sizes import Size


class Part(NamedTuple):
    """One factor of a dim that is a product of several."""

    label: str | None
    size: Size


Dim = str | None | tuple[Part, ...]  # None stays whole
Dims = str | Sequence[Dim]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Dims with the same label are cut together. Cutting a label that a result lacks leaves that result pending.

    Dims are matched from the right, and a dim of size 1 broadcasts. In a string, `...` stands for the leading dims
    and `m!` for a dim that stays whole.
    """

    operands: Sequence[Dims]  # one for each tensor argument
    results: Sequence[Dims | None]  # None: a result that is the same on every rank
    reduce: str = "sum"
    linear: Sequence[int | tuple[int, ...]] = ()  # the operands, or groups added together, that may be pending sums
    addends: Sequence[int] = ()  # operands that are added to the reduction, and so must count once
    fill: Mapping[int, Any] = dataclasses.field(default_factory=dict)  # harmless padding, by operand
    whole: Collection[str] = ()
    # A label for all of a dim that has these parts, for cuts that lie within none of them.
    spanning: Mapping[str, tuple[Part, ...]] = dataclasses.field(default_factory=dict)
    even: bool = False  # no padding is harmless
    aligned: Mapping[str, int] = dataclasses.field(default_factory=dict)  # shards span a multiple of so many bytes
    exact_strides: bool = False  # the kernel needs its operands laid out in memory as they were traced
    contraction: bool = False  # the time is in the arithmetic, one multiply-add for each combination of labels
    attends: bool = False  # the contraction runs at attention's rate
    density: float = 1  # the share of those combinations that is computed
    passes: Any = 1  # a size: how often a contraction goes over its operand, as attention does for each key
    local: Callable[..., Any] | None = None  # (site, *args, **kwargs), where the op itself is not right on shards
    # Labels along which `local` communicates: how many positions a rank receives, given the number of ranks.
    exchanged: Mapping[str, Callable[[int], Size]] = dataclasses.field(default_factory=dict)
    combined: Collection[str] = ()  # labels whose reduction `local` completes
    causal: Collection[str] = ()  # labels along which the work grows with the position
    chunked: Collection[str] = ()  # labels that only a plain chunk may cut; their extents may differ by tensor

    @staticmethod
    def parse(formula: str, **traits: Any) -> Rule:
        """For example `Rule.parse("b m k, b k n -> b m n", linear=(0, 1))`."""
        operands, arrow, results = formula.partition("->")
        if not arrow:
            raise ValueError(f"a rule's formula needs '->' between operands and results: {formula!r}")
        return Rule(operands.split(",") if operands.strip() else [], results.split(","), **traits)


# Takes the op's arguments, with a TensorType for each tensor and plain sizes. None: the op needs whole operands.
RuleFunction = Callable[..., Rule | None]


RULES: dict[Any, RuleFunction] = {}
NAMED_RULES: dict[str, RuleFunction] = {}  # for the ops of other libraries, which need not be imported
TAUGHT: set[Any] = set()  # the ops whose rules come from the user


def overloads(op: Any) -> list[Any]:
    """A packet stands for its functional overloads."""
    if not isinstance(op, torch._ops.OpOverloadPacket):
        return [op]
    return [overload for name in op.overloads() if not (overload := getattr(op, name))._schema.is_mutable]


def rule_for[F: RuleFunction](*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        NAMED_RULES.update({op: function for op in ops if isinstance(op, str)})
        RULES.update({overload: function for op in ops if not isinstance(op, str) for overload in overloads(op)})
        return function

    return register


def rule(op: Any, formula: str, **traits: Any) -> None:
    parsed = Rule.parse(formula, **traits)
    rule_for(op)(lambda *args, **kwargs: parsed)


def labels(ndim: int, prefix: str = "d") -> list[Any]:
    return [f"{prefix}{dim}" for dim in range(ndim)]


def replaced(dims: Sequence[Dim], changes: Mapping[int, Dim]) -> list[Dim]:
    result = list(dims)
    for dim, label in changes.items():
        if result:  # dim 0 and -1 are valid for a scalar too
            result[dim] = label
    return result


def without(dims: Sequence[Dim], dropped: Collection[int], keepdim: bool = False) -> list[Dim]:
    gone = {dim % max(len(dims), 1) for dim in dropped}
    return [None if dim in gone else label for dim, label in enumerate(dims) if keepdim or dim not in gone]
