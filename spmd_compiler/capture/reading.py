"""Reads a `Program` off a graph of AOTAutograd's, by its descriptions of the inputs and results."""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._functorch._aot_autograd import descriptors
from torch._guards import TracingContext
from torch._inductor.decomposition import select_decomp_table
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from spmd_compiler.base.options import Options
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.capture.guards import check_writes, shared_storage
from spmd_compiler.capture.naming import path_of
from spmd_compiler.ir.nodes import is_tensor
from spmd_compiler.ir.notes import Demand, Follows, Notes, Unpinned
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import write_to
from spmd_compiler.runtime.checksums import digest
from spmd_compiler.sharding.mesh import Mesh, Placed
from spmd_compiler.sharding.sizes import Symbols

# They order ops with side effects while a graph is partitioned, and are gone before it is compiled.
TOKENS = (
    descriptors.ForwardTokenAOTInput,
    descriptors.BackwardTokenAOTInput,
    descriptors.ForwardTokenAOTOutput,
    descriptors.BackwardTokenAOTOutput,
)

# The first sizes that each graph was planned for. A rank that recompiles alone must plan for the same ones.
_first_hints: dict[int, dict] = {}


class Captured(NamedTuple):
    program: Program
    arguments: dict[fx.Node, Any]  # the tensors of the call that is traced
    written_storages: set[int]


@dataclasses.dataclass
class Trace:
    """A graph of Dynamo's, with the arguments of its first call."""

    module: fx.GraphModule
    inputs: list[Any]
    demands: list[Demand]
    mesh: Mesh
    options: Options
    symbols: Symbols
    where: str

    def __post_init__(self) -> None:
        self.placeholders = self.module.graph.find_nodes(op="placeholder")

    def read(self, module: fx.GraphModule) -> Captured:
        """`module` is what AOTAutograd has made of this trace."""
        described = described_results(module.graph)
        demands = tuple(map(self._demand, described))
        arguments = {}
        for node in module.graph.find_nodes(op="placeholder"):
            description, notes = node.meta.get("desc"), Notes(node)
            if isinstance(description, descriptors.TangentAOTInput):
                index = described.index(description.output)
                demand = demands[index]
                notes.placed = Follows(index) if isinstance(demand, Unpinned) else demand and demand.settled()
                notes.is_incoming_gradient = True
            elif not isinstance(description, TOKENS):
                notes.name, x = self._argument(description)
                if is_tensor(node) and x is not None:
                    arguments[node] = x
                    notes.placed = Placed.of(x) if isinstance(x, DTensor) else None
                    notes.is_weight = isinstance(x, nn.Parameter) or (x.requires_grad and x.is_leaf)
        written = [
            self._argument(d.mutated_input) for d in described if isinstance(d, descriptors.InputMutationAOTOutput)
        ]
        written += [(str(Notes(node).name), x) for node, x in arguments.items() if write_to(node)]
        storages = check_writes(written, arguments, self.where)
        program = Program(
            module,
            demands,
            self.mesh,
            self.options,
            self.symbols,
            TracingContext.get().fake_mode,
            self.where,
            decompositions(),
            {} if self.options.inductor is None else select_decomp_table(),
        )
        _fix_hints(program)
        return Captured(program, arguments, storages)

    def _argument(self, description: Any) -> tuple[str, Any]:
        """The name and the value of an input."""
        if isinstance(description, descriptors.ParamAOTInput | descriptors.BufferAOTInput):
            return description.target, operator.attrgetter(description.target)(self.module)
        if isinstance(description, descriptors.ViewBaseAOTInput | descriptors.SyntheticBaseAOTInput):
            name, view = self._argument(description.base_of)
            if isinstance(view, DTensor) and isinstance(description, descriptors.SyntheticBaseAOTInput):
                raise shared_storage(name, self.where)
            return name, view if view._base is None else view._base
        if not isinstance(description, descriptors.PlainAOTInput):
            return str(description), None
        if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
            return f"input {description.idx}", pytree.tree_leaves(self.inputs)[description.idx]
        source = getattr(self.placeholders[description.idx], "_dynamo_source", None)
        return "".join(path_of(source)) if source else str(description.idx), self.inputs[description.idx]

    def _demand(self, description: Any) -> Demand:
        if isinstance(description, descriptors.PlainAOTOutput):
            return self.demands[description.idx]
        if isinstance(description, descriptors.InputMutationAOTOutput | descriptors.GradAOTOutput):
            is_gradient = isinstance(description, descriptors.GradAOTOutput)
            x = self._argument(description.grad_of if is_gradient else description.mutated_input)[1]
            if isinstance(x, DTensor):
                return Placed.of(x).settled() if is_gradient else Placed.of(x)
        return None


def described_results(graph: fx.Graph) -> list[Any]:
    """An inference graph has lost its tokens already, but not their descriptions."""
    output = graph.output_node()
    described = output.meta["desc"]
    return [each for each in described if len(described) == len(output.args[0]) or not isinstance(each, TOKENS)]


def _fix_hints(program: Program) -> None:
    inputs = [node.meta.get("val") for node in program.inputs]
    symbols = free_symbols([x for x in inputs if isinstance(x, Tensor | torch.SymInt)])
    known = program.fake_mode.shape_env.backed_var_to_val if symbols else {}
    if hints := {symbol: int(known[symbol]) for symbol in symbols if symbol in known}:
        types = [program.type_of(node) for node in program.graph.nodes if is_tensor(node)]
        program.symbols.hints = _first_hints.setdefault(digest((program.where, types)), hints)
