"""The trainer's accelerator. It prepares models, optimizers and loaders for partitioning, and shows one process."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import accelerate
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.options import planned_options
from spmd_compiler.capture import inductor
from spmd_compiler.integrations.trainers import forward, loaders
from spmd_compiler.integrations.trainers.compilation import Compiler
from spmd_compiler.integrations.trainers.layout import GivenRules, Layout
from spmd_compiler.integrations.trainers.update import Gradients, PartitionedOptimizer


class PartitioningAccelerator(accelerate.Accelerator):
    """`trained` returns the trainer's model, which does not exist yet."""

    num_processes = 1
    process_index = 0

    def __init__(
        self,
        *,
        trained: Callable[[], nn.Module],
        mesh: DeviceMesh | None,
        rules: GivenRules,
        options: Mapping[str, Any],
        backend: str,
        accumulates: bool,
        **stock: Any,
    ) -> None:
        super().__init__(**stock)
        if self.distributed_type != "NO" and not self.distributed_type.startswith("MULTI_"):
            raise SpmdError(f"accelerate is set up for {self.distributed_type.value}. Start the script with torchrun.")
        if not dist.is_initialized():
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        if dist.get_world_size() != self.state.num_processes:
            raise SpmdError("the training arguments see only one of the ranks. On CPUs, set use_cpu and ddp_backend.")
        inductor.parse_options(options, None, self.device.type, False)
        self.trained = trained
        self.choose_layout = functools.partial(Layout.of, mesh=mesh, rules=rules, device_type=self.device.type)
        self.accumulates = accumulates
        self.compiler = Compiler(backend, options)
        self.gradients = Gradients(self.compiler)

    @functools.cached_property
    def layout(self) -> Layout:
        return self.choose_layout(self.trained())

    @property
    def batches_joined(self) -> int:
        """How many of a loader's batches make one global batch."""
        return 1 if self.split_batches else self.layout.shards_of_a_batch

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        self.layout.place(model)
        super().prepare_model(model, device_placement=False, evaluation_mode=True)  # autocast, and no DDP
        forward.partition(model, self.layout.batch, self.compiler, self._unreduced_bytes(model))
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, PartitionedOptimizer):
            optimizer = PartitionedOptimizer(optimizer, self.compiler, self.gradients)
        return super().prepare_optimizer(optimizer)

    def prepare_data_loader(self, data_loader: Any, device_placement: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.prepare_model(self.trained())  # a trainer's constructor may run it over the data
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            data_loader = loaders.with_global_batches(data_loader, self.batches_joined)
        return super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)

    @property
    def dispatch_batches(self) -> bool:
        return False

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        return self.gradients.clip([parameters] if isinstance(parameters, Tensor) else parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        return forward.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        are_tensors = all(isinstance(x, Tensor) for x in pytree.tree_leaves(input_data))
        return super().gather_for_metrics(input_data) if are_tensors else self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return pytree.tree_map_only(Tensor, Tensor.clone, self.gather(tensor))

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def _unreduced_bytes(self, model: nn.Module) -> int:
        """Whole gradients get as much memory as whole weights do, unless a plan has spent it."""
        if not self.accumulates or planned_options(model.parameters()):
            return 0
        return inductor.parse_options(self.compiler.options, None, self.device.type, False).profile.keep_gathered_bytes
