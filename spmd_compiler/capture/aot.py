"""Runs AOTAutograd on the global program, and plans and compiles the graphs that it calls back with.

At run time its wrappers get the DTensors themselves. All that they know of them is right, because it is global.
"""

import collections
import functools
import operator
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import TracingContext
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from spmd_compiler import passes, reporting
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import Options
from spmd_compiler.capture import inductor
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.capture.guards import memory_of, storage_address
from spmd_compiler.capture.results import Dependencies
from spmd_compiler.compiler import LocalProgram, run_eagerly
from spmd_compiler.ir.program import (
    DEMANDS,
    DISTRIBUTED,
    INCOMING_GRADIENT,
    LAYOUT,
    NAME,
    PARAMETER,
    PLACED,
    Demand,
    Follows,
    Program,
    Unpinned,
    communicates,
    exchanges,
    is_input_write,
    is_random,
    is_tensor,
)
from spmd_compiler.passes.compare import agreement_of
from spmd_compiler.passes.spill import spill
from spmd_compiler.runtime.absent import without_data
from spmd_compiler.runtime.agreement import Agreement
from spmd_compiler.runtime.calling import Boxed, on_dtensors
from spmd_compiler.runtime.checksums import digest
from spmd_compiler.runtime.views import CopiedView, lost_write
from spmd_compiler.sharding.mesh import Mesh, Placed
from spmd_compiler.sharding.sizes import Symbols

_AOT_CONFIG = {
    "cse": False,  # it would undo regathering; we run it before planning
    "remat_using_tags_for_fwd_loss_bwd_graph": False,  # a pass of ours
    "unlift_effect_tokens": True,  # as Inductor needs
}

# They order ops with side effects while a graph is partitioned, and are gone before it is compiled.
_TOKENS = (
    descriptors.ForwardTokenAOTInput,
    descriptors.BackwardTokenAOTInput,
    descriptors.ForwardTokenAOTOutput,
    descriptors.BackwardTokenAOTOutput,
)

# The first sizes that each graph was planned for. A rank that recompiles alone must plan for the same ones.
_first_hints: dict[int, dict] = {}


class AnyTangent:
    """Takes the place of what AOTAutograd expects of an incoming gradient. Our own boundary converts it."""


def process_tangent(stock: Callable[..., Any], x: Any, expected: Any, *args: Any, **kwargs: Any) -> Any:
    return (x, [x]) if isinstance(expected, AnyTangent) else stock(x, expected, *args, **kwargs)


class Compilation:
    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        mesh: Mesh,
        options: Options,
        symbols: Symbols,
        demands: list[Demand],
        where: str,
    ) -> None:
        self.module, self.inputs, self.demands, self.where = module, inputs, demands, where
        self.mesh, self.options, self.symbols = mesh, options, symbols
        self.in_compiled_autograd = torch._dynamo.compiled_autograd.in_compiled_autograd_region
        self.placed: list[Placed | None] = []  # the results of forward, then those of backward
        self.forward_count = 0
        self.check: Agreement | None = None
        self.written_storages: set[int] = set()
        self.dependencies: Dependencies | None = None
        self.shared = inductor.SharedState()

    def compile(self) -> Callable[..., Any]:
        with torch._functorch.config.patch(_AOT_CONFIG), inductor.configured(self.options):
            backend = aot_autograd(
                fw_compiler=self._compile_forward,
                bw_compiler=self._compile_backward,
                inference_compiler=self._compile_inference,
                partition_fn=self._partition,
                decompositions=decompositions(),
                keep_inference_input_mutations=True,
            )
            compiled = backend(self.module, self.inputs)
        del self.module, self.inputs  # backward compiles later, and must not keep the first call's tensors alive
        return compiled

    def _program(self, module: fx.GraphModule) -> Program:
        return Program(module, self.mesh, self.options, self.symbols, TracingContext.get().fake_mode)

    def _argument(self, description: Any) -> tuple[str, Any]:
        """The name and the value of an input on this first call."""
        if isinstance(description, descriptors.ParamAOTInput | descriptors.BufferAOTInput):
            return description.target, operator.attrgetter(description.target)(self.module)
        if isinstance(description, descriptors.ViewBaseAOTInput | descriptors.SyntheticBaseAOTInput):
            name, view = self._argument(description.base_of)
            if isinstance(view, DTensor) and isinstance(description, descriptors.SyntheticBaseAOTInput):
                raise _shared_storage(name, self.where)
            return name, view if view._base is None else view._base
        if not isinstance(description, descriptors.PlainAOTInput):
            return str(description), None
        if self.in_compiled_autograd:
            return f"input {description.idx}", pytree.tree_leaves(self.inputs)[description.idx]
        source = getattr(self.placeholders[description.idx], "_dynamo_source", None)
        return readable(source.name) if source else str(description.idx), self.inputs[description.idx]

    def _demand(self, description: Any) -> Demand:
        if isinstance(description, descriptors.PlainAOTOutput):
            return self.demands[description.idx]
        if isinstance(description, descriptors.InputMutationAOTOutput | descriptors.GradAOTOutput):
            is_gradient = isinstance(description, descriptors.GradAOTOutput)
            x = self._argument(description.grad_of if is_gradient else description.mutated_input)[1]
            if isinstance(x, DTensor):
                return Placed.of(x).settled() if is_gradient else Placed.of(x)
        return None

    def _plan(self, module: fx.GraphModule) -> Program:
        program, output = self._program(module), module.graph.output_node()
        self.placeholders = self.module.graph.find_nodes(op="placeholder")
        described = output.meta["desc"]
        if len(described) != len(output.args[0]):
            described = [each for each in described if not isinstance(each, _TOKENS)]
        demands = output.meta[DEMANDS] = [self._demand(each) for each in described]
        arguments = {}
        for node in module.graph.find_nodes(op="placeholder"):
            description = node.meta.get("desc")
            if isinstance(description, descriptors.TangentAOTInput):
                index = described.index(description.output)
                demand = demands[index]
                node.meta[PLACED] = Follows(index) if isinstance(demand, Unpinned) else demand and demand.settled()
                node.meta[INCOMING_GRADIENT] = True
            elif is_tensor(node) and not isinstance(description, _TOKENS):
                node.meta[NAME], x = arguments[node] = self._argument(description)
                node.meta[PLACED] = Placed.of(x) if isinstance(x, DTensor) else None
                node.meta[PARAMETER] = isinstance(x, torch.nn.Parameter) or (
                    x is not None and x.requires_grad and x.is_leaf
                )
            elif not isinstance(description, _TOKENS):
                node.meta[NAME] = self._argument(description)[0]
        self._check_writes(module.graph, arguments)
        self._fix_hints(program)
        passes.run(passes.PLANNING, program)
        kept = [
            (each, demand) for each, demand in zip(described, demands, strict=True) if not isinstance(each, _TOKENS)
        ]
        self.placed = [demand if isinstance(demand, Placed) else None for _, demand in kept]
        passed = [n for n in module.graph.find_nodes(op="placeholder") if not isinstance(n.meta.get("desc"), _TOKENS)]
        self.check = agreement_of(program, [n for n in passed if not n.meta.get(INCOMING_GRADIENT)], self.where)
        return program

    def _fix_hints(self, program: Program) -> None:
        inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        symbols = free_symbols([x for x in inputs if isinstance(x, torch.Tensor | torch.SymInt)])
        known = program.fake_mode.shape_env.backed_var_to_val if symbols else {}
        if hints := {symbol: int(known[symbol]) for symbol in symbols if symbol in known}:
            types = [program.type_of(node) for node in program.graph.nodes if is_tensor(node)]
            self.symbols.hints = _first_hints.setdefault(digest((self.where, types)), hints)

    def _check_writes(self, graph: fx.Graph, arguments: dict[fx.Node, tuple[str, Any]]) -> None:
        """Refuses a write that would not reach everything that it reaches on one device."""
        mutations = [d for d in graph.output_node().meta["desc"] if isinstance(d, descriptors.InputMutationAOTOutput)]
        written = [self._argument(description.mutated_input) for description in mutations]
        written += [
            arguments[node.args[0]] for node in graph.nodes if is_input_write(node) and node.args[0] in arguments
        ]
        by_storage = collections.defaultdict(list)
        for node, (_, x) in arguments.items():
            if isinstance(x, CopiedView) and any(x.base is each for _, each in written):
                raise lost_write(x.made_at)
            if node.users and isinstance(x, torch.Tensor) and x.layout is torch.strided:
                by_storage[storage_address(x)].append(x)
        for name, x in written:
            if isinstance(x, CopiedView):
                raise lost_write(x.made_at)
            if x is None or x.layout is not torch.strided:
                continue
            self.written_storages.add(storage_address(x))
            for other in by_storage[storage_address(x)]:
                is_unknown = other is not x and (isinstance(x, DTensor) or isinstance(other, DTensor))
                if is_unknown and _overlap(memory_of(x), memory_of(other)):
                    raise _shared_storage(name, self.where)

    def _partition(self, joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        output = joint.graph.output_node().meta
        joint.graph = fx_graph_cse(joint.graph)
        joint.graph.output_node().meta = output
        self._plan(joint)
        for node in joint.graph.nodes:
            if is_random(node) or ((communicates(node) or exchanges(node)) and "recompute" not in node.meta):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        count = kwargs["num_fwd_outputs"]
        self.forward_count = sum(not isinstance(each, _TOKENS) for each in output["desc"][:count])
        self.dependencies = self._dependencies(joint.graph)
        # Draws are saved, and attention has lost its dropout, so nothing that is recomputed needs a generator's state.
        choose = functools.partial(_save_draws, partitioners.choose_saved_values_set)
        with mock.patch.multiple(
            partitioners, has_recomputable_rng_ops=lambda _: False, choose_saved_values_set=choose
        ):
            forward, backward = partitioners.min_cut_rematerialization_partition(
                joint, inputs, compiler="inductor", **kwargs
            )
        spill(self._program(forward), self._program(backward), count)
        return forward, backward

    def _dependencies(self, joint: fx.Graph) -> Dependencies:
        output, inputs = joint.output_node(), joint.find_nodes(op="placeholder")
        described = [each for each in output.meta["desc"] if not isinstance(each, _TOKENS)]
        values = output.args[0]
        if len(values) != len(described):
            values = [x for x, each in zip(values, output.meta["desc"], strict=True) if not isinstance(each, _TOKENS)]
        tangents = {n: described.index(n.meta["desc"].output) for n in inputs if n.meta.get(INCOMING_GRADIENT)}
        primals = [n for n in inputs if n not in tangents and not isinstance(n.meta.get("desc"), _TOKENS)]
        gradients = [x for x, n in zip(values[self.forward_count :], primals, strict=False) if is_tensor(n)]
        return Dependencies.of(joint, tangents, values, gradients, self.where)

    def _compile_inference(self, module: fx.GraphModule, _: Any) -> Boxed:
        return self._compile(self._plan(module), self.placed, len(self.placed), "inference")

    def _compile_forward(self, module: fx.GraphModule, _: Any) -> Boxed:
        metadata = TracingContext.get().fw_metadata
        metadata.subclass_tangent_meta[:] = [AnyTangent()] * len(metadata.subclass_tangent_meta)
        metadata.bw_donated_idxs = []
        program = self._program(module)
        saved = [
            self.mesh.placed_as(node.meta[LAYOUT], program.type_of(node).shape)
            if is_tensor(node) and node.meta[DISTRIBUTED]
            else None
            for node in module.graph.output_node().args[0][self.forward_count :]
        ]
        return self._compile(program, self.placed[: self.forward_count] + saved, self.forward_count, "forward")

    def _compile_backward(self, module: fx.GraphModule, _: Any) -> Boxed:
        placed = self.placed[self.forward_count :]
        with inductor.configured(self.options):
            return self._compile(self._program(module), placed, len(placed), "backward")

    def _compile(self, program: Program, placed: list[Placed | None], saved_from: int, phase: str) -> Boxed:
        if not self.mesh.has_this_rank:
            return without_data(program, placed, 0 if phase == "backward" else saved_from)
        program = program.copy()  # compiled autograd may yet inline the original, so it must not be scheduled
        use_inductor = self.options.inductor is not None
        local = LocalProgram(program, placed, saved_from, inductor.select_decomp_table() if use_inductor else {})
        reporting.record(self.where, phase, local)
        compiled = inductor.compile_local(local, phase, self.shared) if use_inductor else run_eagerly(local.module)
        check = self.check
        if check and phase == "backward":  # its arguments come from forward; only a rank that skips it is to be found
            check = Agreement(self.where, check.fixed | {"the pass": "backward"})
        checker = functools.partial(check.check, self.mesh) if check else None
        return on_dtensors(compiled, local.signature, self.where, checker)


def _save_draws(stock: Callable[..., list[fx.Node]], joint: fx.Graph, nodes: Any, **kwargs: Any) -> list[fx.Node]:
    """Under a memory budget the partitioner would recompute even what must be saved, and so draw anew."""
    draws = [node for node in joint.nodes if is_random(node) and nodes.is_required_fw(node)]
    drawn = [each for node in draws for each in ([node] if is_tensor(node) else node.users) if is_tensor(each)]
    return list(dict.fromkeys([*stock(joint, nodes, **kwargs), *drawn]))


def readable(source: str) -> str:
    """`L['model']._modules['head']._parameters['weight']` as `model.head.weight`."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"list\(dict\.keys\(.*?\)\)\[(\d+)\]", r"\1", source)  # an optimizer's state, by position
    source = re.sub(r"^L\['function'\]\.", "", source)  # as `fresh_caller` names a module
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source.replace("L['kwargs']['", "L['"))


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(
        first.numel()
        and second.numel()
        and torch._C._dynamo.guards.compute_overlapping_tensors([first, second], symbolic=False)
    )


def _shared_storage(name: str, where: str) -> SpmdError:
    return SpmdError(
        f"{where} writes to {name}, which shares memory with another argument without being a view of the same "
        "DTensor. Pass one DTensor and take the views inside the function, or pass a clone."
    )
