"""Chooses the form in which a fused op of Dynamo's graph is traced."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from spmd_compiler.capture.origins import example, graphs_in

aten = torch.ops.aten


def open_kernel(node: fx.Node) -> bool:
    """Attention's own dropout would depend on the layout, and oneDNN's LSTM hides its saved values in a workspace."""
    is_attention = node.target is F.scaled_dot_product_attention
    if is_attention and (node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")):
        node.target = unfused_attention
    if node.target is torch.lstm:
        node.target = unfused_lstm
    if str(node.target).startswith("transformers.grouped_mm_fallback") and "backward" not in str(node.target):
        node.target = expert_product
    return node.target in (unfused_attention, unfused_lstm, expert_product)


def expert_product(tokens: Tensor, experts: Tensor, offs: Tensor) -> Tensor:
    """Hugging Face's stand-in for `grouped_mm` ignores autocast, and makes both gradients in one op.

    It also zeroes the rows past the last offset. Its callers mask those, since `grouped_mm` does not.
    """
    device_type, dtype = tokens.device.type, tokens.dtype
    if dtype is torch.float32 and torch.is_autocast_enabled(device_type):
        tokens, experts = (x.to(torch.get_autocast_dtype(device_type)) for x in (tokens, experts))
    is_aligned = not any(size * experts.itemsize % 16 for size in experts.shape[1:])
    if is_aligned and tokens.dtype is not torch.float64:
        return F.grouped_mm(tokens.contiguous(), experts, offs=offs).to(dtype)
    return torch.ops.transformers.grouped_mm_fallback(tokens, experts, offs).to(dtype)


def pose_as_gpu(module: fx.GraphModule) -> None:
    """Puts in the attention that a GPU would run, which cannot be cut in all the ways that the CPU's can."""
    for graph in graphs_in(module):
        for node in graph.nodes:
            if node.target is F.scaled_dot_product_attention and example(node).ndim == 4:
                node.target = _gpu_attention
        graph.owning_module.recompile()


def unfused_lstm(*args: Any, **kwargs: Any) -> Any:
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return torch.lstm(*args, **kwargs)


def unfused_attention(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def _gpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    q, k, v = (x.to(dtype) for x in (query, key, value))
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]
    bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype is torch.bool else attn_mask
    bias = bias.to(dtype).expand(*q.shape[:3], k.shape[2])
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[0]


def autocast_on_cpu(stock: Callable[..., Any], *args: Any) -> Any:
    """A step that is only planned is traced on the CPU, whichever device it names."""
    variable = stock(*args)
    device_type, dtype, *others = variable.target_values
    variable.target_values = ["cpu", dtype or torch.get_autocast_dtype(device_type), *others]
    return variable
