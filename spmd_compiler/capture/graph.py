"""Takes a graph from Dynamo: finds what it says about DTensors, and hands it to AOTAutograd."""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Mod

from spmd_compiler.base.options import planned_options
from spmd_compiler.capture import guards, held, inductor, links
from spmd_compiler.capture.advice import placed_in_eager
from spmd_compiler.capture.aliases import separate_views
from spmd_compiler.capture.aot import Compilation
from spmd_compiler.capture.kernels import open_kernel
from spmd_compiler.capture.naming import place_of
from spmd_compiler.capture.origins import Origin, example, graphs_in, origin_of
from spmd_compiler.capture.reading import Trace
from spmd_compiler.capture.recordings import HOLDING, restart_without, take_ledger
from spmd_compiler.capture.templates import CannotHold
from spmd_compiler.ir.notes import Demand, Unpinned
from spmd_compiler.runtime.boundary import has_plain_shard
from spmd_compiler.runtime.checksums import digest
from spmd_compiler.runtime.views import CopiedView
from spmd_compiler.sharding.mesh import Mesh
from spmd_compiler.sharding.shards import splits
from spmd_compiler.sharding.sizes import Symbols

# The first sizes that each graph was planned for. A rank that recompiles alone must plan for the same ones.
_first_hints: dict[int, dict] = {}


def compile_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    given: Mapping[str, Any],
    mode: str | None,
    use_inductor: bool,
    lowers: bool = True,
) -> Callable[..., Any]:
    tx = InstructionTranslator.current_tx()
    traced_inputs = guards.take_inputs(tx)
    if traced_inputs:
        guards.guard_global_hooks(traced_inputs[0].source)
    # Only its own ops can read a subclass.
    are_plain = all(has_plain_shard(x) for _, x, _ in traced_inputs if isinstance(x, DTensor))
    if not (trace := trace_of(module, inputs, given, mode, use_inductor and are_plain)):
        settings = inductor.parse_options(given, mode, "cpu", use_inductor).inductor
        if settings is not None:
            return compile_fx(module, inputs, config_patches=dict(settings))
        fx._lazy_graph_module._LazyGraphModule.force_recompile(module)
        return module.forward
    merged = links.merge_inputs(module, inputs)
    epilogue = separate_views(module, trace.demands)
    links.carry_writes(module)
    places = trace.held
    try:
        if not guards.are_apart(
            trace.held_tensors,
            [guards.storage_address(each.value) for each in traced_inputs if each.value.layout is torch.strided],
        ):
            raise CannotHold
        compilation = Compilation(trace, lowers)
    except CannotHold:
        restart_without(tx, HOLDING)
    guards.guard_sharing(traced_inputs, merged | compilation.written_storages, lambda: held.fetch(places))
    copies = [index for index, x in enumerate(inputs) if isinstance(x, CopiedView)]
    compiled, dependencies = compilation.call, compilation.dependencies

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


def trace_of(
    module: fx.GraphModule, inputs: list[Any], given: Mapping[str, Any], mode: str | None, use_inductor: bool
) -> Trace | None:
    """None if the graph has no DTensor."""
    places = list(take_ledger(InstructionTranslator.current_tx().output).held)
    nodes = [node for graph in graphs_in(module) for node in graph.nodes]
    fakes = {id(x): x for node in nodes for x in pytree.tree_leaves(example(node))}.values()
    if not (dtensors := [(fake, origin) for fake in fakes if (origin := origin_of(fake))]):
        return None
    mesh = Mesh.covering({id(origin.mesh): origin.mesh for _, origin in dtensors}.values())
    given = planned_options(inputs) | dict(given)
    options = inductor.parse_options(given, mode, mesh.device_mesh.device_type, use_inductor)
    for graph in {node.graph for node in nodes if open_kernel(node)}:
        graph.owning_module.recompile()
    for _, origin in dtensors:
        mesh.number_of(origin.mesh)
    where = place_of(InstructionTranslator.current_tx().f_code)
    for node in module.graph.find_nodes(op="placeholder") if options.micro_batches > 1 else ():
        if isinstance(x := example(node), Tensor) and x.ndim:
            int(x.shape[0])  # a guard: the micro-batches have a fixed number of rows
    symbols = _guard_multiples(dtensors)
    symbols.hints = _hints(where, [x for x in fakes if isinstance(x, Tensor | torch.SymInt)])
    return Trace(module, inputs, _demands(module.graph, mesh), mesh, options, symbols, where, places)


def _hints(where: str, fakes: list[Any]) -> dict[sympy.Symbol, int]:
    known = TracingContext.get().fake_mode.shape_env.backed_var_to_val
    hints = {symbol: int(known[symbol]) for symbol in (free_symbols(fakes) if known else ()) if symbol in known}
    types = [(x.shape, x.dtype) for x in fakes if isinstance(x, Tensor)] if hints else None
    return _first_hints.setdefault(digest((where, types)), hints) if hints else {}


def _demands(graph: fx.Graph, mesh: Mesh) -> list[Demand]:
    """How each result must be placed. A result that becomes `x.grad` is placed like `x`."""
    owners = {}
    for owner, stores in InstructionTranslator.current_tx().output.side_effects.store_attr_mutations.items():
        if isinstance(owner, variables.TensorVariable) and isinstance(stores.get("grad"), variables.TensorVariable):
            owners[id(example(stores["grad"].as_proxy().node))] = example(owner.as_proxy().node)

    def demand(fake: Any) -> Demand:
        origin = origin_of(fake)
        if origin and not origin.node:
            return origin.placed  # an input, such as a gradient that was added to
        if id(fake) in owners:
            return placed_in_eager(owners[id(fake)]).settled() if origin_of(owners[id(fake)]) else None
        if not origin:
            return None
        if origin.node and str(getattr(origin.node.target, "__name__", "")).endswith("_like"):
            return placed_in_eager(fake).settled()  # it reads no data, so nothing else would say how to cut it
        if not origin.placed and any(len(axes) > 1 for axes in mesh.axes_of(origin.mesh)):
            return placed_in_eager(fake).settled()  # the solver, axis by axis, would find no cut for a flattened mesh
        return origin.placed or Unpinned(origin.mesh)

    return [demand(example(node)) for node in graph.output_node().args[0]]


def _guard_multiples(dtensors: list[tuple[Tensor, Origin]]) -> Symbols:
    """A symbolic dim that is cut twice, cut in strides, or split by a view has regular layouts only if it divides."""
    factors: dict[sympy.Expr, int] = collections.defaultdict(lambda: 1)  # as `view(..., -1, 64)` leaves 64
    for size in (size for fake, _ in dtensors for size in fake.shape if isinstance(size, torch.SymInt)):
        if isinstance(part := size.node.expr, FloorDiv) and part.base.is_Symbol:
            # The 64 itself may be written as s // (s // 64).
            is_inverse = isinstance(part.divisor, FloorDiv) and part.divisor.base == part.base
            divisor = part.divisor.divisor if is_inverse else part.divisor
            if divisor.is_Integer and (is_inverse or size.node.shape_env.simplify(Mod(part.base, divisor)) == 0):
                factors[part.base] = math.lcm(factors[part.base], int(divisor))
    symbols = Symbols()
    for fake, origin in dtensors:
        cuts = sorted(splits(origin.placed)) if origin.placed else []
        for dim, group in itertools.groupby(cuts, key=lambda cut: cut[0]):
            _, blocks, ranks, _ = zip(*group, strict=True)
            if isinstance(size := fake.shape[dim], torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                regular = math.lcm(math.prod(ranks), *map(operator.mul, ranks, blocks, strict=True))
                for divisor in (math.lcm(regular, math.prod(ranks) * factors[symbol]), regular):
                    if divisor > max(ranks) and size % divisor == 0:
                        symbols.multiples[symbol] = divisor * FloorDiv(symbol, divisor)
                        break
    return symbols
