"""`distribute`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler.api.constructors import require_repeatable
from spmd_compiler.api.initialization import initialize_shards, reset_parameters
from spmd_compiler.api.loading import Weights
from spmd_compiler.api.optimizers import optimizers_of, state_facts
from spmd_compiler.api.succession import Succession
from spmd_compiler.api.tensors import empty, from_first_rank, whole_from_first_rank
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules import adapters
from spmd_compiler.modules.matching import Rules, match_rules
from spmd_compiler.modules.names import assign, names_by_tensor
from spmd_compiler.modules.pipeline import placed_by
from spmd_compiler.planning.plans import Plan
from spmd_compiler.runtime.agreement import IDENTITY, failing_together, require_agreement
from spmd_compiler.sharding.mesh import Mesh, Placed


def distribute[Module: nn.Module](
    module: Module,
    mesh: DeviceMesh,
    rules: Rules | Plan,
    *,
    weights: str | os.PathLike | None = None,
    initialize: Callable[[Module], object] = reset_parameters,
) -> Module:
    """Makes every parameter a DTensor, placed by a plan or by the first `fnmatch` pattern that matches its name.

    Values are read shard by shard from `weights`, or else are the first rank's. What is still on the meta device is
    filled by `initialize`. Parameters that no pattern matches are replicated, and tied ones stay tied.
    Optimizers and other holders of the parameters go on with the new ones.
    """
    axes = Mesh(mesh)
    with failing_together(axes, "distribute"):
        if isinstance(rules, Plan):
            rules.check_fits(module, mesh)
        places = _place(module, mesh, rules.parameters if isinstance(rules, Plan) else rules)
        optimizers = optimizers_of(module)
        checkpoint = None if weights is None else Weights(weights, module)
    require_agreement(axes, _facts(places) | state_facts(optimizers, module), "distribute")
    made = _make_shards(module, axes, places, checkpoint, initialize)
    del checkpoint  # it holds the whole tensors

    with Succession(optimizers) as succession:
        while places:  # one at a time, so that each whole tensor is freed as its shard arrives
            _replace_next(module, places, made, succession)
    for name, parameter in module.named_parameters():
        vars(parameter).setdefault(IDENTITY, name)
    if isinstance(rules, Plan):
        rules.attach(module)
    return module


@dataclasses.dataclass(frozen=True)
class _Place:
    names: list[str]
    placed: Placed


def _place(module: nn.Module, mesh: DeviceMesh, rules: Rules) -> dict[Tensor, _Place]:
    """A parameter may be in its place already, if it is shared with a module that was distributed earlier."""
    names = names_by_tensor(module)
    if lazy := next((names[x][0] for x in names if nn.parameter.is_lazy(x)), None):
        raise SpmdError(f"cannot place {lazy}: it has no shape yet. Run the lazy module once before distribute.")
    placements = match_rules(module, mesh, rules)
    is_new = not all(isinstance(x, DTensor) for x in module.parameters())
    places = {}
    for x, aliases in names.items():
        placed = placed_by(mesh, placements.get(aliases[0]) or Placed.replicated(mesh).placements)
        if isinstance(x, DTensor) and isinstance(x, nn.Parameter) and not (is_new and Placed.of(x) == placed):
            raise SpmdError(f"cannot place {aliases[0]}: it is a DTensor already")
        places[x] = _Place(aliases, placed)
    return places


def _facts(places: Mapping[Tensor, _Place]) -> dict[str, str]:
    """All that decides which collectives follow."""
    facts = {}
    for x, place in places.items():
        notes = [f"{list(x.shape)} of {x.dtype} placed as {place.placed.placements}"]
        if x.is_meta:
            notes.append("on meta")
        if x.is_leaf and x.grad is not None:
            notes.append("with a gradient")
        facts[place.names[0]] = " ".join(notes)
    return facts


def _make_shards(
    module: nn.Module,
    mesh: Mesh,
    places: Mapping[Tensor, _Place],
    weights: Weights | None,
    initialize: Callable[[Any], object],
) -> dict[Tensor, DTensor]:
    """The shards of the tensors that are loaded or initialised. The module is left as it was."""
    keys = weights.keys if weights else {}
    require_agreement(mesh, {f"the key of {places[x].names[0]}": keys[x][0] for x in keys}, "distribute")
    with failing_together(mesh, "distribute"):
        loaded = {x: empty(x.shape, x.dtype, places[x].placed) for x in keys}
        blank = {x: empty(x.shape, x.dtype, places[x].placed) for x in places if x.is_meta and x not in loaded}
        if blank and initialize is reset_parameters:
            adapters.require_plain_start(module, blank)
            require_repeatable(module, blank.keys() & adapters.names_without_adapters(module))
        if weights:
            weights.read(loaded)
    if blank:
        initialize_shards(module, initialize, blank, loaded, mesh)
    return loaded | blank


def _replace_next(
    module: nn.Module, places: dict[Tensor, _Place], made: dict[Tensor, DTensor], succession: Succession
) -> None:
    x, place = places.popitem()
    shard = made.pop(x, None)
    if isinstance(x, DTensor) and shard is None:
        return
    if isinstance(x, nn.Parameter):
        values = from_first_rank(x, place.placed) if shard is None else shard
        assign(module, place.names, succession.parameter(x, values))
    else:
        values = whole_from_first_rank(x, place.placed.mesh) if shard is None else shard.to_local()
        assign(module, place.names, succession.buffer(x, values))
