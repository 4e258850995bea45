"""Draws random programs, shapes, meshes and layouts."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard

FLAGS = (False, True, False, True)  # a comparison with a symbolic number would not be a bool

# Each takes two tensors of one shape, a dim, and a small number.
STEPS = {
    "add": lambda x, y, dim, k: x + y * k,
    "mul": lambda x, y, dim, k: x * y.tanh(),
    "where": lambda x, y, dim, k: torch.where(y.detach().cos() > 0.3, x, y),
    "sum": lambda x, y, dim, k: x.sum(dim, keepdim=FLAGS[k] or x.ndim == 1) / 2,
    "mean": lambda x, y, dim, k: x - x.mean(dim, keepdim=True),
    "logsumexp": lambda x, y, dim, k: x.logsumexp(dim, keepdim=True) + y,
    "softmax": lambda x, y, dim, k: x.softmax(dim),
    "norm": lambda x, y, dim, k: F.layer_norm(x, x.shape[dim:], eps=0.1),
    "cumsum": lambda x, y, dim, k: x.cumsum(dim) / 2,
    "transpose": lambda x, y, dim, k: x.transpose(dim, k % x.ndim),
    "flatten": lambda x, y, dim, k: x.flatten(dim, min(dim + 1, x.ndim - 1)),
    "unflatten": lambda x, y, dim, k: (
        x.unflatten(dim, (k + 1, -1)) if x.shape[dim] % (k + 1) == 0 and x.ndim < 4 else x
    ),
    "reshape": lambda x, y, dim, k: x.reshape(x.shape[::-1]),
    "slice": lambda x, y, dim, k: x.narrow(dim, k % x.shape[dim], x.shape[dim] - k % x.shape[dim]),
    "chunk": lambda x, y, dim, k: x.chunk(k + 1, dim)[-1],
    "cat": lambda x, y, dim, k: torch.cat([x, y.narrow(dim, 0, min(k + 1, y.shape[dim]))], dim),
    "roll": lambda x, y, dim, k: x.roll(k, dim) - y,
    "flip": lambda x, y, dim, k: x.flip(dim),
    "pad": lambda x, y, dim, k: F.pad(x, (k, 1), value=0.5),
    "index": lambda x, y, dim, k: x.index_select(dim, torch.arange(5) * (k + 1) % x.shape[dim]),
    "write": lambda x, y, dim, k: _written(x, y, dim, k % x.shape[dim]),
    "matmul": lambda x, y, dim, k: x @ y.mT / 4 if x.ndim > 1 and x.shape[-2] < 16 else x * y.sum(),
    "variance": lambda x, y, dim, k: y * (x.var(dim, correction=0, keepdim=True) + 1).rsqrt(),
    "product": lambda x, y, dim, k: y * x.cos().prod(dim, keepdim=True),
    "logcumsumexp": lambda x, y, dim, k: x.logcumsumexp(dim),
    "triangle": lambda x, y, dim, k: x.tril(k - 1) + y.triu(k) if x.ndim > 1 else x,
    "diagonal": lambda x, y, dim, k: x.diagonal(0, dim, dim - 1) if x.ndim > 1 else x,
    "stride": lambda x, y, dim, k: x[(*[slice(None)] * dim, slice(None, None, k + 1))],
    "stack": lambda x, y, dim, k: torch.stack([x, y], dim).flatten(dim, dim + 1) if x.shape[dim] < 30 else x,
    "repeat": lambda x, y, dim, k: x.repeat_interleave(2, dim) if k % 2 else x.tile([2, *[1] * (x.ndim - dim - 1)]),
    "windows": lambda x, y, dim, k: x.unfold(dim, min(k + 1, x.shape[dim]), 2).mean(-1),
    "gather": lambda x, y, dim, k: x.gather(dim, _indices(x, dim, k)),
    "scatter": lambda x, y, dim, k: x.scatter_add(dim, _indices(x, dim, k), y),
    "entropy": lambda x, y, dim, k: (
        y
        * F.cross_entropy(x.flatten(0, -2), _indices(x, -1, k)[..., 0].flatten(), ignore_index=1, reduction="sum").cos()
        if x.ndim > 1
        else x
    ),
    "pool": lambda x, y, dim, k: F.avg_pool1d(x.reshape(-1, 1, x.shape[-1]), 3, k + 1, 1),
    "resize": lambda x, y, dim, k: F.interpolate(x.reshape(-1, 1, x.shape[-1]), 3 * k + 2, mode="linear"),
    "attend": lambda x, y, dim, k: (
        F.scaled_dot_product_attention(*(z.reshape(1, -1, *x.shape[-2:]) for z in (x, y, y.sin())), is_causal=FLAGS[k])[
            0
        ]
        if x.ndim > 1
        else x
    ),
    "convolve": lambda x, y, dim, k: F.conv1d(
        x.reshape(-1, 1, x.shape[-1]), y.flatten()[:1].expand(2, 1, 3), stride=k + 1, padding=1
    ),
}


def _indices(x, dim, k):
    return (torch.arange(x.numel()) * (k + 2) // 3 % x.shape[dim]).view(x.shape)


def _written(x, y, dim, index):
    x = x.clone()
    x.select(dim, index).add_(y.select(dim, 0))
    return x


class Program:
    def __init__(self, steps):
        self.steps = steps

    def __repr__(self):
        return f"Program({self.steps})"

    def __call__(self, *inputs):
        values = list(inputs)
        for name, first, second, dim, k in self.steps:
            x = values[-1 - first % len(values)]
            alike = [y for y in values if y.shape == x.shape]
            values.append(STEPS[name](x, alike[second % len(alike)], dim % x.ndim, k))
        return values[-1], values[len(values) // 2] * 2


@st.composite
def cases(draw, meshes):
    """A program, a mesh shape, an input shape, and placements for each of two inputs."""
    ranks, small = draw(st.sampled_from(meshes)), st.integers(0, 3)
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12]), min_size=1, max_size=3))
    placement = st.sampled_from([*map(Shard, range(len(shape))), Replicate(), Partial()])
    steps = st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([0, 0, 0, 1, 2]), small, small, small)
    placements = [tuple(draw(placement) for _ in ranks) for _ in range(2)]
    return Program(draw(st.lists(steps, min_size=1, max_size=7))), ranks, shape, placements
