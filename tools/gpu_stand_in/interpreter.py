"""Mends Triton's interpreter where it differs from a GPU, or is too slow for whole training steps."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter

# libdevice's functions that torch has under another name, or not at all.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "erfcx": torch.special.erfcx,
    "fast_tanhf": torch.tanh,
    "fma": lambda x, y, z: (x.double() * y + z).to(x.dtype),
    "llrint": lambda x: x.round().long(),
    "mul_rn": torch.mul,
    "nearbyint": torch.round,
    "rcp_rn": torch.reciprocal,
}
_TYPES = {torch.bool: tl.int1, torch.int64: tl.int64, torch.float32: tl.float32, torch.float64: tl.float64}


def install() -> None:
    np.seterr(all="ignore")  # masked lanes divide by zero
    triton_helpers.libdevice = _Libdevice()
    interpreter.InterpreterBuilder.cast_impl = functools.partialmethod(_cast, interpreter.InterpreterBuilder.cast_impl)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    _patch_language_once()


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        return functools.partial(_call, _FUNCTIONS.get(name) or getattr(torch, name))


def _call(function: Callable[..., torch.Tensor], *operands: Any) -> tl.tensor:
    blocks = [interpreter.interpreter_semantic.to_tensor(x) for x in operands]
    result = function(*(_tensor(x.handle.data) for x in blocks))
    return _block(result.numpy(), _TYPES[result.dtype], is_scalar=not any(x.type.is_block() for x in blocks))


def _tensor(data: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(data))


def _block(data: np.ndarray, dtype: tl.dtype, is_scalar: bool = False) -> tl.tensor:
    kind = dtype if is_scalar else tl.block_type(dtype, list(data.shape))
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def _cast(builder: Any, stock: Callable[..., Any], x: interpreter.TensorHandle, target: tl.dtype) -> Any:
    """numpy has no bfloat16, so the interpreter holds its bits. It would truncate them, where a GPU rounds."""
    if x.dtype.scalar == tl.bfloat16:
        x = interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar == tl.bfloat16:
        return interpreter.TensorHandle(_tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return stock(builder, x, target)


def _reduce_by_halves(reduction: Any, operands: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    """The stock form calls the combining function once for each element. Sizes of blocks are powers of two."""
    rank = len(operands[0].shape)
    blocks, axis = reduction.unravel(operands, reduction.axis)
    while (size := blocks[0].handle.data.shape[axis]) > 1:
        halves = [_block(x.handle.data.take(range(at, size, 2), axis), x.dtype) for at in (0, 1) for x in blocks]
        combined = reduction.combine_fn.fn(*halves)
        blocks = combined if isinstance(combined, tuple) else (combined,)
    arrays = [x.handle.data for x in blocks]
    if not reduction.keep_dims:
        arrays = [each.squeeze(axis) for each in arrays]
    elif reduction.axis is None:
        arrays = [each.reshape([1] * rank) for each in arrays]
    return [reduction.to_tensor(each, x.dtype) for each, x in zip(arrays, operands, strict=True)]


def _patch_language_once() -> None:
    """The interpreter would replace all of `triton.language` on each call of a kernel or a helper, and put it back."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
