"""The training arguments that a partitioned trainer cannot follow, and the one that names its backend."""

from typing import Any

from spmd_compiler.base.errors import SpmdError

_SHARDS_ITSELF = "The compiler shards the model itself. Leave it out, and pass the trainer `mesh` and `rules`."

_REFUSED = {
    "fsdp": _SHARDS_ITSELF,
    "deepspeed": _SHARDS_ITSELF,
    "parallelism_config": _SHARDS_ITSELF,
    "fp16": "Use bf16, which needs no loss scaling.",
    "use_liger_kernel": "Inductor generates the kernels.",
    "activation_offloading": "Use gradient checkpointing.",
    "auto_find_batch_size": "A rank that ran out of memory would leave the others waiting.",
    "save_on_each_node": "A checkpoint is sharded, so all ranks must reach one folder.",
    "torch_compile_mode": "Pass Inductor's settings in the trainer's `options`.",
}
_BACKENDS = {None: "spmd", "inductor": "spmd", "spmd": "spmd", "spmd_eager": "spmd_eager"}

# The others have kernels of their own, which would take a shard for the whole, or update the weights during backward.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")


def check(args: Any) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise SpmdError(f"a partitioned trainer does not support the argument {name}. {remedy}")
    if args.optim not in _OPTIMIZERS:
        raise SpmdError(f"a partitioned trainer does not support optim={args.optim}. Use {', '.join(_OPTIMIZERS)}.")
    if args.train_sampling_strategy == "batch_rebalance":
        raise SpmdError("a partitioned trainer cuts each batch evenly, and does not support 'batch_rebalance'")
    if args.n_gpu > 1:
        raise SpmdError(f"this process sees {args.n_gpu} GPUs. Start one process for each, with torchrun.")


def backend_of(args: Any) -> str:
    if args.torch_compile_backend not in _BACKENDS:
        raise SpmdError(f"torch_compile_backend may be 'spmd' or 'spmd_eager', not {args.torch_compile_backend!r}")
    return _BACKENDS[args.torch_compile_backend]
