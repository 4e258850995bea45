"""A model's forward pass for a caller that has the global batch in plain tensors."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from spmd_compiler.api.nests import map_tensors
from spmd_compiler.api.tensors import whole
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.capture import patches
from spmd_compiler.capture.fragments import with_recompile_limit
from spmd_compiler.integrations.generation import generate
from spmd_compiler.integrations.trainers import fused_head
from spmd_compiler.integrations.trainers.compilation import Compiler
from spmd_compiler.runtime.agreement import require_agreement
from spmd_compiler.sharding.mesh import Mesh, Placed, redistributed

MOST_GRAPHS = 64  # training, evaluation and a reference pass, each for sizes that are fixed, changing, odd or 1
MOST_DIMS_GATHERED = 2  # a loss, or a number for each token. Logits and hidden states have more.
_INPUT_HOOK = "make_inputs_require_grads"

_keeps_shards = contextvars.ContextVar("keeps_shards", default=False)
_wants_only_loss = contextvars.ContextVar("wants_only_loss", default=False)


@contextlib.contextmanager
def keeping_shards() -> Iterator[None]:
    """Within the block a model's large results stay DTensors, and whatever is computed from them is partitioned too."""
    with _keeps_shards.set(True), patches.partitioning_eager_code():
        yield


def only_the_loss() -> contextlib.AbstractContextManager:
    """Within the block a model returns nothing else, which saves storing its logits and a gradient of zeros."""
    return _wants_only_loss.set(True)


def gather(value: Any) -> Any:
    return map_tensors(lambda _, x: whole(x), value, "")


def partition(model: nn.Module, batch: Placed, compiler: Compiler, unreduced_bytes: int) -> None:
    present = model.forward
    if isinstance(present, _Forward) and present.compiler is compiler:
        return
    stock = present.__wrapped__ if isinstance(present, _Forward) else present
    model.forward = _Forward(model, stock, batch, compiler, unreduced_bytes)
    if hasattr(type(model), "generate"):
        model.generate = functools.partial(_generate, model, compiler)


class _Forward:
    """No closure, so that a copy of the model calls its own forward."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, model: nn.Module, stock: Callable[..., Any], batch: Placed, compiler: Compiler, unreduced_bytes: int
    ) -> None:
        functools.update_wrapper(self, stock, updated=())
        self.model = model
        self.batch = batch
        self.compiler = compiler
        self.compiled = compiler.compile(_forward, unreduced_bytes=unreduced_bytes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        _checkpoint_without_reentry(self.model)
        rows: dict[str, Tensor] = {}
        shards: dict[str, Tensor] = {}

        def cut(name: str, x: Tensor) -> Tensor:
            if isinstance(x, DTensor) or not x.ndim:
                return x
            rows[name], shards[name] = x, self._cut(x)
            return shards[name]

        args, kwargs = map_tensors(cut, args, "args"), map_tensors(cut, kwargs, "batch")
        self._require_one_batch(rows)
        versions = {name: x._version for name, x in shards.items() if not x.is_inference()}
        head = fused_head.in_plain_ops() if kwargs.get(fused_head.SWITCH) else contextlib.nullcontext()
        with head, with_recompile_limit(MOST_GRAPHS):
            output = self.compiled(self.__wrapped__, _wants_only_loss.get(), *args, **kwargs)
        for name, version in versions.items():
            if shards[name]._version != version:
                rows[name].copy_(whole(shards[name]))
        return output if _keeps_shards.get() else gather(output)

    def _cut(self, x: Tensor) -> DTensor:
        placements = tuple(p if getattr(p, "dim", 0) < x.ndim else Replicate() for p in self.batch.placements)
        return redistributed(DTensor.from_local(x, self.batch.mesh), Placed(self.batch.mesh, placements))

    def _require_one_batch(self, rows: dict[str, Tensor]) -> None:
        shapes = {f"the shape of {name}": str(list(x.shape)) for name, x in rows.items()}
        try:
            require_agreement(Mesh(self.batch.mesh), shapes, "a call of the trainer's model", rows)
        except SpmdError as error:
            raise SpmdError(
                f"{str(error).partition(' A plain tensor that')[0]} Every rank must call the model, with the batch of "
                "all ranks. So a data set must not be split by rank, and random draws need the same seed on all."
            ) from error.__cause__


def _checkpoint_without_reentry(model: nn.Module) -> None:
    """For reentrant checkpoints, transformers hooks the embeddings so that they need a gradient. That breaks the graph.

    DPO turns checkpointing on anew in every step, which adds another hook each time.
    """
    modules = list(model.modules())
    functions = [vars(each).get("_gradient_checkpointing_func") for each in modules]
    if checkpoints := [each for each in functions if isinstance(each, functools.partial)]:
        for each in checkpoints:
            each.keywords["use_reentrant"] = False
        for hooks in (each._forward_hooks for each in modules):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == _INPUT_HOOK]:
                del hooks[key]


def _forward(forward: Callable[..., Any], only_loss: bool, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if isinstance(output, dict):
        if only_loss and "loss" in output:
            return {"loss": _whole_if_small(output["loss"])}
        for name in list(output):
            output[name] = _whole_if_small(output[name])
        return output
    if type(output) is tuple:
        return tuple(map(_whole_if_small, output[:1] if only_loss else output))
    return _whole_if_small(output)


def _whole_if_small(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) and x.ndim <= MOST_DIMS_GATHERED else x


def _generate(model: Any, compiler: Compiler, /, *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(model, "generate", functools.partial(type(model).generate, model)):
        return generate(model, *args, backend=compiler.backend, options=compiler.options or None, **kwargs)
