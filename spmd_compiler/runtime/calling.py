"""Calls a compiled local graph on DTensors."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from spmd_compiler.runtime.agreement import checker, reporting_lost_ranks
from spmd_compiler.runtime.boundary import Boundary, new_dtensor, plain_gradient
from spmd_compiler.runtime.driver import Boxed
from spmd_compiler.runtime.executable import Executable
from spmd_compiler.sharding.mesh import Mesh


def on_dtensors(kernel: Boxed, executable: Executable, mesh: Mesh) -> Boxed:
    """`kernel` runs the executable's graph."""
    where, _, _, signature, agreement = executable
    check = checker(agreement, mesh, where) if agreement else None
    inputs = {index: Boundary(form, mesh) for index, form in signature.inputs.items()}
    written = {index: inputs[index] for index in signature.written}
    # Inputs whose placements and shape are guarded, so that only the strides of the local tensor are in doubt.
    direct = [
        (index, boundary.entering(boundary.shape)[1], boundary)
        for index, boundary in inputs.items()
        if boundary.is_fixed and index not in signature.gradients
    ]
    converted: dict[int, Callable[[Any], Tensor]]
    converted = {index: functools.partial(plain_gradient, order) for index, order in signature.gradients.items()}
    converted |= {i: each.unwrap for i, each in inputs.items() if not each.is_fixed or i in signature.gradients}
    outputs = {index: Boundary(form, mesh) for index, form in signature.results.items()}
    specs = [(index, each.spec(each.shape)) for index, each in outputs.items() if each.is_fixed]
    wrapped = [(index, each) for index, each in outputs.items() if not each.is_fixed]

    def run(args: list[Any]) -> list[Any]:
        with reporting_lost_ranks(where):
            return call(args)

    def call(args: list[Any]) -> list[Any]:
        if check:
            check(args)
        kept = [(result, args[index]) for result, index in signature.passed_through.items()]
        args += [args[index].shape[dim] for index, dim in signature.sizes]
        copies = []
        for index, strides, boundary in direct:
            local = args[index]._local_tensor
            if type(local) is not Tensor or local.stride() != strides:
                local = boundary.unwrap(args[index])
                if index in written:
                    copies.append((written[index], args[index], local))
            args[index] = local
        for index, convert in converted.items():
            local = convert(args[index])
            if index in written:
                copies.append((written[index], args[index], local))
            args[index] = local
        local = None  # so that the graph can free it

        results = list(kernel(args))

        for boundary, x, local in copies:
            boundary.write_back(x, local)
        for index, spec in specs:
            results[index] = new_dtensor(DTensor, results[index], spec, requires_grad=False)
        sizes = iter(results[signature.result_count :])
        for index, boundary in wrapped:
            shape = tuple(next(sizes) for _ in boundary.order) if boundary.shape is None else boundary.shape
            results[index] = boundary.wrap(results[index], shape)
        for index, x in kept:
            results[index] = x
        return results[: signature.result_count]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def run_eagerly(module: fx.GraphModule) -> Boxed:
    fx._lazy_graph_module._LazyGraphModule.force_recompile(module)  # or its first call would run global module hooks

    def run(args: list[Any]) -> Any:
        arguments = args[:]
        args.clear()
        return [x.detach() if isinstance(x, Tensor) else x for x in module.forward(*arguments)]

    return run
