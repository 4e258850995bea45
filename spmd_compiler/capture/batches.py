"""Makes all sizes of a batch symbolic at once. Dynamo would compile anew for each size that it sees change."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch._dynamo import config, pgo

from spmd_compiler.runtime.checksums import digest

_SIZES = "_spmd_batch_sizes"


class _Sizes(NamedTuple):
    shapes: int  # a digest, of all the batch's tensors
    varying: frozenset[int]  # the dims that are known to change


def note_batch(tensors: Iterable[tuple[Tensor, Collection[int]]]) -> None:
    """Each tensor comes with the dims in which it is known to differ from the next batch's."""
    tensors = list(tensors)
    shapes = digest([tuple(x.shape) for x, _ in tensors])
    for x, varying in tensors:
        setattr(x, _SIZES, _Sizes(shapes, frozenset(varying)))


def mark_sizes(tx: Any, name: str, x: Tensor) -> None:
    """Once a function has seen two shapes of batch, the rows and the lengths of tokens are symbolic too."""
    if (sizes := vars(x).get(_SIZES)) and config.automatic_dynamic_shapes:
        seen = pgo.process_automatic_dynamic(tx, f"{name}.{_SIZES}", pgo.FrameStateSizeEntry.make_scalar(sizes.shapes))
        likely = range(1 if x.is_floating_point() else 2) if seen.scalar is pgo.auto_dynamic else ()
        x._dynamo_propagated_dynamic_indices = {*sizes.varying, *likely}  # the one mark that Dynamo does not guard
