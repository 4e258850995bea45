"""Matrix products."""

import torch

from spmd_compiler.rules.notation import rule

aten = torch.ops.aten

rule(aten.mm.default, "m k, k n -> m n", linear=(0, 1), contraction=True)
rule(aten._int_mm, "m k, k n -> m n", contraction=True)
rule(aten.bmm.default, "b m k, b k n -> b m n", linear=(0, 1), contraction=True)
# Capture leaves these whole only where their one rounding matters, which a cut of `k` would lose.
rule(aten.addmm.default, "m n, m k, k n -> m n", whole={"k"}, contraction=True)
rule(aten.baddbmm.default, "b m n, b m k, b k n -> b m n", whole={"k"}, contraction=True)
rule(aten.dot, "k, k -> ", linear=(0, 1))
