"""The `torch.compile` backends. Dynamo loads this module through an entry point, before it traces anything."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from spmd_compiler.capture import patches
from spmd_compiler.capture.graph import compile_graph

type Settings = Mapping[str, Any] | None


@patches.claim
def spmd(graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Settings = None) -> Callable:
    return compile_graph(graph, inputs, options or {}, mode, use_inductor=True)


@patches.claim
def spmd_eager(graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Settings = None) -> Callable:
    return compile_graph(graph, inputs, options or {}, mode, use_inductor=False)
