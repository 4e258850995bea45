"""Starts ranks that each have a stand-in."""

import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from unittest import mock

from tests.ranks import Pool
from tools.gpu_stand_in import runtime

SPAWNING = multiprocessing.get_context("spawn")  # a fork would come too late for the preloaded library


class _Pool(Pool):
    context = SPAWNING
    device_type = "cuda"
    backend = "cpu:gloo,cuda:gloo"  # under plain "gloo", a mesh would start NCCL

    @staticmethod
    def prepare() -> None:
        from tools.gpu_stand_in import attention, collectives, cuda_graphs, interpreter, launches, log, operators

        multiprocessing.set_start_method("fork", force=True)  # or a rank's locks are reported as leaked when it ends
        for part in (log, operators, attention, collectives, cuda_graphs, interpreter, launches):
            part.install()


class Gpus:
    """The processes start with the first run, and last to the end of the block."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape
        self.pool: Pool | None = None
        self.folder = tempfile.TemporaryDirectory()
        self.environment = {
            "LD_PRELOAD": str(runtime.build(Path(self.folder.name))),
            "LOCAL_RANK": "0",  # each rank sees one device
            "TORCHINDUCTOR_CACHE_DIR": self.folder.name,  # a real GPU must not find these entries
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_DEFAULT_FP_FUSION": "1",  # the default, which Triton warns of unless it is named
            "TRITON_INTERPRET": "1",
        }

    def run[Result](self, body: Callable[..., Result], /, **kwargs: Any) -> list[Result]:
        """Each rank's result of `body(mesh, **kwargs)`. The ranks import `body` by its name."""
        if not self.pool:
            with mock.patch.dict(os.environ, self.environment):
                self.pool = _Pool(math.prod(self.shape))
        try:
            return self.pool.call(self.shape, body, kwargs)
        except BaseException:
            self._stop()  # the ranks may be out of step
            raise

    def _stop(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self.folder.cleanup()
