"""Sizes as plain data: an int or a sympy expression, never a SymInt. Nothing here can add a guard."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv

Size = Any  # int | sympy.Expr
Shape = tuple[Size, ...]

UNKNOWN_SIZE = 256  # what the cost model takes a data-dependent size to be


def simplest(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Any) -> Size:
    return simplest(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is a whole number for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    ratio = sympy.cancel(sympy.sympify(size) / divisor)
    return simplest(sympy.factor(ratio)) if ratio.as_numer_denom()[1] == 1 else None


def divides(divisor: Size, size: Size) -> bool:
    return quotient(size, divisor) is not None


def floor_div(size: Size, divisor: Size) -> Size:
    exact = quotient(size, divisor)
    return simplest(FloorDiv(size, divisor)) if exact is None else exact


def chunk(size: Size, ranks: int) -> Size:
    """The size of the largest piece, as `torch.chunk` cuts."""
    exact = quotient(size, ranks)
    return floor_div(size + ranks - 1, ranks) if exact is None else exact


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_data_dependent(size: Size) -> bool:
    return not isinstance(size, int) and bool(free_unbacked_symbols(size))


class TensorType(NamedTuple):
    """A tensor at its global shape. Rules receive one in place of each tensor argument."""

    shape: Shape
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(eq=False)
class Symbols:
    """What is known about the size symbols of one graph."""

    hints: dict[sympy.Symbol, int] = dataclasses.field(default_factory=dict)
    # A size guarded to be a multiple of n is written n * (size // n), so that algebra finds the factor.
    multiples: dict[sympy.Expr, sympy.Expr] = dataclasses.field(default_factory=dict)
    # A later guard may replace a symbol by a number. The plan was made before, so a size keeps its first form.
    seen: dict[sympy.Expr, Size] = dataclasses.field(default_factory=dict)

    # The numbers of tokens that a dispatch brings to a rank, and what each is expected to be.
    routed: dict[sympy.Symbol, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.estimate = functools.cache(self._estimate)

    def size(self, size: Any) -> Size:
        if not isinstance(size, torch.SymInt):
            return size
        if size.node._expr not in self.seen:
            self.seen[size.node._expr] = simplest(size.node.expr.xreplace(self.multiples))
        return self.seen[size.node._expr]

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(map(self.size, tensor.shape)), tensor.dtype)

    def as_in_first_layer(self, shape: Shape) -> Shape:
        """Layers are alike, though each routes its tokens anew."""
        if not self.routed:
            return shape
        first = {count: symbol for symbol, count in reversed(self.routed.items())}
        same = {symbol: first[count] for symbol, count in self.routed.items()}
        return tuple(size.xreplace(same) if isinstance(size, sympy.Expr) else size for size in shape)

    def _estimate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        values = {
            symbol: sympy.Integer(self.hints.get(symbol, self.routed.get(symbol, UNKNOWN_SIZE)))
            for symbol in size.free_symbols
        }
        return max(int(size.xreplace(values)), 0)
