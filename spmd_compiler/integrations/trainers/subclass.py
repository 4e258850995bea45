"""The methods of a trainer that change. Some wrap the user's class, and others replace the stock ones beneath it."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.integrations.trainers import arguments, forward
from spmd_compiler.integrations.trainers.accelerator import PartitioningAccelerator
from spmd_compiler.integrations.trainers.checkpoints import ShardedCheckpoints
from spmd_compiler.integrations.trainers.layout import GivenRules


def of(cls: Any) -> Any:
    if issubclass(cls, Outermost):
        return cls
    bases = (Outermost, Innermost) if cls is transformers.Trainer else (Outermost, cls, Innermost)
    return type(cls.__name__, bases, {"__doc__": cls.__doc__, "__module__": cls.__module__})


class Outermost(transformers.Trainer):
    def __init__(
        self,
        *args: Any,
        mesh: DeviceMesh | None = None,
        rules: GivenRules = None,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._partitioning = {"mesh": mesh, "rules": rules, "options": options or {}}
        super().__init__(*args, **kwargs)
        self.accelerator.prepare_model(self.model)  # only now, since TRL adds adapters and a head of its own

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with forward.keeping_shards():
            return forward.gather(super().training_step(*args, **kwargs))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with forward.keeping_shards():
            return forward.gather(super().prediction_step(*args, **kwargs))


class Innermost(ShardedCheckpoints):
    _partitioning: dict[str, Any]

    def create_accelerator_and_postprocess(self) -> None:
        arguments.check(self.args)
        accelerator = functools.partial(
            PartitioningAccelerator,
            trained=lambda: self.model,
            backend=arguments.backend_of(self.args),
            accumulates=self.args.gradient_accumulation_steps > 1,
            **self._partitioning,
        )
        with (
            mock.patch.object(inspect.getmodule(transformers.Trainer), "Accelerator", accelerator),
            mock.patch.object(self.args, "torch_compile_backend", None),
        ):
            super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, *_: Any) -> None:
        """Only its shards go there."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """With a group for each stage of a pipeline, its checkpoints would fit no other layout."""
        with mock.patch.object(inspect.getmodule(transformers.Trainer), "has_mixed_dtensor", lambda _: False):
            return super().create_optimizer(*args, **kwargs)

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        """The trainer would clip each stage of a pipeline by itself."""
        return False

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        reads_logits = return_outputs or self.compute_loss_func or self.label_smoother or model._forward_hooks
        with contextlib.nullcontext() if reads_logits else forward.only_the_loss():
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.batches_joined

    def floating_point_ops(self, inputs: Any) -> float:
        """The trainer adds up the ranks' counts."""
        return super().floating_point_ops(inputs) / self.args.world_size

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._global_batch_sizes():
            return super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._global_batch_sizes():
            return super()._get_eval_sampler(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """It weights each batch's loss by the batch size."""
        with self._global_batch_sizes():
            return super().evaluation_loop(*args, **kwargs)

    def _global_batch_sizes(self) -> contextlib.AbstractContextManager:
        names = ("per_device_train_batch_size", "per_device_eval_batch_size")
        sizes = {name: getattr(self.args, name) * self.accelerator.batches_joined for name in names}
        return mock.patch.multiple(self.args, **sizes)
