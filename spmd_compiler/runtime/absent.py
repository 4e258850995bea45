"""Runs a graph on a rank that is outside its mesh. As in eager, its DTensors have a shape and no data there."""

from typing import Any

import sympy
import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd_compiler import ops
from spmd_compiler.mesh import Placed
from spmd_compiler.program import DISTRIBUTED, Program
from spmd_compiler.runtime.calling import Boxed


def without_data(program: Program, placed: list[Placed | None]) -> Boxed:
    def run(args: list[Any]) -> list[Any]:
        results = _Shapes(program.module).run(*args)
        return [_empty(x, each) if each else x for x, each in zip(results, placed, strict=True)]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _empty(x: torch.Tensor, placed: Placed) -> DTensor:
    strides = torch._prims_common.make_contiguous_strides_for(x.shape)
    return DTensor.from_local(x.new_empty(0), placed.mesh, placed.placements, shape=x.shape, stride=strides)


class _Shapes(fx.Interpreter):
    """Plain tensors are computed as usual. A distributed one is a single zero, expanded to its shape."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.sizes: dict[sympy.Expr, int] = {}

    def run_node(self, node: fx.Node) -> Any:
        value, skipped = node.meta.get("val"), node.meta.get(DISTRIBUTED) or node.target is ops.to_local
        if node.op == "placeholder":
            x = super().run_node(node)
            pairs = zip(value.shape, x.shape, strict=True) if isinstance(value, torch.Tensor) else [(value, x)]
            self.sizes.update({size.node.expr: real for size, real in pairs if isinstance(size, torch.SymInt)})
            if not skipped:
                return x
        return pytree.tree_map(self._nothing, value) if skipped else super().run_node(node)

    def _nothing(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros((), dtype=value.dtype, device=value.device).expand([*map(self._nothing, value.shape)])
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = value.node.expr
            return value.node.pytype(expression.subs({s: self.sizes.get(s, 0) for s in expression.free_symbols}))
        return value
