"""Removes what would only enlarge the solver's problem."""

import torch

from spmd_compiler import ops
from spmd_compiler.program import Program

aten = torch.ops.aten

# Compiled autograd hands us backward graphs that carry the reshards of an earlier plan.
_IDENTITIES = {ops.reshard, aten.alias.default, aten.detach.default}


def simplify(program: Program) -> None:
    output = program.graph.output_node()
    for node in list(program.graph.nodes):
        if node.target in _IDENTITIES and (node.target is ops.reshard or output not in node.users):
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
