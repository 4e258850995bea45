"""Sliding windows over cut spatial dims, as convolution and pooling have them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from spmd_compiler.local.neighbours import RunsByRank
from spmd_compiler.local.site import Request, Site
from spmd_compiler.local.tile import pad_dim
from spmd_compiler.rules.notation import Dim
from spmd_compiler.rules.windows import Window, exchanging, read
from spmd_compiler.sharding.runs import Run
from spmd_compiler.sharding.sizes import TensorType, chunk, is_static


class Halos:
    """The last `len(kernel)` dims of `x` are space, labelled `s` and the dim's number."""

    def __init__(
        self, x: TensorType, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool = False
    ) -> None:
        self.first = x.ndim - len(kernel)
        self.kernel = list(kernel)
        self.stride, self.padding, self.dilation = (per_dim(each, len(kernel)) for each in (stride, padding, dilation))
        self.windows: dict[int, Window] = {}
        for dim, *sizes in zip(
            range(self.first, x.ndim), self.kernel, self.stride, self.padding, self.dilation, strict=True
        ):
            if is_static(extent := x.shape[dim], *sizes):
                size, step, pad, gap = sizes
                reach = (size - 1) * gap + 1
                count = (extent + 2 * pad - reach + (step - 1) * ceil) // step + 1
                count -= ceil and (count - 1) * step >= extent + pad  # no window starts in the padding
                if min(extent, count) > 1:
                    self.windows[dim] = Window(extent, count, -pad, step, reach)
        self.dims: list[Dim] = [f"s{dim}" if dim in self.windows else None for dim in range(self.first, x.ndim)]
        self.traits = exchanging({f"s{dim}": [window] for dim, window in self.windows.items()})

    def cut(self, site: Site) -> list[tuple[int, Window, int]]:
        return [(dim, window, axis) for dim, window in self.windows.items() for axis in site.axes(f"s{dim}")]

    def local_padding(self, site: Site) -> list[Any]:
        """A halo brings its own padding."""
        return [0 if site.axes(f"s{dim}") else pad for dim, pad in enumerate(self.padding, self.first)]

    def around(self, site: Site, operand: int, x: Tensor, fill: Any = 0) -> Tensor:
        for dim, window, axis in self.cut(site):
            x = read(site, operand, x, dim, window, axis, fill)
        return x

    def readers(self, site: Site, operand: int, y: Tensor) -> Tensor:
        """Of `y`, which is shaped like the result, the positions whose windows touch this rank's shard of `x`."""
        for dim, window, axis in self.cut(site):
            (y,) = site.fetch([Request(operand, y, dim, _readers(window, site.mesh.ranks[axis]))], axis)
        return y

    def gradient(self, site: Site, grad: Tensor, x: Tensor, backward: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The gradient of this rank's shard. `backward(grad, x)` needs only the shape of `x`."""
        shape, margins = list(x.shape), {}
        for dim, window, axis in self.cut(site):
            me = site.mesh.coordinate[axis]
            ((first, length),) = _readers(window, site.mesh.ranks[axis])(me)
            assert first is not None
            shape[dim] = (length - 1) * window.stride + window.reach
            margins[dim] = first * window.stride + window.offset - me * x.shape[dim]
        result = backward(self.readers(site, 0, grad), x.new_zeros(shape))
        for dim, margin in margins.items():
            result = pad_dim(result, dim, max(margin, 0), x.shape[dim]).narrow(dim, max(-margin, 0), x.shape[dim])
        return result


def per_dim(setting: Any, count: int) -> list[Any]:
    return list(setting) * (count // len(setting)) if isinstance(setting, list | tuple) else [setting] * count


def _readers(window: Window, ranks: int) -> RunsByRank:
    """As many on every rank."""
    count = chunk(window.source, ranks)
    length = (count + window.reach - 2) // window.stride + 1
    return lambda rank: (Run(-((window.reach - 1 + window.offset - rank * count) // window.stride), length),)
