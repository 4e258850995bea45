"""The largest jobs that are planned. They lie far beyond real ones, and keep a typing slip from running for ever."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spmd_compiler.base.errors import LIBRARIES, SpmdError

MOST_MESH_DIMS = 4
MOST_RANKS = 1 << 17
MOST_BYTES = 1 << 60  # of a budget
MOST_EXTENT = 1 << 30  # of the batch, the sequence, and any dim of a tensor
MOST_ELEMENTS = 1 << 40  # of one parameter or input
MOST_MODULES = 50_000
MOST_LAYERS = 1024

# The entries of a Hugging Face configuration that size a model: a pattern of their names, the least and the most.
_SIZES = (
    (r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers|depths?", 1, MOST_LAYERS),
    (r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads", 1, 1 << 16),
    (r"(num|n)_((local|routed)_)?experts|num_experts_per_tok", 0, 1 << 16),
    (r"num_labels", 0, 1 << 20),
    (r"(hidden|intermediate|vocab)_size|head_dim|n_embd|d_(model|ff|kv)", 1, 1 << 24),
    (r"max_position_embeddings|n_positions", -1, MOST_EXTENT),  # -1 stands for no limit
)
_DIVISORS = (
    ("num_key_value_heads", "num_attention_heads"),
    ("num_attention_heads", "hidden_size"),
    ("n_head", "n_embd"),
)


def check_configuration(entries: Mapping[str, Any], prefix: str = "") -> None:
    """Of the raw JSON, since building a configuration already makes lists as long as its counts."""
    for key, value in entries.items():
        if isinstance(value, Mapping):
            check_configuration(value, f"{prefix}{key}.")
        for pattern, least, most in _SIZES:
            if value is not None and re.fullmatch(pattern, key):
                sizes = pytree.tree_leaves(value)  # some models have one for each stage
                if not all(type(size) is int and least <= size <= most for size in sizes):
                    raise SpmdError(f"{prefix}{key} must be a whole number from {least} to {most}, not {value!r}")
    has_own_head_size = any(entries.get(key) for key in ("head_dim", "v_head_dim", "attention_head_size"))
    for divisor, total in _DIVISORS[:1] if has_own_head_size else _DIVISORS:
        if type(entries.get(divisor)) is type(entries.get(total)) is int and entries[total] % entries[divisor]:
            raise SpmdError(f"{prefix}{divisor} ({entries[divisor]}) must divide {total} ({entries[total]})")
    chosen = entries.get("num_experts_per_tok")
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        if type(chosen) is type(entries.get(key)) is int and chosen > entries[key] > 0:
            raise SpmdError(f"{prefix}num_experts_per_tok ({chosen}) must not exceed {key} ({entries[key]})")


@contextlib.contextmanager
def limited_modules() -> Iterator[None]:
    """Stops a constructor that makes modules without end, whatever its counts are called."""
    counter = itertools.count(1)
    with nn.modules.module.register_module_module_registration_hook(lambda *_: _check_modules(next(counter))):
        yield


def check_job(module: nn.Module, inputs: Any) -> None:
    _check_modules(sum(1 for _ in module.modules()))
    leaves = pytree.tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    tensors = [("an input", x) for x in leaves if isinstance(x, Tensor)]
    if not tensors:
        raise SpmdError("the inputs must be a tensor, or a tuple or dict with tensors in it")
    if not any(x.numel() for _, x in tensors):
        raise SpmdError(f"the inputs are empty: the first has the shape {list(tensors[0][1].shape)}")
    for name, x in (*tensors, *module.named_parameters()):
        if x.numel() > MOST_ELEMENTS or max(x.shape, default=0) > MOST_EXTENT:
            raise SpmdError(
                f"{name} has the shape {list(x.shape)}; a tensor may have {MOST_ELEMENTS} elements, "
                f"and {MOST_EXTENT} along a dim"
            )


def one_line(error: Exception) -> str:
    """What a model raised, with the user's line, and without the C++ stack or Dynamo's hints."""
    first = re.split(r"\n(?:Exception raised from|\s*Hint:|\s*Developer debug|from user code)", str(error))[0]
    text = " ".join(first.split())
    frames = [each for each in getattr(error, "real_stack", None) or () if not each.filename.startswith(LIBRARIES)]
    line = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return text if isinstance(error, SpmdError) else f"{type(error).__name__}: {text:.400}{line}"


def _check_modules(count: int) -> None:
    if count > MOST_MODULES:
        raise SpmdError(f"the model has more than {MOST_MODULES} modules; check its numbers of layers and experts")
