"""How a tensor enters a trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import VariableTracker
from torch._subclasses.meta_utils import safe_grad
from torch.distributed.tensor import DTensor

from spmd_compiler.capture import backward, batches, guards, slots
from spmd_compiler.runtime.views import CopiedView, replay


def wrap_tensor(stock: Callable[..., Any], builder: Any, x: torch.Tensor) -> Any:
    if isinstance(x, CopiedView):
        replays = x.can_be_replayed()
        guards.require(builder.source, lambda x: type(x) is CopiedView and x.can_be_replayed() == replays, "is a view")
        if replays and not builder.tx.output.should_exit:  # by then it is only passed on, and nothing can be inlined
            return _view_of_base(builder, x)
    slots.share_changes(builder.tx, builder.source, x)
    batches.mark_sizes(builder.tx, builder.source.name, x)
    variable = guards.wrap_dtensor(stock, builder, x) if isinstance(x, DTensor) else stock(builder, x)
    guards.inputs_of(builder.tx).append(guards.Input(builder.source, x, variable))
    backward.record_leaf(builder, x, variable)
    return variable


def _view_of_base(builder: Any, view: CopiedView) -> Any:
    """The graph takes the base and makes the view again. Reads and writes then mean what they do on one device."""
    tx = builder.tx.output.current_tx
    if tx.output.current_tracer is not tx.output.root_tracer:
        unimplemented(gb_type="view across shards", context=view.made_at, explanation="It enters a subgraph.", hints=[])
    parts = [VariableTracker.build(tx, getattr(view, n), AttrSource(builder.source, n)) for n in ("base", "steps")]
    return variables.UserFunctionVariable(replay).call_function(tx, parts, {})


def forget_gradient(stock: Callable[[Any], bool], x: Any) -> bool:
    """Dynamo gives up on a tensor whose gradient has another dtype, though it reads gradients from the real tensor."""
    return stock(x) and getattr(safe_grad(x), "dtype", None) == x.dtype


def keep_pending_shards(stock: Callable[..., Any], x: Any, *args: Any) -> Any:
    """AOTAutograd would wait for a DTensor's pending collective by rebuilding it. Our boundary waits."""
    return x if isinstance(x, DTensor) else stock(x, *args)
