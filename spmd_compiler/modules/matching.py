"""Matches rules against the names of parameters."""

import fnmatch
import glob
from collections.abc import Iterable, Mapping

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import suggestion
from spmd_compiler.modules.names import names_by_tensor
from spmd_compiler.sharding.mesh import LayoutArgument, parse_placements

type Rules = Mapping[str, LayoutArgument]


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
