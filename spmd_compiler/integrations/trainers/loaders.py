"""Makes a loader yield the global batch, so that its collator sees the rows that it would in one process."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

from spmd_compiler.base.errors import SpmdError

_BATCHING = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


def with_global_batches(loader: DataLoader, count: int) -> DataLoader:
    """Each batch is `count` of the given loader's, as accelerate would have dealt them out to the ranks."""
    settings = {name: getattr(loader, name) for name in inspect.signature(DataLoader).parameters.keys() - _BATCHING}
    if getattr(loader.worker_init_fn, "func", None) is seed_worker:  # so that all ranks mask and augment alike
        settings["worker_init_fn"] = functools.partial(loader.worker_init_fn, rank=0)
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    if loader.batch_size is not None:
        return DataLoader(
            loader.dataset, loader.batch_size * count, None, sampler, drop_last=loader.drop_last, **settings
        )
    if loader.batch_sampler is not None:
        return DataLoader(loader.dataset, batch_sampler=_Joined(loader.batch_sampler, count), **settings)
    if count > 1:
        raise SpmdError(
            "the loader yields ready batches, which cannot be joined. Make each the batch of all ranks, and set "
            "accelerator_config={'split_batches': True}."
        )
    return DataLoader(loader.dataset, None, None, sampler, **settings)


class _Joined(BatchSampler):
    def __init__(self, batches: Any, count: int) -> None:
        self.batches = batches
        self.count = count
        self.sampler = getattr(batches, "sampler", None)
        self.batch_size = size * count if (size := getattr(batches, "batch_size", None)) else None

    def __iter__(self) -> Iterator[list[int]]:
        for batches in itertools.batched(self.batches, self.count, strict=False):
            yield list(itertools.chain(*batches))

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self.count)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)
