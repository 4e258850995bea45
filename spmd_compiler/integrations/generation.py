"""Hugging Face's `generate()` for a distributed model."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.adapters import base_model
from spmd_compiler.runtime.agreement import first_ranks_generator
from spmd_compiler.sharding.mesh import Mesh
lazy from spmd_compiler.capture.fragments import expect_changes, with_own_cache, with_recompile_limit

MOST_GRAPHS = 64  # prompts and later tokens, for each kind of cache, with sizes of 1 apart from the others
_TOKENS = [f"{side}{name}" for side in ("", "decoder_") for name in ("input_ids", "attention_mask", "position_ids")]

_compiled: weakref.WeakKeyDictionary[nn.Module, dict[str, Callable[..., Any]]] = weakref.WeakKeyDictionary()


def generate(
    model: Any, /, *args: Any, backend: str = "spmd", options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Any:
    """`model.generate(*args, **kwargs)` with a compiled forward pass. Every rank passes the same plain tensors."""
    meshes = [x.device_mesh for x in model.parameters() if isinstance(x, DTensor)]
    if not meshes:
        raise SpmdError("generate takes a model whose parameters are DTensors; call distribute first")

    def compiled(module: nn.Module) -> Callable[..., Any]:
        known, key = _compiled.setdefault(module, {}), repr((backend, options))
        if key not in known:
            known[key] = torch.compile(with_own_cache(_forward), backend=backend, options=options and dict(options))
        return functools.wraps(module.forward)(functools.partial(known[key], module.forward))

    with contextlib.ExitStack() as stack:
        for module in [base_model(model), *([model.get_encoder()] if model.config.is_encoder_decoder else [])]:
            stack.enter_context(mock.patch.object(module, "forward", _outside_compiled_code(compiled(module), module)))
        stack.enter_context(with_recompile_limit(MOST_GRAPHS))
        stack.enter_context(first_ranks_generator(Mesh.covering(meshes)))  # so that all ranks sample alike
        stack.enter_context(implicit_replication())  # beam search reorders the cache by plain indices
        return model.generate(*args, **({"disable_compile": True} | kwargs))


def _outside_compiled_code(compiled: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """An encoder is called by `generate`, but may also be called from inside the model's own graph."""
    stock = module.forward

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        _mark_rows_and_lengths([args, kwargs.get("encoder_outputs"), *map(kwargs.get, _TOKENS)], _cache_in(kwargs))
        return compiled(*args, **kwargs)

    return forward


def _mark_rows_and_lengths(inputs: Any, cache: Any) -> None:
    """They are symbolic from the first call on, so that other prompts compile nothing."""
    cached = [getattr(layer, name, None) for layer in _layers_of(cache) for name in ("keys", "values")]
    for x in (*pytree.tree_leaves(inputs), *cached):
        if isinstance(x, Tensor) and x.ndim:
            is_mask = x.ndim == 4 and x.shape[1] == 1 and not any(x is each for each in cached)
            expect_changes(x, (0, 2, 3) if is_mask else (0, 2) if x.ndim == 4 else range(min(x.ndim, 2)))


def _cache_in(named: Mapping[str, Any]) -> Any:
    return named["cache"] if "cache" in named else named.get("past_key_values")


def _layers_of(cache: Any) -> list[Any]:
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if hasattr(cache, "is_updated") else [cache]
    return [layer for part in parts for layer in getattr(part, "layers", ())]


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The cache stays distributed. All else comes back whole, since the search for tokens runs on plain tensors."""
    output = forward(*args, **kwargs)
    anchor = output[0]
    for layer in _layers_of(_cache_in(output)):
        keys = getattr(layer, "keys", None)
        stays_in_place = isinstance(keys, DTensor) and layer.is_compileable
        if isinstance(keys, Tensor) and keys.ndim == 4 and not stays_in_place:
            layer.keys, layer.values = (_by_heads(x.contiguous(), anchor) for x in (keys, layer.values))
    return type(output)(**{name: _whole(value) for name, value in output.items()})


def _whole(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_whole, value))
    return value.full_tensor() if isinstance(value, DTensor) else value


def _by_heads(x: Tensor, anchor: DTensor) -> Tensor:
    """Over the last mesh dimension, if that divides the heads. A static cache is born as plain zeros."""
    x, mesh = x if isinstance(x, DTensor) else x + anchor.new_zeros((), dtype=x.dtype), anchor.device_mesh
    if x.shape[1] % mesh.size(mesh.ndim - 1):
        return x
    return x.redistribute(placements=[*[Replicate()] * (mesh.ndim - 1), Shard(1)])
