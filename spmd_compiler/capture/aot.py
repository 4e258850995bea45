"""Runs AOTAutograd on the global program, and hands the graphs that it calls back with to the compiler.

At run time its wrappers get the DTensors themselves. All that they know of them is right, because it is global.
"""

import contextlib
import contextvars
import dataclasses
import functools
import pickle
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode

from spmd_compiler import compiler
from spmd_compiler.base.options import Options
from spmd_compiler.capture import caching, inductor
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.capture.held import Place, fetch
from spmd_compiler.capture.reading import TOKENS, Access, Trace, described_results
from spmd_compiler.capture.results import Dependencies
from spmd_compiler.capture.templates import CannotHold
from spmd_compiler.ir.nodes import is_random, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors
from spmd_compiler.ir.roles import write_to
from spmd_compiler.passes.compare import compare
from spmd_compiler.runtime import progress
from spmd_compiler.runtime.absent import without_data
from spmd_compiler.runtime.calling import on_dtensors, run_eagerly
from spmd_compiler.runtime.driver import Boxed, drive
from spmd_compiler.runtime.executable import Executable, bindings, with_groups
from spmd_compiler.sharding.mesh import Mesh

_AOT_CONFIG = {
    "cse": False,  # it would undo regathering; we run it before planning
    "remat_using_tags_for_fwd_loss_bwd_graph": False,  # a pass of ours
    "unlift_effect_tokens": True,  # as Inductor needs
}


_CACHING = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}  # an entry has both passes

_loading: contextvars.ContextVar[Compilation] = contextvars.ContextVar("loading")


def run_aot(trace: Trace, **callbacks: Callable[..., Any]) -> Callable[..., Any]:
    with torch._functorch.config.patch(_AOT_CONFIG), inductor.configured(trace.options), trace.templates.in_use():
        backend = aot_autograd(**callbacks, decompositions=decompositions(), keep_inference_input_mutations=True)
        return backend(trace.module, trace.inputs)


class _Contents(NamedTuple):
    phase: str
    executable: Executable  # without its local graphs
    kernels: list[Any]
    access: Access
    dependencies: Dependencies | None


class _Entry(OutputCode):
    """A compiled graph as AOTAutograd's cache keeps it."""

    def __init__(self, run: Any, contents: Any) -> None:
        self.run, self.contents, self._boxed_call = run, contents, True

    def __call__(self, args: list[Any]) -> Any:
        return self.run(args)

    def prepare_for_serialization(self) -> None:
        data = pickle.dumps(self.contents._replace(kernels=list(map(inductor.storable, self.contents.kernels))))
        self.run, self.contents = None, (data, zlib.crc32(data))

    def post_compile(self, *_: Any) -> None:
        """If this raises, the graph is compiled anew."""
        data, checksum = self.contents
        if zlib.crc32(data) != checksum:
            raise ValueError("the entry is damaged")
        self.run, self.contents = _loading.get().load(pickle.loads(data)), None


class Compilation:
    """AOTAutograd calls either `_inference`, or `_partition`, `_forward` and `_backward`, or its cache calls `load`."""

    def __init__(self, trace: Trace, lowers: bool) -> None:
        self.lowers, self.shared, self.trace = lowers, inductor.SharedState(), trace
        self.held, self.mesh = trace.held, trace.mesh
        self.access, self.written_storages = Access([], []), set[int]()
        self.dependencies: Dependencies | None = None
        self.halves: dict[str, Program] = {}
        compilers = {"inference_compiler": self._inference, "fw_compiler": self._forward, "bw_compiler": self._backward}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._inductor.config.patch(caching.own_targets()))
            self.is_cached = trace.mesh.has_this_rank and bool(key := caching.key_of(trace))
            if self.is_cached:
                trace.module.spmd_key = key  # the stock key covers the module's attributes
                stack.enter_context(torch._functorch.config.patch(_CACHING))
                stack.enter_context(_loading.set(self))
                compilers = {name: SerializableAOTDispatchCompiler(_Entry, each) for name, each in compilers.items()}
            self.call = run_aot(trace, partition_fn=self._partition, **compilers)
        del self.trace  # backward may compile later, and must not keep the first call's tensors alive

    def load(self, contents: _Contents) -> Boxed:
        self.written_storages, self.dependencies = self.trace.check(contents.access), contents.dependencies
        kernels = [inductor.restored(each, contents.phase) for each in contents.kernels]
        return _with_held(_bound(contents.executable, kernels, self.trace.mesh, self.trace.options), self.held)

    def _read(self, module: fx.GraphModule) -> Program:
        program, _, self.access = self.trace.read(module)
        self.written_storages = self.trace.check(self.access)
        return program

    def _inference(self, module: fx.GraphModule, _: Any) -> Boxed:
        return self._compile(self._read(module), "inference")

    def _partition(self, module: fx.GraphModule, inputs: Any, **kwargs: Any) -> list[fx.GraphModule]:
        if self.trace.held:
            raise CannotHold
        self.trace.templates.expand(module)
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
        is_late = contextlib.nullcontext() if hasattr(self, "trace") else progress.compiling(program.where)
        with is_late, inductor.configured(program.options):
            # Compiled autograd may yet inline the original, so that must not be scheduled.
            return self._compile(program.copy(), "backward")

    def _compile(self, program: Program, phase: str) -> Boxed:
        if not program.mesh.has_this_rank:
            return _with_held(without_data(compiler.advance(program, through=compare)), self.held)
        executable = compiler.compile_program(program, phase, self.lowers).executable
        if executable is None:
            return without_data(program)  # it is never called
        modules = [with_groups(piece, program.mesh) for piece in executable.pieces]
        if program.options.inductor is None:
            kernels = list(map(run_eagerly, modules))
        else:
            device = torch.device(program.mesh.device_mesh.device_type)
            # CUDA graphs work in place on these, which they must for whatever a step writes to.
            static = [at for at, node in enumerate(program.inputs) if Notes(node).is_weight or write_to(node)]
            static = [] if executable.driver else static
            kernels = inductor.compile_pieces(modules, static, device, phase, self.shared)
        run = _with_held(_bound(executable, kernels, self.mesh, program.options), self.held)
        contents = _Contents(phase, executable._replace(pieces=[]), kernels, self.access, self.dependencies)
        return _Entry(run, contents) if self.is_cached else run


def _with_held(function: Boxed, places: list[Place]) -> Boxed:
    def run(args: list[Any]) -> Any:
        args += (held := fetch(places))
        torch.autograd.graph.increment_version(held)
        return function(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run if places else function


def _bound(executable: Executable, kernels: list[Boxed], mesh: Mesh, options: Options) -> Boxed:
    bare = [getattr(each, "current_callable", each) for each in kernels]  # without Inductor's bookkeeping for each call
    kernel = drive(executable.driver, bare, bindings(mesh)) if executable.driver else kernels[0]
    return on_dtensors(kernel if options.inductor is None else inductor.below_autograd(kernel), executable, mesh)


class AnyTangent:
    """Takes the place of what AOTAutograd expects of an incoming gradient. Our own boundary converts it."""


def process_tangent(stock: Callable[..., Any], x: Any, expected: Any, *args: Any, **kwargs: Any) -> Any:
    return (x, [x]) if isinstance(expected, AnyTangent) else stock(x, expected, *args, **kwargs)


def choose_saved(stock: Callable[..., list[fx.Node]], joint: fx.Graph, nodes: Any, **kwargs: Any) -> list[fx.Node]:
    """Micro-batches save only what backward cannot make anew.

    Other graphs also save their draws, which the partitioner would repeat under a memory budget.
    """
    if any(Notes(node).is_never_saved for node in joint.nodes):
        backward = [node for node in nodes.required_bw_nodes if node.op != "output"]
        again = ancestors(backward, lambda node: Notes(node).is_never_saved or not nodes.is_required_fw(node))
        read = {x for node in again for x in node.all_input_nodes} - again
        return [x for x in joint.nodes if x in read or (x in again and x in nodes.inputs)]
    draws = [node for node in joint.nodes if is_random(node) and nodes.is_required_fw(node)]
    drawn = [each for node in draws for each in ([node] if is_tensor(node) else node.users) if is_tensor(each)]
    is_ours = any(Notes(node).strategy for node in joint.nodes)
    return list(dict.fromkeys([*stock(joint, nodes, **kwargs), *(drawn if is_ours else ())]))
