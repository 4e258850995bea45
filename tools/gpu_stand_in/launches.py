"""Launches Inductor's Triton kernels in the interpreter."""

import functools
from typing import Any

import triton
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from tools.gpu_stand_in import cuda_graphs, log
from tools.gpu_stand_in.operators import all_on_host

TARGET = GPUTarget("cuda", 90, 32)
LARGEST_BLOCK = 1 << 16  # elements


class _Driver:
    """All that Inductor asks of Triton's driver, whose own start would need the real library."""

    def get_current_target(self) -> GPUTarget:
        return TARGET

    def get_current_device(self) -> int:
        return 0


def name_target() -> None:
    triton.runtime.driver.set_active(_Driver())
    triton_helpers.set_driver_to_gpu = lambda: None


def install() -> None:
    name_target()
    CachingAutotuner.run = _launch
    config.shape_padding = False  # it is decided by timing products


def _launch(kernel: CachingAutotuner, *args: Any, stream: int) -> None:
    _check_promises(kernel, args)
    log.add(log.Kernel(kernel.fn.__name__, kernel.filename))
    blocks = _widened(kernel, args)
    args, grid = kernel._interpret_args_grid(args, blocks)
    cuda_graphs.run(functools.partial(kernel.fn[grid], *all_on_host(args), **blocks.kwargs))


def _check_promises(kernel: CachingAutotuner, args: tuple) -> None:
    """Triton is told which arguments are multiples of 16. A GPU faults if one is not, and the interpreter would not."""
    for (index,), attributes in kernel.triton_meta["configs"][0].items():
        value = args[index].data_ptr() if isinstance(args[index], Tensor) else args[index]
        if value % dict(attributes).get("tt.divisibility", 1):
            raise RuntimeError(f"misaligned address: {kernel.fn.arg_names[index]} of {kernel.fn.__name__}")


def _widened(kernel: CachingAutotuner, args: tuple) -> triton.Config:
    """The interpreter's time goes by the number of blocks. A kernel may lack the mask for one beyond its size."""
    blocks = dict(kernel.configs[0].kwargs)
    sizes = dict(zip(kernel.fn.arg_names, args, strict=False))
    if blocks.keys() <= {"XBLOCK", "R0_BLOCK"} and "XBLOCK" in blocks and "xnumel" in sizes:
        rows = min(triton.next_power_of_2(sizes["xnumel"]), 1024)
        fitting = LARGEST_BLOCK // triton.next_power_of_2(sizes.get("r0_numel", 1))
        blocks["XBLOCK"] = max(blocks["XBLOCK"], min(rows, fitting))
    return triton.Config(blocks)
