"""A whole-graph SPMD partitioner for PyTorch: `torch.compile(step, backend="spmd")`."""

from spmd_compiler.errors import SpmdError
from spmd_compiler.placement import constrain, distribute

__all__ = ["SpmdError", "constrain", "distribute"]
