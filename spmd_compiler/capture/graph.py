"""Takes a graph from Dynamo: finds what it says about DTensors, and hands it to AOTAutograd."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor.compile_fx import compile_fx
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler.base.options import Options
from spmd_compiler.capture import guards, links
from spmd_compiler.capture.advice import placed_in_eager
from spmd_compiler.capture.aliases import separate_views
from spmd_compiler.capture.aot import Compilation, readable
from spmd_compiler.capture.origins import Origin, example, origin_of
from spmd_compiler.ir.program import Demand, Unpinned
from spmd_compiler.planning.plans import planned_options
from spmd_compiler.runtime.boundary import has_plain_shard
from spmd_compiler.runtime.views import CopiedView
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.sizes import Symbols


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], given: Mapping[str, Any], mode: str | None, use_inductor: bool
) -> Callable[..., Any]:
    tx = InstructionTranslator.current_tx()
    traced_inputs = guards.take_inputs(tx)
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    fakes = {id(x): x for node in nodes for x in pytree.tree_leaves(example(node)) if origin_of(x)}.values()
    dtensors = [(fake, origin) for fake in fakes if (origin := origin_of(fake))]
    if not dtensors:
        inductor = Options.parse(given, mode, "cpu", use_inductor).inductor
        return module.forward if inductor is None else compile_fx(module, inputs, config_patches=dict(inductor))

    mesh = Mesh.covering({id(origin.mesh): origin.mesh for _, origin in dtensors}.values())
    options = Options.parse(planned_options(inputs) | dict(given), mode, mesh.device_mesh.device_type, use_inductor)
    where = f"{tx.f_code.co_name.partition('#')[0]} ({tx.f_code.co_filename}:{tx.f_code.co_firstlineno})"
    if not all(has_plain_shard(x) for _, x, _ in traced_inputs if isinstance(x, DTensor)):
        options = dataclasses.replace(options, inductor=None)  # only its own ops can read a subclass
    for node in nodes:
        _open_kernel(node)
    _mark_for_recompute(module.graph, options.recompute)
    merged = links.merge_inputs(module, inputs)
    demands = _demands(module.graph, mesh)
    epilogue = separate_views(module, demands)
    links.carry_writes(module.graph)
    for graph in graphs:
        graph.owning_module.recompile()
    compilation = Compilation(module, inputs, mesh, options, _guard_multiples(dtensors), demands, where)
    compiled = compilation.compile()
    guards.guard_sharing(traced_inputs, merged | compilation.written_storages)
    copies = [index for index, x in enumerate(inputs) if isinstance(x, CopiedView)]
    dependencies = compilation.dependencies

    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # nothing in here is a fragment
            for index in copies:
                args[index].renewed()
            first_node = torch.autograd._get_sequence_nr()
            results = compiled(*args)
            if dependencies:
                dependencies.attach(results, first_node)
            return epilogue(results) if epilogue else results

    return run


def _demands(graph: fx.Graph, mesh: Mesh) -> list[Demand]:
    """How each result must be placed. A result that becomes `x.grad` is placed like `x`."""
    owners = {}
    for owner, stores in InstructionTranslator.current_tx().output.side_effects.store_attr_mutations.items():
        if isinstance(owner, variables.TensorVariable) and isinstance(stores.get("grad"), variables.TensorVariable):
            owners[id(example(stores["grad"].as_proxy().node))] = example(owner.as_proxy().node)

    def demand(fake: Any) -> Demand:
        if id(fake) in owners:
            return placed_in_eager(owners[id(fake)]).settled() if origin_of(owners[id(fake)]) else None
        if not (origin := origin_of(fake)):
            return None
        if origin.node and str(getattr(origin.node.target, "__name__", "")).endswith("_like"):
            return placed_in_eager(fake).settled()  # it reads no data, so nothing else would say how to cut it
        if not origin.placed and any(len(axes) > 1 for axes in mesh.axes_of(origin.mesh)):
            return placed_in_eager(fake).settled()  # the solver, axis by axis, would find no cut for a flattened mesh
        return origin.placed or Unpinned(origin.mesh)

    return [demand(example(node)) for node in graph.output_node().args[0]]


def _guard_multiples(dtensors: list[tuple[torch.Tensor, Origin]]) -> Symbols:
    """A symbolic dim that is cut twice, or in strides, has a regular layout only where it divides evenly."""
    symbols = Symbols()
    for fake, origin in dtensors:
        cuts = [
            (p.dim, ranks, getattr(p, "split_factor", 1))
            for ranks, p in zip(origin.mesh.shape, origin.placed.placements if origin.placed else (), strict=False)
            if isinstance(p, Shard | _StridedShard)
        ]
        for dim, group in itertools.groupby(sorted(cuts), key=lambda cut: cut[0]):
            _, ranks, strides = zip(*group, strict=True)
            size, divisor = (
                fake.shape[dim],
                math.lcm(math.prod(ranks), *map(math.prod, zip(ranks, strides, strict=True))),
            )
            if (
                isinstance(size, torch.SymInt)
                and divisor > max(ranks)
                and size.node.expr.is_Symbol
                and size % divisor == 0
            ):
                symbols.multiples[size.node.expr] = divisor * FloorDiv(size.node.expr, divisor)
    return symbols


def _mark_for_recompute(graph: fx.Graph, names: tuple[str, ...]) -> None:
    """Leaves on the ops of these modules the tags that `torch.utils.checkpoint` would."""

    @functools.cache
    def region(source: str) -> int | None:
        path = "." + readable(source)
        return next((-1 - index for index, name in enumerate(names) if path.endswith(f".{name}")), None)

    for node in graph.nodes if names else ():
        outermost_first = (region(source) for source, _ in node.meta.get("nn_module_stack", {}).values())
        if node.op != "placeholder" and (number := next(filter(None, outermost_first), None)):
            node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": number}


def _open_kernel(node: fx.Node) -> None:
    """Attention's own dropout would depend on the layout, and oneDNN's LSTM hides its saved values in a workspace."""
    is_attention = node.target is torch.nn.functional.scaled_dot_product_attention
    if is_attention and (node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")):
        node.target = _unfused_attention
    if node.target is torch.lstm:
        node.target = _unfused_lstm


def _unfused_lstm(*args: Any, **kwargs: Any) -> Any:
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return torch.lstm(*args, **kwargs)


def _unfused_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
