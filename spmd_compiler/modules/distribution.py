"""`distribute`."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from spmd_compiler.errors import SpmdError
from spmd_compiler.mesh import LayoutArgument, Mesh, Placed, parse_placements
from spmd_compiler.modules.initialization import initialize_shards, reset_parameters
from spmd_compiler.modules.loading import Checkpoint
from spmd_compiler.modules.names import assign, names_by_tensor
from spmd_compiler.options import suggestion
from spmd_compiler.planning.plans import Plan
from spmd_compiler.runtime.agreement import failing_together, require_agreement

Rules = Mapping[str, LayoutArgument]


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
    """
    names, axes = names_by_tensor(module), Mesh(mesh)
    with failing_together(axes, "distribute"):
        if isinstance(rules, Plan):
            rules.check_fits(module, mesh)
        placements = match_rules(module, mesh, rules.parameters if isinstance(rules, Plan) else rules)
        for x, (name, *_) in names.items():
            if isinstance(x, DTensor) and isinstance(x, nn.Parameter):
                raise SpmdError(f"cannot place {name}: it is a DTensor already")
        checkpoint = None if weights is None else Checkpoint(weights, module)
    placed = {
        x: Placed(mesh, placements.get(each[0]) or Placed.replicated(mesh).placements) for x, each in names.items()
    }
    facts = {names[x][0]: f"{list(x.shape)} placed as {placed[x].placements}" + " on meta" * x.is_meta for x in names}
    require_agreement(axes, facts, "distribute")

    with failing_together(axes, "distribute"):
        made = {x: _empty(x, placed[x]) for x in (checkpoint.keys if checkpoint else ())}
        if checkpoint:
            checkpoint.read(made)
    blank = {x: _empty(x, placed[x]) for x in names if x.is_meta and x not in made}
    if blank:
        initialize_shards(module, initialize, blank, made, axes)
    made |= blank

    while names:  # one at a time, so that each whole tensor is freed as its shard arrives
        x, aliases = names.popitem()
        where = placed.pop(x)
        if isinstance(x, nn.Parameter):
            shard = made.pop(x) if x in made else dtensor.distribute_tensor(x.detach(), mesh, where.placements)
            assign(module, aliases, nn.Parameter(shard, x.requires_grad))
        else:
            assign(module, aliases, made.pop(x).to_local() if x in made else x.to(mesh.device_type))
    if isinstance(rules, Plan):
        rules.attach(module)
    return module


def match_rules(module: nn.Module, mesh: DeviceMesh, rules: Rules) -> dict[str, tuple[Placement, ...]]:
    """The placements of the parameters that a pattern matches, by their first names."""
    parameters = {x: names for x, names in names_by_tensor(module).items() if isinstance(x, nn.Parameter)}
    all_names = dict.fromkeys(name for names in parameters.values() for name in names)
    first_match: dict[str, tuple[int, LayoutArgument]] = {}
    for index, (pattern, layout) in enumerate(rules.items()):
        if not (matches := _matching(all_names, pattern)):
            nearest = suggestion(pattern, list(all_names), cutoff=0)
            raise SpmdError(f"the pattern {pattern!r} matches no parameter{nearest}")
        for name in matches:
            first_match.setdefault(name, (index, layout))
    placements = {}
    for x, names in parameters.items():
        if found := [first_match[name] for name in names if name in first_match]:
            try:
                placements[names[0]] = parse_placements(min(found, key=lambda match: match[0])[1], mesh, x.ndim)
            except SpmdError as error:
                raise SpmdError(f"cannot place {names[0]} of shape {list(x.shape)}: {error}") from None
    return placements


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """A plan names every parameter, so a plain name must not cost a search."""
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)] if glob.has_magic(pattern) else []


def _empty(like: Tensor, placed: Placed) -> DTensor:
    with torch.no_grad():
        return dtensor.empty(like.shape, dtype=like.dtype, device_mesh=placed.mesh, placements=placed.placements)
