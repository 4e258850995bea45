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
from torch.utils import _pytree as pytree

from spmd_compiler.base.options import Options
from spmd_compiler.capture.accumulation import unreduced_gradients
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.capture.guards import check_writes, shared_storage
from spmd_compiler.capture.held import Place, fetch
from spmd_compiler.capture.naming import path_of
from spmd_compiler.capture.templates import HeldInput, Templates
from spmd_compiler.ir.nodes import is_tensor
from spmd_compiler.ir.notes import Demand, Follows, Notes, Unpinned
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.recomputation import mark_for_recompute
from spmd_compiler.ir.roles import write_to
from spmd_compiler.sharding.mesh import Mesh, Placed
from spmd_compiler.sharding.sizes import Symbols

# They order ops with side effects while a graph is partitioned, and are gone before it is compiled.
TOKENS = (
    descriptors.ForwardTokenAOTInput,
    descriptors.BackwardTokenAOTInput,
    descriptors.ForwardTokenAOTOutput,
    descriptors.BackwardTokenAOTOutput,
)


class Captured(NamedTuple):
    program: Program
    arguments: dict[fx.Node, Any]  # the tensors of the call that is traced
    access: Access


class Access(NamedTuple):
    """AOTAutograd's descriptions of the inputs that a graph uses, and of those that it writes."""

    read: list[Any]
    written: list[Any]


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
    held: list[Place]

    def __post_init__(self) -> None:
        self.placeholders = self.module.graph.find_nodes(op="placeholder")
        self.held_tensors = fetch(self.held)
        self.templates = Templates(decompositions())
        self.unreduced = unreduced_gradients(self.inputs, self.options.unreduced_bytes)

    def read(self, module: fx.GraphModule) -> Captured:
        """`module` is what AOTAutograd has made of this trace."""
        self.templates.expand(module)
        mark_for_recompute(module.graph, self.options.recompute, self.options.recompute_except)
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
                    notes.is_weight, notes.is_parameter = is_weight(x), isinstance(x, nn.Parameter)
        written = [d.mutated_input for d in described if isinstance(d, descriptors.InputMutationAOTOutput)]
        written += [node.meta["desc"] for node in arguments if write_to(node)]
        access = Access([node.meta["desc"] for node in arguments if node.users], written)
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
        return Captured(program, arguments, access)

    def check(self, access: Access) -> set[int]:
        """Refuses the writes that these arguments cannot take, and returns the storages that are written."""
        read, written = ([self._argument(each) for each in descriptions] for descriptions in access)
        return check_writes(written, [x for _, x in read], self.where)

    def _argument(self, description: Any) -> tuple[str, Any]:
        """The name and the value of an input."""
        if isinstance(description, HeldInput):
            return self.held[description.number].name, self.held_tensors[description.number]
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
                return self.unreduced.get(x, Placed.of(x).settled()) if is_gradient else Placed.of(x)
        return None


def is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or (x.requires_grad and x.is_leaf)


def described_results(graph: fx.Graph) -> list[Any]:
    """An inference graph has lost its tokens already, but not their descriptions."""
    output = graph.output_node()
    described = output.meta["desc"]
    return [each for each in described if len(described) == len(output.args[0]) or not isinstance(each, TOKENS)]
