"""Collectives on CUDA tensors. gloo carries them. A buffer that is touched too early shows every time."""

import collections
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tools.gpu_stand_in import cuda_graphs, log
from tools.gpu_stand_in.operators import (
    all_on_host,
    fill,
    named_arguments,
    on_device,
    operators_in,
    replace_kernel,
    tensors_in,
)

functional = torch.ops._c10d_functional


class _Flight:
    """On a GPU, a collective may read and write at any time until its wait. Here its results hold NaN until then."""

    def __init__(self, start: log.Start, sent: list[Tensor], results: list[Tensor]) -> None:
        self.start = start
        self.results = results
        self.buffers = [*sent, *results]

    def depart(self, arrived: Any) -> None:
        self.arrived = arrived
        for result in self.results:
            result.fill_(torch.nan if result.is_floating_point() else 1)
        self.contents = list(map(_bytes_of, self.buffers))

    def land(self) -> None:
        if not all(map(torch.equal, map(_bytes_of, self.buffers), self.contents, strict=True)):
            raise RuntimeError(f"a buffer of {self.start} was written before its wait")
        fill(self.results, self.arrived)


# By the address of a result's storage. As NCCL's work does, an entry keeps the buffers alive.
_flights: dict[int, list[tuple[_Flight, list[Tensor]]]] = collections.defaultdict(list)


def install() -> None:
    for op in operators_in("c10d"):
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            replace_kernel(op, _run_at_once)
    for op in operators_in("_c10d_functional"):
        if any(formal.name == "group_name" for formal in op._schema.arguments):
            replace_kernel(op, _start)
    replace_kernel(functional.wait_tensor.default, _wait)
    dist.ProcessGroup._device_types = property(lambda _: [torch.device("cuda")])  # as NCCL's groups say


def _run_at_once(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A process group's own method. It works in place, and returns some of its arguments and then a `Work`."""
    host_args = all_on_host(args)

    def communicate() -> Any:
        results = op(*host_args, **kwargs)
        dist.Work.unbox(pytree.tree_leaves(results)[-1]).wait()
        return results

    group = dist.ProcessGroup.unbox(named_arguments(op, args, kwargs)["process_group"])
    log.add(log.Wait(_note_start(op, group.group_name, tensors_in(args))))
    cuda_graphs.remember(communicate)
    originals = dict(zip(map(id, tensors_in(host_args)), tensors_in(args), strict=True))
    return pytree.tree_map_only(Tensor, lambda x: originals[id(x)], communicate())


def _start(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(op, args, kwargs)
    communicate = _on_copies(op, all_on_host(given))
    arrived = communicate()
    written = [given[formal.name] for formal in op._schema.arguments if formal.is_write]
    results = written[0] if written else pytree.tree_map_only(Tensor, on_device, arrived)
    buffers, group = tensors_in((args, results)), given["group_name"]
    start = _note_start(op, getattr(group, "group_name", group), buffers)
    flight = _Flight(start, all_on_host(tensors_in(args)), all_on_host(tensors_in(results)))
    flight.depart(arrived)
    cuda_graphs.remember(lambda: flight.depart(communicate()))
    _flights[tensors_in(results)[0].untyped_storage().data_ptr()].append((flight, buffers))
    return results


def _on_copies(op: OpOverload, given: dict[str, Any]) -> Callable[[], Any]:
    def communicate() -> Any:
        pending = op(**pytree.tree_map_only(Tensor, Tensor.clone, given))
        return pytree.tree_map_only(Tensor, functional.wait_tensor, pending)

    return communicate


def _wait(_: OpOverload, x: Tensor) -> Tensor:
    for flight, _buffers in _flights.pop(x.untyped_storage().data_ptr(), ()):
        cuda_graphs.run(flight.land)
        log.add(log.Wait(flight.start))
    return x


def _note_start(op: OpOverload, group: str, buffers: list[Tensor]) -> log.Start:
    start = log.Start(op._opname.removesuffix("_"), group, buffers[0].dtype, max(x.nbytes for x in buffers))
    log.add(start)
    return start


def _bytes_of(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
