"""Calls a compiled local graph on DTensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd_compiler.runtime.agreement import reporting_lost_ranks
from spmd_compiler.runtime.boundary import Boundary, new_dtensor

Boxed = Callable[[list[Any]], Any]  # takes its arguments as a list, and empties it


@dataclasses.dataclass
class Signature:
    """How the arguments and results of a global graph map to those of its local graph. All keys are positions."""

    # Inputs whose placements and shape are guarded, so that only the strides of the local tensor are in doubt.
    direct: list[tuple[int, tuple[int, ...], Boundary]] = dataclasses.field(default_factory=list)
    converted: list[tuple[int, Callable[[Any], Any]]] = dataclasses.field(default_factory=list)
    written: dict[int, Boundary] = dataclasses.field(default_factory=dict)
    sizes: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # (input, dim), appended to the arguments
    static_results: list[tuple[int, Any]] = dataclasses.field(default_factory=list)  # with their specs
    other_results: list[tuple[int, Boundary, int]] = dataclasses.field(default_factory=list)  # their sizes are appended
    passed_through: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # (result, input)
    result_count: int = 0


def on_dtensors(compiled: Boxed, signature: Signature, where: str, check: Callable[[list[Any]], None] | None) -> Boxed:
    direct, converted, written, count = signature.direct, signature.converted, signature.written, signature.result_count

    def run(args: list[Any]) -> list[Any]:
        with reporting_lost_ranks(where):
            return call(args)

    def call(args: list[Any]) -> list[Any]:
        if check:
            check(args)
        kept = [(result, args[index]) for result, index in signature.passed_through]
        args += [args[index].shape[dim] for index, dim in signature.sizes]
        copied = []
        for index, strides, boundary in direct:
            local = args[index]._local_tensor
            if type(local) is not Tensor or local.stride() != strides:
                local = boundary.unwrap(args[index])
                if index in written:
                    copied.append((written[index], args[index], local))
            args[index] = local
        for index, convert in converted:
            local = convert(args[index])
            if index in written:
                copied.append((written[index], args[index], local))
            args[index] = local
        local = None  # so that the graph can free it

        results = list(compiled(args))

        for boundary, x, local in copied:
            boundary.write_back(x, local)
        for index, spec in signature.static_results:
            results[index] = new_dtensor(DTensor, results[index], spec, requires_grad=False)
        position = count
        for index, boundary, ndim in signature.other_results:
            results[index] = boundary.wrap(results[index], tuple(results[position : position + ndim]))
            position += ndim
        for index, x in kept:
            results[index] = x
        return results[:count]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
