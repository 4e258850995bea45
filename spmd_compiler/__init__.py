"""A whole-graph SPMD partitioner for PyTorch: `torch.compile(step, backend="spmd")`."""

from spmd_compiler.errors import SpmdError
from spmd_compiler.explanation import explain
from spmd_compiler.extension import check_rule, register_rule
from spmd_compiler.modules.distribution import distribute
from spmd_compiler.modules.generation import generate
from spmd_compiler.modules.saving import load, save
from spmd_compiler.modules.standard import standard_rules
from spmd_compiler.placement import constrain, shard_batch
from spmd_compiler.planning.planner import plan
from spmd_compiler.planning.plans import Plan
from spmd_compiler.rules.notation import Rule

__all__ = [
    "Plan",
    "Rule",
    "SpmdError",
    "check_rule",
    "constrain",
    "distribute",
    "explain",
    "generate",
    "load",
    "plan",
    "register_rule",
    "save",
    "shard_batch",
    "standard_rules",
]
