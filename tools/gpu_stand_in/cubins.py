"""Compiles generated kernels for sm_90, with the assembler that Triton ships. The interpreter accepts more than it."""

import runpy
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tools.gpu_stand_in import launches
from tools.gpu_stand_in.ranks import SPAWNING


def compile_all(sources: Iterable[str]) -> list[bytes]:
    """In another process, since this changes Triton's driver, and in a rank Triton can only interpret."""
    with ProcessPoolExecutor(1, SPAWNING, launches.name_target) as pool:
        return list(pool.map(_compile, sources))


@config.patch(use_static_triton_launcher=False)  # it would load the binary
def _compile(source: str) -> bytes:
    (kernel,) = (x for x in runpy.run_path(source).values() if isinstance(x, CachingAutotuner))
    return kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"]
