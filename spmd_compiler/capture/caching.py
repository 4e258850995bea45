"""What AOTAutograd's cache must know beyond its own key, which sees only global fakes."""

import dataclasses
import logging
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_cacheable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import compiler
from spmd_compiler.capture import kernels, links, templates
from spmd_compiler.capture.guards import storage_address
from spmd_compiler.capture.origins import example, graphs_in, storage_of
from spmd_compiler.capture.reading import Trace, is_weight
from spmd_compiler.ir.notes import Unpinned
from spmd_compiler.rules.notation import TAUGHT
from spmd_compiler.runtime.checksums import digest, source_digest
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.stages import stage_of

# Our own targets in Dynamo's graphs. Their code is in the key.
_OWN_TARGETS = (
    templates.repeated,
    kernels.unfused_attention,
    kernels.unfused_lstm,
    kernels.expert_product,
    links.link,
    links.carry,
    list,
)

log = logging.getLogger(__name__)


def own_targets() -> dict[str, Any]:
    """Inductor's setting that lets its cache take them."""
    own = {f"{target.__module__}.{target.__name__}": "" for target in _OWN_TARGETS}
    return {"unsafe_marked_cacheable_functions": torch._inductor.config.unsafe_marked_cacheable_functions | own}


def key_of(trace: Trace) -> str | None:
    """None if the result is not to be cached. Each part is logged at DEBUG, to tell why two runs differ."""
    if trace.options.inductor is None or trace.options.cudagraphs or compiler.is_watched():
        return None
    if TAUGHT:  # no key can cover all that a function of the user's reads
        return None
    graphs, mesh = graphs_in(trace.module), trace.mesh
    try:
        for graph in graphs[1:]:
            check_cacheable(graph.owning_module)
    except BypassAOTAutogradCache:
        return None
    nodes = [node for graph in graphs for node in graph.nodes]
    tensors = [x for x in (*trace.module.parameters(), *trace.module.buffers(), *trace.inputs) if torch.is_tensor(x)]

    def placed(each: Any) -> Any:
        if isinstance(each, Unpinned):
            return mesh.number_of(each.mesh), sorted(each.forbidden)
        return each and (mesh.number_of(each.mesh), each.placements)

    parts = {
        "source": source_digest(),
        "function": trace.where,
        "options": dataclasses.replace(trace.options, inductor=None),
        "attention kernels": torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True),
        "inputs": [(isinstance(x, DTensor) and placed(Placed.of(x)), is_weight(x), type(x)) for x in tensors],
        "shared inputs": _first_equal([storage_address(x) if x.layout is torch.strided else id(x) for x in tensors]),
        "shared fakes": _first_equal([storage_of(example(node)) for node in trace.placeholders]),
        "held": [place.name for place in trace.held],
        "results": list(map(placed, trace.demands)),
        "annotations": [placed(ops.placed_at(index)) for node in nodes for index in _placements_in(node)],
        "sizes": (sorted(map(str, trace.symbols.hints.items())), sorted(map(str, trace.symbols.multiples.items()))),
        "modules": trace.options.recompute and [list(node.meta.get("nn_module_stack", {}).values()) for node in nodes],
        "meshes": list(map(_describe, mesh.parts)),
        "rank": (mesh.has_this_rank, mesh.coordinate),
    }
    digests = {name: f"{digest(part):016x}" for name, part in parts.items()}
    log.debug("the key of %s: %s", trace.where, digests)
    return "".join(digests.values())


def _first_equal(items: list[Any]) -> list[int]:
    first: dict[Any, int] = {}
    return [first.setdefault(item, index) for index, item in enumerate(items)]


def _placements_in(node: fx.Node) -> list[int]:
    """The graph names them by their places in a table, which another process may have filled otherwise."""
    if node.target is links.link:
        return [node.args[-1]]
    is_annotation = node.target in (ops.constrain, ops.to_local, ops.from_local)
    return [index for index in node.args[-2:] if index != ops.FREE] if is_annotation else []


def _describe(mesh: DeviceMesh) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        return (
            mesh.device_type,
            mesh.mesh.tolist(),
            mesh.mesh_dim_names,
            getattr(mesh, "_dim_group_names", None),
            (stage := stage_of(mesh)) and stage[1:],
        )
