"""Draws follow the first rank, keep their odds, and are the same in backward."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Replicate
from torch.fx.experimental.proxy_tensor import make_fx

from spmd_compiler.local import noise
from tests.compare import assert_close
from tests.loops import Devices, snapshot
from tests.ranks import on_ranks, run

DRAWS = {
    "plain odds": lambda x, odds: x + torch.multinomial(odds, 4),
    "plain mask": lambda x, odds: x + F.dropout(odds, 0.5)[:4] + torch.poisson(odds * 50)[:4],
    "distribution": lambda x, odds: x + torch.distributions.Gamma(odds[:4], 1.0).sample(),
    "branch": lambda x, odds: torch.cond(x.sum() > -1, lambda x: x + torch.randn_like(x), torch.clone, (x,)),
    "loop": lambda x, odds: torch.while_loop(lambda x: x.sum() < 5, lambda x: (x + torch.rand_like(x),), (x,))[0],
}


def draw(mesh, kind):
    on = Devices(mesh)
    x = on.place(torch.zeros(4), Replicate())
    torch.manual_seed(dist.get_rank())
    return on.compile(DRAWS[kind])(x, torch.ones(100)).redistribute(placements=[Replicate()]).to_local().tolist()


@pytest.mark.parametrize("kind", DRAWS)
def test_ranks_that_are_seeded_apart_get_the_same_values(kind):
    first, *others = run((2,), draw, kind=kind) + run((3,), draw, kind=kind)
    assert any(first) and all(other == first for other in others)


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_odds_do_not_depend_on_the_dtype(mesh, dtype):
    def masks(x):
        return F.dropout(x, 0.002) == 0, torch.empty_like(x).bernoulli_(0.002) == 1, F.dropout1d(x, 0.3) == 0

    def drawn(dtype):
        torch.manual_seed(0)
        return snapshot(on.compile(masks)(on.place(torch.ones(500, 400, dtype=dtype))))

    on = Devices(mesh)
    assert_close(narrow := drawn(dtype), drawn(torch.float32))
    assert all(340 < mask.sum() < 460 for mask in narrow[:2])


@on_ranks(2)
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_backward_has_the_mask_of_forward_under_a_memory_budget(mesh, budget):
    on = Devices(mesh)
    x, identity = on.random(8, 8, grad=True), torch.eye(8)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = on.compile(lambda x: (F.dropout(x @ identity) * torch.poisson(x.detach() * 0 + 2)) @ identity)(x)
        y.sum().backward()
    assert_close(x.grad, snapshot(y) / snapshot(x))


@on_ranks(2)
def test_a_draw_that_the_gradient_of_a_branch_would_repeat_is_refused(mesh):
    on = Devices(mesh)
    with pytest.raises(RuntimeError, match=r"test_random_values.py:\d+, the gradient of a branch"):
        on.compile(lambda x: torch.cond(x.sum() > 0, F.dropout, torch.sin, (x,)))(on.random(4, grad=True))


def test_no_product_of_a_position_is_free_of_the_seed():
    """Inductor would compute such a product as an index, which has 32 bits on a GPU."""

    def drawn(seed):
        return noise.draw(seed, [4, 1 << 32], [torch.arange(4), torch.arange(8)], "uniform", torch.float32)

    with FakeTensorMode():
        graph = make_fx(drawn)(torch.zeros((), dtype=torch.int64)).graph
    loaded = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if loaded.intersection(node.all_input_nodes) and "_like" not in str(node.target):
            loaded.add(node)
    assert loaded.issuperset(graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor))
    assert len(drawn(torch.tensor(5))[:, 0].unique()) == 4
