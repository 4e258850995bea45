"""Decides how tensors of different lengths are padded: as one collator would have, had it been given all rows."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from spmd_compiler.api.nests import key_of
from spmd_compiler.base.errors import SpmdError

type Side = Literal["left", "right"]
type Values = Mapping[str, float] | float | None
type Shapes = Mapping[str, list[tuple[int, ...]]]  # by a tensor's path, on each rank that has rows

_MASK, _TOKENS = "attention_mask", "input_ids"

# By the end of a key, so that `decoder_attention_mask` and `chosen_labels` count too.
_USUAL = {
    _MASK: 0,
    "labels": -100,
    "token_type_ids": 0,
    "position_ids": 0,
    "special_tokens_mask": 1,
    "completion_mask": 0,
    "assistant_masks": 0,
    "loss_mask": 0,
}


class Padding(NamedTuple):
    value: float
    side: Side

    def apply(self, x: Tensor, shape: list[int]) -> Tensor:
        """Only a sequence, which is dim 1, is padded on the left."""
        amounts = []
        for dim in reversed(range(x.ndim)):
            missing = shape[dim] - x.shape[dim]
            amounts += [missing, 0] if dim == 1 and self.side == "left" else [0, missing]
        return F.pad(x, amounts, value=self.value) if any(amounts) else x


@dataclasses.dataclass
class Habits:
    """What the masks of a batch show of how its collator pads."""

    sides: dict[str, set[Side]] = dataclasses.field(default_factory=dict)  # by the path of a mask
    tokens: dict[str, set[int]] = dataclasses.field(default_factory=dict)  # by the path of the ids

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> Habits:
        habits = Habits()
        for path, mask in tensors.items():
            if key_of(path).endswith(_MASK) and mask.ndim == 2 and mask.numel():
                is_padding = mask == 0
                is_padding &= ~is_padding.all(1, keepdim=True)
                edges: dict[Side, int] = {"left": 0, "right": -1}
                habits.sides[path] = {side for side, edge in edges.items() if is_padding[:, edge].any()}
                ids = tensors.get(ids_path := _beside(path, _MASK, _TOKENS))
                if ids is not None and ids.shape == mask.shape:
                    found = (ids[:, edge][is_padding[:, edge]].tolist() for edge in edges.values())
                    habits.tokens[ids_path] = set().union(*found)
        return habits

    @staticmethod
    def joined(habits: list[Habits]) -> Habits:
        result = Habits()
        for each in habits:
            for path, sides in each.sides.items():
                result.sides.setdefault(path, set()).update(sides)
            for path, tokens in each.tokens.items():
                result.tokens.setdefault(path, set()).update(tokens)
        return result

    def update(self, later: Habits) -> None:
        """A batch in which no row is padded shows nothing."""
        self.sides |= {path: sides for path, sides in later.sides.items() if sides}
        self.tokens |= {path: tokens for path, tokens in later.tokens.items() if tokens}


def padding_of(path: str, shapes: Shapes, habits: Habits, values: Values, side: Side | None) -> Padding:
    value = values.get(key_of(path), values.get(path)) if isinstance(values, Mapping) else values
    if value is None or (not isinstance(values, Mapping) and _usual_value(path) is not None):
        value = _known_value(path, shapes, habits)
    return Padding(value, side or _side(path, shapes, habits))


def _usual_value(path: str) -> int | None:
    return next((value for ending, value in _USUAL.items() if key_of(path).endswith(ending)), None)


def _known_value(path: str, shapes: Shapes, habits: Habits) -> int:
    key = key_of(path)
    remedy = f"Pass pad={{{key!r}: value}}, or pad to one length on all ranks."
    value = _usual_value(path)
    if len(shapes[path][0]) != 2 or (value is None and not key.endswith(_TOKENS)):
        raise SpmdError(f"It is not known what to pad {path} with. {remedy}")
    if value is not None:
        return value
    if len(tokens := habits.tokens.get(path, set())) == 1:
        return min(tokens)
    is_hidden = any(_beside(path, _TOKENS, name) in shapes for name in (_MASK, "position_ids"))
    if not (is_hidden or key.startswith("decoder_")):
        raise SpmdError(f"No attention_mask would hide the padding of {path}. Add one. Or else: {remedy}")
    # Any token will do under a loss for each token. A classifier finds the end of a text by the right one.
    if not any(key_of(other).endswith("labels") and len(each[0]) == 2 for other, each in shapes.items()):
        raise SpmdError(f"No padded row shows which token pads {path}. {remedy}")
    return 0


def _side(path: str, shapes: Shapes, habits: Habits) -> Side:
    """That of the masks whose lengths are the tensor's on every rank."""
    lengths = [shape[1] for shape in shapes[path]]
    masks = [mask for mask in habits.sides if mask in shapes and [shape[1] for shape in shapes[mask]] == lengths]
    own = [mask for mask in masks if path in (mask, *(_beside(mask, _MASK, key) for key in (_TOKENS, *_USUAL)))]
    sides = {side for mask in own or masks for side in habits.sides[mask]}
    if len(sides) > 1:
        raise SpmdError(f"The rows of {path} are padded on both sides. Pass side='left' or side='right'.")
    return sides.pop() if sides else "right"


def _beside(path: str, ending: str, other: str) -> str:
    """The path of the tensor whose key has the `other` ending."""
    start, _, end = path.rpartition(ending)
    return start + other + end
