"""The settings that `torch.compile(..., options={...})` accepts."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.profiles import Profile, find_profile

GiB = 1 << 30

OWN_OPTIONS: dict[str, tuple[type, ...]] = {
    "profile": (str, os.PathLike, Profile),
    "bucket_bytes": (int,),
    "keep_gathered_bytes": (int,),
    "memory_price": (float, int),
    "recompute": (list, tuple),
    "recompute_except": (list, tuple),
    "check_ranks": (bool,),
    "unreduced_bytes": (int,),
    "micro_batches": (int,),
}


_PLANNED = "_spmd_plan"  # on a parameter: its plan's options, and the placements of its optimizer state


@dataclasses.dataclass(frozen=True)
class Options:
    profile: Profile
    memory_price: float  # seconds for a byte that is saved for backward
    recompute: tuple[str, ...]  # the names of modules
    check_ranks: bool
    inductor: Mapping[str, Any] | None = None  # its settings. None runs the local graphs without it.
    draws_as_eager: bool = False
    cudagraphs: bool = False
    unreduced_bytes: int | None = None  # None: backward reduces every gradient
    micro_batches: int = 1
    recompute_except: tuple[str, ...] = ()  # within those modules, the ones whose products are kept

    @staticmethod
    def parse(given: Mapping[str, Any], device_type: str, others: Collection[str] = ()) -> Options:
        """`others` are the further names that `given` may have."""
        for name, value in given.items():
            _check(name, value, others)
        budgets = {name: given[name] for name in ("bucket_bytes", "keep_gathered_bytes") if name in given}
        return Options(
            dataclasses.replace(find_profile(given.get("profile"), device_type), **budgets),
            given.get("memory_price", 0) / GiB,
            tuple(given.get("recompute", ())),
            given.get("check_ranks", True),
            unreduced_bytes=given.get("unreduced_bytes"),
            micro_batches=given.get("micro_batches", 1),
            recompute_except=tuple(given.get("recompute_except", ())),
        )


def attach_plan(parameter: Any, options: Mapping[str, Any], state: tuple) -> None:
    """So that whatever is compiled on the parameter keeps to the plan's budget."""
    setattr(parameter, _PLANNED, (options, state))


def planned_options(inputs: Iterable[Any]) -> dict[str, Any]:
    return next((getattr(x, _PLANNED)[0] for x in inputs if isinstance(x, Tensor) and hasattr(x, _PLANNED)), {})


def planned_state(parameter: Tensor) -> tuple | None:
    return getattr(parameter, _PLANNED, (None, None))[1]


def _check(name: str, value: Any, others: Collection[str]) -> None:
    if name not in OWN_OPTIONS:
        if name not in others:
            raise SpmdError(f"unknown option {name!r}{suggestion(name, [*OWN_OPTIONS, *others])}")
    elif not isinstance(value, OWN_OPTIONS[name]):
        raise SpmdError(f"the option {name!r} takes a value of type {OWN_OPTIONS[name][0].__name__}, not {value!r}")
    elif isinstance(value, list | tuple) and not all(isinstance(each, str) for each in value):
        raise SpmdError(f"the option {name!r} takes the names of modules, not {value!r}")
    elif isinstance(value, int | float) and not value >= (name == "micro_batches"):
        raise SpmdError(f"the option {name!r} cannot be {value}")


def suggestion(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
