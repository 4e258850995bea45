"""Runs a graph on a rank that is outside its mesh. As in eager, its DTensors have a shape and no data there."""

from typing import Any

import sympy
import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError, source_line
from spmd_compiler.ir.nodes import SIZE_QUERIES, is_input_write, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.runtime.driver import Boxed
from spmd_compiler.sharding import ops
from spmd_compiler.sharding.mesh import Placed


def without_data(program: Program) -> Boxed:
    """A plain result that is computed from a DTensor's data is empty, as in eager."""
    saved = program.outputs[len(program.demands) :]
    placed = [
        *program.demands,
        *(is_tensor(x) and Notes(x).distributed and program.placed_as_laid_out(x) for x in saved),
    ]
    gives_gradients = any(Notes(node).is_incoming_gradient for node in program.inputs)

    def run(args: list[Any]) -> list[Any]:
        shapes = _Shapes(program.module)
        results = list(shapes.run(*args))
        for index, (node, demand) in enumerate(zip(program.outputs, program.demands, strict=False)):
            if node in shapes.unknown and is_tensor(node) and not (demand or gives_gradients):
                results[index] = results[index].new_empty(0)
        return [_empty(x, each) if isinstance(each, Placed) else x for x, each in zip(results, placed, strict=True)]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _empty(x: torch.Tensor, placed: Placed) -> DTensor:
    strides = torch._prims_common.make_contiguous_strides_for(x.shape)
    return DTensor.from_local(x.new_empty(0), placed.mesh, placed.placements, shape=x.shape, stride=strides)


class _Shapes(fx.Interpreter):
    """Plain tensors are computed as usual. One whose data this rank lacks is a single zero, expanded to its shape."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.sizes: dict[sympy.Expr, int] = {}
        self.unknown: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        value = node.meta.get("val")
        if node.op == "placeholder":
            x = super().run_node(node)
            if Notes(node).is_incoming_gradient and not isinstance(x, DTensor) and not x.numel():
                self.unknown.add(node)
            else:
                pairs = zip(value.shape, x.shape, strict=True) if is_tensor(node) else [(value, x)]
                self.sizes.update({size.node.expr: real for size, real in pairs if isinstance(size, torch.SymInt)})
        elif node.op == "output":
            return super().run_node(node)
        sources = [] if node.target in SIZE_QUERIES else node.all_input_nodes
        if Notes(node).distributed or node.target is ops.to_local or not self.unknown.isdisjoint(sources):
            self.unknown.add(node)
        if node not in self.unknown:
            return x if node.op == "placeholder" else super().run_node(node)
        if is_input_write(node) and not Notes(node.args[0]).distributed:
            raise SpmdError(f"At {source_line(node)}, a rank outside the mesh writes data that it does not have.")
        return pytree.tree_map(self._nothing, value)

    def _nothing(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros((), dtype=value.dtype, device=value.device).expand([*map(self._nothing, value.shape)])
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = value.node.expr
            return value.node.pytype(expression.subs({s: self.sizes.get(s, 0) for s in expression.free_symbols}))
        return value
