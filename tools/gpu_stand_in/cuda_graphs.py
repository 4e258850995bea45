"""CUDA graphs, under Inductor's own manager. As on a GPU, a replay has the addresses and numbers of the capture."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor.graph_tree_backend import CUDAGraphTreeGraphInterface

_capturing: list[Graph] = []


class Graph:
    def __init__(self) -> None:
        self.work: list[Callable[[], Any]] = []
        self.generator_after_capture: torch.Tensor | None = None

    def replay(self) -> None:
        """Unlike a GPU, the stand-in does the work that it captures. That stands for the replay which follows."""
        if self.generator_after_capture is None:
            for work in self.work:
                work()
        else:
            torch.set_rng_state(self.generator_after_capture)  # Inductor has set it back
            self.generator_after_capture = None


def remember(work: Callable[[], Any]) -> None:
    """`work` repeats what has just been done. It must hold no CUDA tensor, whose memory is to be used again."""
    if _capturing:
        _capturing[-1].work.append(work)


def run(work: Callable[[], Any]) -> None:
    work()
    remember(work)


def install() -> None:
    CUDAGraphTreeGraphInterface.create_graph = lambda *_, **__: Graph()
    CUDAGraphTreeGraphInterface.capture = _capture


@contextlib.contextmanager
def _capture(_: Any, graph: Graph, *, stream: torch.cuda.Stream, pool: tuple[int, int], mode: Any) -> Iterator[None]:
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
    weakref.finalize(graph, torch._C._cuda_releasePool, 0, pool)
    _capturing.append(graph)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        _capturing.pop()
        graph.generator_after_capture = torch.get_rng_state()
        torch._C._cuda_endAllocateToPool(0, pool)
