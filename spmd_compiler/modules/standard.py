"""Ready rules for the usual layouts."""

import fnmatch
import re

from torch import Tensor, nn
from torch.distributed.tensor import Placement, Shard

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import names_by_tensor
from spmd_compiler.modules.pipeline import pipeline_placements

# The two halves of Megatron's pairs of layers, as Hugging Face models call them. Used where `tp_plan` is silent.
_COLUMNS = re.compile(
    r"\b([qkv]|[qkv]_proj|[qkv]_lin|query|key|value|qkv|qkv_proj|query_key_value|c_attn|gate_proj|up_proj|gate_up_proj"
    r"|c_fc|fc1|fc_in|lin1|wi|wi_[01]|w[13]|up|intermediate\.dense|dense_h_to_4h|pwconv1|lm_head)$"
)
_ROWS = re.compile(
    r"\b(o|o_proj|out_proj|out_lin|c_proj|down_proj|down|fc2|fc_out|lin2|wo|w2|(output|self_attn|attention"
    r"|self_attention)\.dense|dense_4h_to_h|pwconv2)$"
)


def standard_rules(
    module: nn.Module,
    *,
    fully_sharded: str | None = None,
    tensor_parallel: str | None = None,
    pipeline: str | None = None,
    schedule: str | None = None,
) -> dict[str, dict[str, Placement]]:
    """Rules for `distribute`. The first three keywords each name the mesh dimension that has that job."""
    named = [axis for axis in (fully_sharded, tensor_parallel, pipeline) if axis]
    if not named or len(set(named)) < len(named):
        raise SpmdError(
            "name a mesh dimension for fully_sharded, tensor_parallel or pipeline, a different one for each"
        )
    if schedule and not pipeline:
        raise SpmdError("a schedule is for a pipeline; name its mesh dimension too")
    stages = pipeline_placements(module, schedule) if pipeline else {}
    rules, dims = {}, parallel_dims(module) if tensor_parallel else {}
    if tensor_parallel and not dims:
        raise SpmdError(f"{type(module).__name__} has no tp_plan and no layer of a known name; write rules or use plan")
    for name, x in module.named_parameters():
        sharded = next((dim for dim in range(x.ndim) if dim != dims.get(name) and x.shape[dim] > 1), None)
        pairs = ((fully_sharded, sharded), (tensor_parallel, dims.get(name)))
        rules[name] = {axis: Shard(dim) for axis, dim in pairs if axis and dim is not None}
        rules[name] |= {pipeline: stages[name]} if pipeline else {}
    return rules


def parallel_dims(module: nn.Module) -> dict[str, int]:
    """The dim along which tensor parallelism cuts a parameter, by its first name."""
    return {
        names[0]: dim
        for x, names in names_by_tensor(module).items()
        for name in reversed(names)
        if isinstance(x, nn.Parameter) and (dim := _parallel_dim(module, name, x)) is not None
    }


def _parallel_dim(root: nn.Module, name: str, x: Tensor) -> int | None:
    path, _, attribute = name.rpartition(".")
    owner, plan = root.get_submodule(path), getattr(root, "_tp_plan", None) or {}
    path = path.removesuffix(".base_layer")  # the frozen layer inside a LoRA adapter
    style = next((s for p, s in plan.items() if any(fnmatch.fnmatchcase(each, f"*{p}") for each in (name, path))), "")
    if isinstance(owner, nn.Embedding):
        return 0 if owner.num_embeddings == getattr(getattr(root, "config", None), "vocab_size", None) else None
    columns = "colwise" in style if style else x.ndim <= 2 and bool(_COLUMNS.search(path))
    rows = "rowwise" in style if style else x.ndim == 2 and bool(_ROWS.search(path))
    if x.ndim == 1:
        return 0 if columns and attribute == "bias" else None
    if x.ndim > 1 and (columns or rows):
        transposed = type(owner).__name__ == "Conv1D"  # GPT-2's linear layer
        return x.ndim - (1 if rows != transposed else 2)
    return 0 if x.ndim == 3 and path.endswith("experts") else None
