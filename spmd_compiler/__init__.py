"""A whole-graph SPMD partitioner for PyTorch: `torch.compile(step, backend="spmd")`."""

from spmd_compiler.api.distribution import distribute
from spmd_compiler.api.explanation import explain
from spmd_compiler.api.exporting import export
from spmd_compiler.api.extension import check_rule, register_rule
from spmd_compiler.api.placement import shard_batch
from spmd_compiler.api.saving import load, save
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.integrations.generation import generate
from spmd_compiler.integrations.trainers import trainer
from spmd_compiler.modules.standard import standard_rules
from spmd_compiler.planning.planner import plan
from spmd_compiler.planning.plans import Plan
from spmd_compiler.rules.notation import Rule
from spmd_compiler.sharding.mesh import constrain

__all__ = [
    "Plan",
    "Rule",
    "SpmdError",
    "check_rule",
    "constrain",
    "distribute",
    "explain",
    "export",
    "generate",
    "load",
    "plan",
    "register_rule",
    "save",
    "shard_batch",
    "standard_rules",
    "trainer",
]
