"""Ops that make a tensor from nothing: each rank makes only its shard."""

from typing import Any

import torch
from torch import Tensor

from spmd_compiler.local import noise
from spmd_compiler.local.site import Site
from spmd_compiler.rules.notation import rule
from spmd_compiler.sharding import ops

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(site: Site, shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    return site.op(site.results[0].shape, *args, **kwargs)


def _empty_strided(site: Site, shape: Any, stride: Any, **kwargs: Any) -> Tensor:
    return torch.empty(site.results[0].shape, **kwargs)


def _iota(site: Site, length: Any, *, start: Any, step: Any, dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
    return (site.results[0].positions(0, device) * step + start).to(dtype)


def _random(site: Site, seed: Tensor, shape: Any, kind: str, dtype: torch.dtype) -> Tensor:
    positions = [site.results[0].positions(dim, seed.device) for dim in range(len(shape))]
    return noise.draw(seed, shape, positions, kind, dtype)


rule(aten.full.default, " -> ...", local=_filled)
rule(aten.empty.memory_format, " -> ...", local=_filled)
rule(aten.empty_strided.default, " -> ...", local=_empty_strided)
rule(prims.iota.default, " -> n", local=_iota)
rule(ops.random, "... -> ...", local=_random)
