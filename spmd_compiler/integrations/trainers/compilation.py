"""Compiles the parts of a trainer's step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from spmd_compiler.capture.fragments import with_own_cache


@dataclasses.dataclass(frozen=True, eq=False)
class Compiler:
    backend: str
    options: Mapping[str, Any]

    def compile(self, function: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
        """With graphs of its own, apart from those of other trainers and models."""
        options = defaults | dict(self.options)
        return torch.compile(with_own_cache(function), backend=self.backend, options=options or None)
