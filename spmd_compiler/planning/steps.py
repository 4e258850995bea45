"""The step that is planned, captured as `torch.compile` will capture it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import Options
from spmd_compiler.ir.notes import Notes, Unpinned
from spmd_compiler.ir.program import Program
from spmd_compiler.planning.holdings import Holdings, stand_in
from spmd_compiler.planning.layers import Layers, folded, weigh
from spmd_compiler.sharding.mesh import Mesh, SimulatedMesh
lazy from spmd_compiler.capture.observe import capture_step


def ordinary_step(module: nn.Module, autocast: torch.dtype | None) -> Callable[..., Tensor]:
    """With clipping and AdamW. A module with nothing to train is only run."""
    trained = [x for x in module.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained) if trained else None

    def step(*args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            loss = _loss(module(*args, **kwargs))
        if optimizer:
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def _loss(output: Any) -> Tensor:
    """Without a loss of its own, a model is planned as if the mean square of its first result were one."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    first = next(x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
    return first.float().square().mean() if first.ndim else first


class TracedStep(NamedTuple):
    program: Program
    layers: Layers
    weights: dict[str, fx.Node]
    inputs: dict[str, fx.Node]
    cuts_state: bool  # not under a fused optimizer

    def copy(self) -> TracedStep:
        program = self.program.copy()
        copies = dict(zip(self.program.inputs, program.inputs, strict=True))
        weights, inputs = ({name: copies[node] for name, node in each.items()} for each in (self.weights, self.inputs))
        return self._replace(program=program, weights=weights, inputs=inputs)

    def on(self, mesh: Mesh, options: Options) -> TracedStep:
        demands = tuple(demand and Unpinned(mesh.device_mesh) for demand in self.program.demands)
        program = dataclasses.replace(self.program, mesh=mesh, options=options, demands=demands, _memos={})
        return self._replace(program=program)


@dataclasses.dataclass
class Job:
    step: Callable[..., Any]
    inputs: Any
    holdings: Holdings
    module: nn.Module
    mesh: Mesh  # any of those that are searched
    device_type: str

    def trace(self, layers: Layers) -> TracedStep:
        """The module, the optimizers and the inputs are left as they were."""
        mesh = SimulatedMesh(self.mesh.ranks, self.mesh.names, rank=-1).device_mesh
        inputs: dict[str, Tensor] = {}

        def lend(path: tuple, x: Any) -> Any:
            name = ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)
            return inputs.setdefault(name, stand_in(x, mesh)) if isinstance(x, Tensor) else x

        given = dict(self.inputs) if isinstance(self.inputs, Mapping) else self.inputs
        given = pytree.tree_map_with_path(lend, (given,) if isinstance(given, Tensor) else given)
        with (
            contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            folded(self.module, layers),
            self.holdings.lent(self.module, mesh),
            torch.enable_grad(),
        ):
            program, arguments, _ = capture_step(self.step, *self._arguments(given), self.device_type)
            weights = dict(self.module.named_parameters())
            states = [each.state for each in self.holdings.optimizers]
            owners = {x: name for name, p in weights.items() for each in states for x in _state(each.get(p, {}))}
        nodes = {x: node for node, x in arguments.items()}
        if stray := next((node for node, x in arguments.items() if Notes(node).is_weight and x.is_meta), None):
            raise SpmdError(f"it holds {Notes(stray).name} other than through a module, an optimizer or a list")
        for x in owners.keys() & nodes.keys():
            Notes(nodes[x]).owner = owners[x]
        named = [
            {name: _named(program, nodes.get(x), x, name) for name, x in each.items()} for each in (weights, inputs)
        ]
        weigh(program, layers)
        groups = [group for each in self.holdings.optimizers for group in each.param_groups]
        return TracedStep(program, layers, named[0], named[1], not any(group.get("fused") for group in groups))

    def _arguments(self, given: Any) -> tuple[tuple, dict]:
        """A dict holds keyword arguments, unless the step takes it whole."""
        if not isinstance(given, dict):
            return tuple(given), {}
        try:
            inspect.signature(self.step).bind(**given)
        except TypeError:
            return (given,), {}
        return (), given


def _state(entries: Mapping[str, Any]) -> list[DTensor]:
    return [x for x in entries.values() if isinstance(x, DTensor)]


def _named(program: Program, node: fx.Node | None, x: Tensor, name: str) -> fx.Node:
    """What the step does not read takes memory all the same."""
    if node is None:
        with program.graph.inserting_before(), program.fake_mode:
            node = program.graph.placeholder(f"unread_{len(program.inputs)}")
            node.meta["val"] = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    notes = Notes(node)
    notes.name = name
    notes.is_weight = notes.is_parameter = isinstance(x, nn.Parameter)
    return node
