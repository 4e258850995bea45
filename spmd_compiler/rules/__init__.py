"""The table of rules. Importing a module of rules fills it."""

from typing import Any

from spmd_compiler.rules import (  # noqa: F401
    attention,
    batched,
    convolution,
    dispatch,
    experts,
    factories,
    flex,
    indexing,
    masked,
    matmul,
    pointwise,
    pooling,
    reductions,
    views,
    windows,
)
from spmd_compiler.rules.notation import NAMED_RULES, RULES, Rule


def rule_of(op: Any, args: tuple, kwargs: dict) -> Rule | None:
    if function := RULES.get(op) or NAMED_RULES.get(op.name()):
        return function(*args, **kwargs)
    return pointwise.elementwise(*args, **kwargs) if pointwise.is_elementwise(op) else None
