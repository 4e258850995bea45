"""A whole-graph SPMD partitioner for PyTorch: `torch.compile(step, backend="spmd")`."""

from spmd_compiler.errors import SpmdError
from spmd_compiler.explanation import explain
from spmd_compiler.extension import check_rule, register_rule
from spmd_compiler.placement import constrain, distribute, shard_batch
from spmd_compiler.rules.notation import Rule

__all__ = ["Rule", "SpmdError", "check_rule", "constrain", "distribute", "explain", "register_rule", "shard_batch"]
