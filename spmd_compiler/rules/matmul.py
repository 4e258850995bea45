"""Matrix products."""

from typing import Any

import torch

from spmd_compiler.rules.notation import Rule, rule, rule_for
from spmd_compiler.sizes import TensorType

aten = torch.ops.aten

rule(aten.mm.default, "m k, k n -> m n", linear=(0, 1), contraction=True)
rule(aten._int_mm, "m k, k n -> m n", contraction=True)
rule(aten.bmm.default, "b m k, b k n -> b m n", linear=(0, 1), contraction=True)
rule(aten.dot, "k, k -> ", linear=(0, 1))


@rule_for(aten._grouped_mm.default)
def _grouped_mm(a: TensorType, b: TensorType, offsets: Any = None, bias: Any = None, *_: Any, **__: Any) -> Rule | None:
    """`offsets` divides a dim into groups, so that dim and the groups stay whole."""
    formula = {
        (2, 3): "m! k, g! k n, g! -> m! n",
        (2, 2): "m k!, k! n, g! -> g! m n",
        (3, 2): "g! m k, k n!, g! -> m n!",
        (3, 3): "g m k, g k n -> g m n",
    }[a.ndim, b.ndim]
    return None if bias else Rule.parse(formula, contraction=True, even=True, exact_strides=True)
