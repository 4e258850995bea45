"""Removes what would only enlarge the solver's problem, or make it move data for nothing."""

import torch
from torch import fx

from spmd_compiler.ir.nodes import is_backward, is_getitem, is_tensor, is_view
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.sharding import ops

aten, prims = torch.ops.aten, torch.ops.prims

# Compiled autograd hands us backward graphs that carry the reshards of an earlier plan.
_IDENTITIES = {ops.reshard, aten.alias.default, aten.detach.default}
_SHARED = {prims.convert_element_type.default, aten.view.default, aten.permute.default}


def simplify(program: Program) -> None:
    output = program.graph.output_node()
    for node in list(program.graph.nodes):
        if node.target in _IDENTITIES and (node.target is ops.reshard or output not in node.users):
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
    for node in program.graph.find_nodes(op="call_function", target=aten.copy.default):
        if _copies_in_vain(node):
            node.replace_all_uses_with(node.args[1])
    for node in program.graph.find_nodes(op="call_function", target=prims.rev.default):
        if Notes(node).distributed:
            _fuse_suffix_sum(node)
    _share_casts_and_views(program.graph)
    program.graph.eliminate_dead_code()


def _copies_in_vain(copy: fx.Node) -> bool:
    """As autograd's copy of each gradient does. An input may be written meanwhile, and a result must be no alias."""
    source = base = copy.args[1]
    while is_tensor(base) and is_view(base) and not is_getitem(base):
        base = base.args[0]
    if not is_tensor(base) or base.op != "call_function" or Notes(source).distributed != Notes(copy).distributed:
        return False
    forms = {
        str((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device))
        for x in (source.meta["val"], copy.meta["val"])
    }
    return len(forms) == 1 and not any(user.op == "output" or is_view(user) for user in copy.users)


def _share_casts_and_views(graph: fx.Graph) -> None:
    """Each linear layer casts and flattens its input anew. As one value, it changes its layout once for all of them."""
    first: dict[str, fx.Node] = {}
    results = set(graph.output_node().all_input_nodes)
    for node in list(graph.nodes):
        if node.target in _SHARED and Notes(node).distributed and node not in results:
            phase = is_backward(node), Notes(node).recompute, Notes(node).ac_graph_id
            if (known := first.setdefault(repr((node.target, node.args, node.kwargs, phase)), node)) is not node:
                node.replace_all_uses_with(known)
                graph.erase_node(node)


def _fuse_suffix_sum(flip: fx.Node) -> None:
    """The gradient of cumsum is flip, cumsum, flip. Along a cut dim, each flip would send every shard."""
    scan, dims = flip.args
    if scan.target is aten.cumsum.default and not scan.kwargs and flip.meta["val"].is_floating_point():
        inner, dim = scan.args
        if inner.target is prims.rev.default and list(inner.args[1]) == list(dims) == [
            dim % max(flip.meta["val"].ndim, 1)
        ]:
            flip.target, flip.args = ops.suffix_sum, (inner.args[0], dims[0])
