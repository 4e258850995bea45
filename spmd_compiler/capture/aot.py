"""Runs AOTAutograd on the global program, and hands the graphs that it calls back with to the compiler.

At run time its wrappers get the DTensors themselves. All that they know of them is right, because it is global.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import TracingContext

from spmd_compiler import compiler
from spmd_compiler.capture import inductor
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.capture.reading import TOKENS, Trace, described_results
from spmd_compiler.capture.results import Dependencies
from spmd_compiler.ir.nodes import is_random, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.passes.compare import compare
from spmd_compiler.runtime.absent import without_data
from spmd_compiler.runtime.calling import Boxed, on_dtensors, run_eagerly
from spmd_compiler.runtime.executable import with_groups

_AOT_CONFIG = {
    "cse": False,  # it would undo regathering; we run it before planning
    "remat_using_tags_for_fwd_loss_bwd_graph": False,  # a pass of ours
    "unlift_effect_tokens": True,  # as Inductor needs
}


def run_aot(trace: Trace, **callbacks: Callable[..., Any]) -> Callable[..., Any]:
    with torch._functorch.config.patch(_AOT_CONFIG), inductor.configured(trace.options):
        backend = aot_autograd(**callbacks, decompositions=decompositions(), keep_inference_input_mutations=True)
        return backend(trace.module, trace.inputs)


class Compilation:
    """AOTAutograd calls either `_inference`, or `_partition`, `_forward` and, once it is needed, `_backward`."""

    def __init__(self, trace: Trace, lowers: bool) -> None:
        self.lowers, self.shared = lowers, inductor.SharedState()
        self.written_storages: set[int] = set()
        self.dependencies: Dependencies | None = None
        self.halves: dict[str, Program] = {}
        self.trace = trace
        self.call = run_aot(
            trace,
            inference_compiler=self._inference,
            partition_fn=self._partition,
            fw_compiler=self._forward,
            bw_compiler=self._backward,
        )
        del self.trace  # backward compiles later, and must not keep the first call's tensors alive

    def _read(self, module: fx.GraphModule) -> Program:
        program, _, self.written_storages = self.trace.read(module)
        return program

    def _inference(self, module: fx.GraphModule, _: Any) -> Boxed:
        return self._compile(self._read(module), "inference")

    def _partition(self, module: fx.GraphModule, inputs: Any, **kwargs: Any) -> list[fx.GraphModule]:
        meta = module.graph.output_node().meta
        module.graph = fx_graph_cse(module.graph)
        module.graph.output_node().meta = meta
        joint, count = compiler.advance(self._read(module), through=compare), kwargs["num_fwd_outputs"]
        described = described_results(joint.graph)
        kept = [index for index, each in enumerate(described) if not isinstance(each, TOKENS)]
        forward, backward = [index for index in kept if index < count], [index for index in kept if index >= count]
        order = [described[index] for index in forward]
        tangents = {n: order.index(n.meta["desc"].output) for n in joint.inputs if Notes(n).is_incoming_gradient}
        primals, outputs = [node for node in joint.inputs if Notes(node).name is not None], joint.outputs
        gradients = [outputs[index] for index, node in zip(backward, primals, strict=False) if is_tensor(node)]
        self.dependencies = Dependencies.of(
            joint.graph, tangents, [outputs[i] for i in forward], gradients, joint.where
        )

        partition = partitioners.min_cut_rematerialization_partition
        halves = compiler.split(
            joint, functools.partial(partition, module, inputs, compiler="inductor", **kwargs), count
        )
        for phase, half, results in zip(("forward", "backward"), halves, (forward, backward), strict=True):
            self.halves[phase] = dataclasses.replace(half, demands=tuple(joint.demands[index] for index in results))
        return [half.module for half in halves]

    def _forward(self, module: fx.GraphModule, _: Any) -> Boxed:
        metadata = TracingContext.get().fw_metadata
        metadata.subclass_tangent_meta[:] = [AnyTangent()] * len(metadata.subclass_tangent_meta)
        metadata.bw_donated_idxs = []
        return self._compile(dataclasses.replace(self.halves.pop("forward"), module=module), "forward")

    def _backward(self, module: fx.GraphModule, _: Any) -> Boxed:
        program = dataclasses.replace(self.halves["backward"], module=module)
        with inductor.configured(program.options):
            # Compiled autograd may yet inline the original, so that must not be scheduled.
            return self._compile(program.copy(), "backward")

    def _compile(self, program: Program, phase: str) -> Boxed:
        if not program.mesh.has_this_rank:
            return without_data(compiler.advance(program, through=compare))
        executable = compiler.compile_program(program, phase, self.lowers).executable
        if executable is None:
            return without_data(program)  # it is never called
        module = with_groups(executable.module, program.mesh)
        if program.options.inductor is None:
            return on_dtensors(run_eagerly(module), executable, program.mesh)
        device = torch.device(program.mesh.device_mesh.device_type)
        kernel = inductor.compile_local(module, executable.signature, device, phase, self.shared)
        return on_dtensors(kernel, executable, program.mesh)


class AnyTangent:
    """Takes the place of what AOTAutograd expects of an incoming gradient. Our own boundary converts it."""


def process_tangent(stock: Callable[..., Any], x: Any, expected: Any, *args: Any, **kwargs: Any) -> Any:
    return (x, [x]) if isinstance(expected, AnyTangent) else stock(x, expected, *args, **kwargs)


def save_draws(stock: Callable[..., list[fx.Node]], joint: fx.Graph, nodes: Any, **kwargs: Any) -> list[fx.Node]:
    """Under a memory budget the partitioner would recompute even what must be saved, and so draw anew."""
    draws = [node for node in joint.nodes if is_random(node) and nodes.is_required_fw(node)]
    drawn = [each for node in draws for each in ([node] if is_tensor(node) else node.users) if is_tensor(each)]
    is_ours = any(Notes(node).strategy for node in joint.nodes)
    return list(dict.fromkeys([*stock(joint, nodes, **kwargs), *(drawn if is_ours else ())]))
