"""Tags the ops of named modules as `torch.utils.checkpoint` would."""

import fnmatch
import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler.ir.nodes import is_backward, is_getitem, is_product
from spmd_compiler.ir.notes import Notes
from spmd_compiler.sharding import ops


class Site(NamedTuple):
    region: int  # negative, apart from the numbers of torch's own regions
    caller: str  # the innermost module, by its name within the region's. That one itself is ""


def mark_for_recompute(graph: fx.Graph, modules: tuple[str, ...], exceptions: Sequence[str]) -> None:
    """The products of the callers that match `exceptions` are kept."""
    for node in graph.nodes if modules else ():
        is_forward = node.op != "placeholder" and node.target is not ops.seam and not is_backward(node)
        if is_forward and (site := site_of(node, modules)):
            has_product = is_product(node.args[0] if is_getitem(node) else node)
            is_kept = has_product and any(fnmatch.fnmatchcase(site.caller, each) for each in exceptions)
            Notes(node).recompute = CheckpointPolicy.PREFER_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
            Notes(node).ac_graph_id = site.region


def site_of(node: fx.Node, modules: tuple[str, ...]) -> Site | None:
    """In the outermost of these modules that is around it."""
    return _site(tuple(source for source, _ in node.meta.get("nn_module_stack", {}).values()), modules)


@functools.lru_cache(maxsize=256)
def _site(sources: tuple[str, ...], modules: tuple[str, ...]) -> Site | None:
    """A name may be relative to any module around, but a bare number would then match in every Sequential."""
    paths = [x.replace("['", ".").replace("']", "") for x in sources]  # torch keeps only text, as L['model'].head
    for depth, path in enumerate(paths):
        for index, name in enumerate(modules):
            if path.endswith(f".{name}") and (depth < 2 or not name.isdigit()):
                return Site(-1 - index, paths[-1].removeprefix(path).removeprefix("."))
    return None
