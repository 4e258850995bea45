"""From a planned global graph to a function of DTensors."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from spmd_compiler import passes
from spmd_compiler.ir.program import DISTRIBUTED, INCOMING_GRADIENT, PLACED, Program, is_input_write, is_tensor
from spmd_compiler.local import shards
from spmd_compiler.passes.lower import Lowering, lower
from spmd_compiler.runtime.boundary import Boundary, plain_gradient
from spmd_compiler.runtime.calling import Signature
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.layout import local_shape
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import is_static
from spmd_compiler.sharding.strides import dense, dense_strides


class LocalProgram:
    """One rank's graph, its example inputs, and how to call it."""

    def __init__(self, program: Program, placed: list[Placed | None], saved_from: int, decompositions: dict) -> None:
        """`placed` describes the results. From `saved_from` on, they are saved for backward."""
        passes.run(passes.ORDERING, program)
        self.program, self.placed, self.saved_from = program, placed, saved_from
        self.signature = Signature(result_count=len(placed))
        self.placeholders = program.graph.find_nodes(op="placeholder")
        self.gives_gradients = any(node.meta.get(INCOMING_GRADIENT) for node in self.placeholders)
        written = {node.args[0] for node in program.graph.nodes if is_input_write(node)}
        with program.fake_mode:
            self.inputs = [self._input(index, node, node in written) for index, node in enumerate(self.placeholders)]
        self.inputs += self._unbound_sizes()
        self.module = lower(program, self.inputs, self._results, decompositions)

    def _boundary(self, node: fx.Node, placed: Placed) -> Boundary:
        shape, dtype = self.program.type_of(node)
        regular = self.program.mesh.regular(placed, shape)
        return Boundary(placed, regular, dtype, self.program.order_of(node), is_static(*shape))

    def _input(self, index: int, node: fx.Node, written: bool) -> Any:
        program, signature, value = self.program, self.signature, node.meta.get("val")
        if not is_tensor(node):
            return value
        is_gradient, order = node.meta.get(INCOMING_GRADIENT), program.order_of(node)
        if not (placed := node.meta.get(PLACED)):
            if not is_gradient:
                return value.detach()
            signature.converted.append((index, functools.partial(plain_gradient, order)))
            return value.new_empty_strided(value.shape, dense_strides(value.shape, order))
        boundary, shape = self._boundary(node, placed), program.type_of(node).shape
        if boundary.static:
            sizes = boundary.shard_shape(shape)
        else:
            sizes = tuple(map(program.symint, local_shape(shape, program.layout_of(node), program.mesh.ranks)))
        strides = dense_strides(sizes, order)
        if boundary.static and boundary.is_regular and not is_gradient:
            signature.direct.append((index, strides, boundary))
        else:
            signature.converted.append((index, boundary.unwrap))
        if written:
            signature.written[index] = boundary
        return value.new_empty_strided(sizes, strides)

    def _unbound_sizes(self) -> list[torch.SymInt]:
        """A local shape does not give away the global one, so global sizes must be arguments."""
        bound, extra = {x.node.expr for x in self.inputs if isinstance(x, torch.SymInt)}, []
        for index, node in enumerate(self.placeholders):
            for dim, size in enumerate(node.meta["val"].shape if is_tensor(node) else ()):
                if isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol):
                    if size.node.expr not in bound:
                        self.signature.sizes.append((index, dim))
                        extra.append(size)
                    bound.add(size.node.expr)
        return extra

    def _results(self, lowering: Lowering) -> list[Any]:
        results, signature = lowering.outputs, self.signature
        sizes: list[Any] = []
        for index, (node, placed) in enumerate(zip(self.program.graph.output_node().args[0], self.placed, strict=True)):
            if not is_tensor(node):
                continue
            if node.op == "placeholder" and index >= self.saved_from:
                signature.passed_through.append((index, self.placeholders.index(node)))
                results[index] = None
                continue
            if node.target is ops.reshard:  # a slice would keep all of its base alive, or alias an input
                results[index] = results[index].clone()
            if placed:
                boundary, shape = self._boundary(node, placed), self.program.type_of(node).shape
                if boundary.static:
                    results[index] = shards.trim(results[index], boundary.shard_shape(shape))
                if boundary.static and boundary.is_regular:
                    signature.static_results.append((index, boundary.spec(shape)))
                else:
                    signature.other_results.append((index, boundary, len(shape)))
                    sizes += map(lowering.evaluate, shape)
            if (placed or node.meta.get(DISTRIBUTED)) and results[index].layout is torch.strided:
                results[index] = dense(results[index].resolve_conj(), self.program.order_of(node))
        return self._unshared(results) + sizes

    def _unshared(self, results: list[Any]) -> list[Any]:
        """Autograd keeps a gradient that nothing else refers to, and cannot see that two DTensors hold one shard."""
        if self.gives_gradients:
            taken = {x.untyped_storage()._cdata for x in self.inputs if _is_strided(x)}
            for index, x in enumerate(results):
                if _is_strided(x) and x.untyped_storage()._cdata in taken:
                    results[index] = x.clone()
                elif _is_strided(x):
                    taken.add(x.untyped_storage()._cdata)
        return results


def _is_strided(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def run_eagerly(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        arguments = args[:]
        args.clear()
        return [x.detach() if isinstance(x, torch.Tensor) else x for x in module.forward(*arguments)]

    return run
