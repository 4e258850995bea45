"""Checksums that are the same in every process."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

ROW = 512  # words


def digest(value: Any) -> int:
    """Of a value whose `repr` says all about it."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


@functools.cache
def source_digest() -> str:
    """Of this package, for the keys of what it caches."""
    files = sorted(Path(__file__).parents[1].rglob("*.py", recurse_symlinks=True))
    return hashlib.blake2b(b"".join(file.read_bytes() for file in files)).hexdigest()


def host_checksum(x: Tensor) -> Any:
    """A lone number stands for itself."""
    if type(x) is Tensor and x.numel() == 1:
        return x.tolist()  # not item(), which a dispatch mode would see
    return [zlib.crc32(part.numpy()) for part in _bytes(x)]


def start_device_checksum(tensors: Sequence[Tensor]) -> Callable[[], int]:
    """Only queues work. Returns what reads the result, and waits for nothing that was queued later."""
    checksum = weighted_sum(tensors).to("cpu", non_blocking=True)
    copied = torch.Event(tensors[0].device)
    copied.record()

    def read() -> int:
        copied.synchronize()
        return checksum.item()

    return read


def weighted_sum(tensors: Sequence[Tensor]) -> Tensor:
    """The words form a table. Its row sums and its column sums are weighted by place, so that order counts."""
    parts = [part for x in tensors for part in _bytes(x)]
    padding = parts[0].new_zeros(-sum(map(len, parts)) % (8 * ROW))
    table = torch.cat([*parts, padding]).view(torch.int64).view(-1, ROW)
    sums = torch.cat([table.sum(0), table.sum(1)])
    sums = sums ^ (sums >> 29)  # a product only carries upward, so sign bits would cancel
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def _bytes(x: Tensor) -> list[Tensor]:
    if is_traceable_wrapper_subclass(x):
        x = getattr(x, "trigger_wait", lambda: x)()
    if is_traceable_wrapper_subclass(x):
        inner = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, Tensor) for part in _bytes(each)]
    flat = x.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return [flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)]
