"""What eager DTensor would answer. It is asked only when a program looks at placements, never by the solver."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _MaskPartial
from torch.nn.attention import SDPBackend, sdpa_kernel

from spmd_compiler.capture.origins import example, origin_of
from spmd_compiler.capture.recordings import require_full_trace
from spmd_compiler.capture.templates import repeated
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.shards import shard_shape
from spmd_compiler.sharding.sizes import UNKNOWN_SIZE


def placed_in_eager(fake: torch.Tensor) -> Placed:
    """Replicated where eager DTensor has no answer."""
    stack = [fake]
    with _eager_dtensor():
        while stack:
            origin = origin_of(stack[-1])
            assert origin
            if origin.placed or origin.advised:
                stack.pop()
                continue
            assert origin.node
            if any(source.target is repeated for source in origin.node.all_input_nodes):
                require_full_trace(InstructionTranslator.current_tx())
            unknown = [x for x in _dtensor_arguments(origin.node) if x is not stack[-1] and not _known(x)]
            stack += unknown
            if not unknown:
                result = _attempt(origin.node, lambda x: _stand_in(x, _known(x)))
                answered = isinstance(result, DTensor)
                origin.advised = _without_private_partials(result) if answered else Placed.replicated(origin.mesh)
    placed = _known(fake)
    assert placed
    return placed


def shares_storage(base: torch.Tensor, placed: Placed, chain: list[fx.Node]) -> bool:
    """Whether eager DTensor takes this chain of views of `base` without copying."""
    with _eager_dtensor():
        view = start = _stand_in(base, placed)
        for node in chain:
            if isinstance(example(node), torch.Tensor):
                view = _attempt(node, lambda x, last=view: last if origin_of(x) else _stand_in(x, None))  # type: ignore[misc]
            if not isinstance(view, DTensor):
                return False
        same_shape = list(view.shape) == list(map(_hint, example(chain[-1]).shape))
        return (
            same_shape and view._local_tensor.untyped_storage()._cdata == start._local_tensor.untyped_storage()._cdata
        )


def _known(fake: Any) -> Placed | None:
    origin = origin_of(fake)
    return (origin.placed or origin.advised) if origin else None


def _without_private_partials(x: DTensor) -> Placed:
    """A pending norm, say, means nothing outside DTensor's own rules."""
    public = [Partial() if isinstance(p, _MaskPartial) else p for p in x.placements]
    return Placed(x.device_mesh, tuple(Replicate() if p.is_partial() and type(p) is not Partial else p for p in public))


def _dtensor_arguments(node: fx.Node) -> Iterator[torch.Tensor]:
    for argument in node.all_input_nodes:
        if isinstance(example(argument), list | tuple):
            yield from _dtensor_arguments(argument)
        elif origin_of(example(argument)):
            yield example(argument)


@contextlib.contextmanager
def _eager_dtensor() -> Iterator[None]:
    """Sizes are plain numbers here, because DTensor's caches would keep a SymInt beyond its ShapeEnv."""
    with contextlib.ExitStack() as stack:
        for context in (tracing(None), unset_fake_temporarily(), torch.no_grad(), implicit_replication()):
            stack.enter_context(context)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # DTensor searches for minutes on the CPU kernel
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def _attempt(node: fx.Node, stand_in: Callable[[torch.Tensor], Any]) -> Any:
    def call(node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
        return (
            getattr(args[0], node.target)(*args[1:], **kwargs)
            if node.op == "call_method"
            else node.target(*args, **kwargs)
        )

    def value(argument: fx.Node) -> Any:
        fake = example(argument)
        if isinstance(fake, list | tuple):
            return call(argument)
        return stand_in(fake) if isinstance(fake, torch.Tensor) else _hint(fake)

    try:
        return call(node)
    except Exception:  # DTensor refuses with errors of every type
        return None


def _stand_in(fake: torch.Tensor, placed: Placed | None) -> torch.Tensor:
    shape, strides = torch.Size(map(_hint, fake.shape)), tuple(map(_hint, fake.stride()))
    if placed is None:
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    local = torch.empty_permuted(shard_shape(shape, placed), order, dtype=fake.dtype, device=fake.device)
    spec = DTensorSpec(placed.mesh, placed.placements, TensorMeta(shape, strides, fake.dtype))
    return DTensor(local, spec, requires_grad=False)


def _hint(value: Any) -> Any:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return UNKNOWN_SIZE if value.node.hint is None else value.node.hint
