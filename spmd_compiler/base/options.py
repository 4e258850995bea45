"""The settings that `torch.compile(..., options={...})` accepts."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

import torch._inductor

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.profiles import Profile, find_profile

GiB = 1 << 30

OWN_OPTIONS: dict[str, tuple[type, ...]] = {
    "profile": (str, os.PathLike, Profile),
    "bucket_bytes": (int,),
    "keep_gathered_bytes": (int,),
    "memory_price": (float, int),
    "recompute": (list, tuple),
    "check_ranks": (bool,),
}


@dataclasses.dataclass(frozen=True)
class Options:
    profile: Profile
    memory_price: float  # seconds for a byte that is saved for backward
    recompute: tuple[str, ...]  # the names of modules
    check_ranks: bool
    inductor: Mapping[str, Any] | None  # None runs the local graphs without Inductor

    @staticmethod
    def parse(given: Mapping[str, Any], mode: str | None, device_type: str, use_inductor: bool) -> Options:
        for name, value in given.items():
            _check(name, value)
        budgets = {name: given[name] for name in ("bucket_bytes", "keep_gathered_bytes") if name in given}
        inductor = torch._inductor.list_mode_options(mode or "default")
        inductor = inductor | {name: value for name, value in given.items() if name not in OWN_OPTIONS}
        return Options(
            dataclasses.replace(find_profile(given.get("profile"), device_type), **budgets),
            given.get("memory_price", 0) / GiB,
            tuple(given.get("recompute", ())),
            given.get("check_ranks", True),
            inductor if use_inductor else None,
        )


def _check(name: str, value: Any) -> None:
    if name not in OWN_OPTIONS:
        known = [*OWN_OPTIONS, *torch._inductor.list_options()]
        if name not in known:
            raise SpmdError(f"unknown option {name!r}{suggestion(name, known)}")
    elif not isinstance(value, OWN_OPTIONS[name]):
        raise SpmdError(f"the option {name!r} takes a value of type {OWN_OPTIONS[name][0].__name__}, not {value!r}")
    elif isinstance(value, int | float) and not value >= 0:
        raise SpmdError(f"the option {name!r} cannot be {value}")


def suggestion(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
