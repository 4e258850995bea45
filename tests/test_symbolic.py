"""One plan for all sizes, with the ranks in step."""

import gc
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.distributed.tensor import Replicate, Shard
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from spmd_compiler.compiler import watching
from tests.compare import check, spread, trainable
from tests.ranks import on_ranks, run


def compiles(mesh, dynamic, backend="spmd_eager"):
    def program(x, weight):
        hidden = F.linear(x, weight).flatten(0, 1).softmax(0)
        return hidden, hidden.amax(0), x.cumsum(1), x.argmax(1)

    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)
    return [
        bool(
            check(
                mesh, program, (trainable(2, n, 5), Shard(1)), (trainable(6, 5), Replicate()), compiled=compiled
            ).graphs
        )
        for n in (7, 8, 9, 12, 4, 31, 3, 2, 10)
    ]


@pytest.mark.parametrize(("dynamic", "backend"), [(None, "spmd_eager"), (True, "spmd_eager"), (True, "spmd")])
def test_ranks_compile_on_the_same_few_calls(dynamic, backend):
    first, *others = run((3,), compiles, dynamic=dynamic, backend=backend)
    assert all(other == first for other in others)
    assert not any(first[2:6]) and sum(first) <= 4


@on_ranks(2)
def test_mark_dynamic(mesh):
    compiled = torch.compile(lambda x: x.sin().mean(0), backend="spmd_eager")
    with watching() as graphs:
        for rows in (6, 9, 20):
            x = spread(value := torch.randn(rows, 3), mesh, Shard(0))
            torch._dynamo.maybe_mark_dynamic(x, 0) if rows == 9 else torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(compiled(x).full_tensor(), value.sin().mean(0))
    assert len(graphs) <= 2


@on_ranks(2, 2)
def test_a_symbolic_dim_cut_twice_is_not_gathered_where_it_divides(mesh):
    def program(x):
        return x.flatten(0, 1).tanh()

    compiled = torch.compile(program, backend="spmd_eager", dynamic=True)
    for rows, new in [(8, True), (12, False), (7, True), (20, False), (9, False)]:
        report = check(mesh, program, (trainable(rows, 6, 5), Shard(0), Shard(0)), compiled=compiled)
        assert bool(report.graphs) == new
        assert rows != 8 or report.sent_bytes == 0


@on_ranks(2)
def test_a_rank_that_recompiles_alone_keeps_the_plan(mesh):
    def program(x, weight):
        return F.linear(x, weight / 20).sin().sum(1)

    compiled = torch.compile(program, backend="spmd_eager", dynamic=True)
    for rows in (6, 8191, 5):  # the best plans for few rows and for many differ
        check(
            mesh,
            program,
            (torch.randn(rows, 384), Shard(0)),
            (torch.randn(640, 384), Shard(0)),
            compiled=compiled,
            tolerance=1e-3,
        )
        if dist.get_rank() == 1:
            torch.compiler.reset()


@on_ranks(2)
def test_no_cache_keeps_a_graph_or_its_symbols_alive(mesh):
    """torch holds on to a ShapeEnv after any dynamic compilation, so what counts is that nothing of ours does."""

    def program(x):
        return (x * 2).to_local().sum() + x.softmax(0).full_tensor()

    with watching() as graphs:
        torch.compile(program, backend="spmd_eager", dynamic=True)(
            spread(trainable(6, 5), mesh, Shard(0))
        ).sum().backward()
    plans = [weakref.ref(each) for graph in graphs for each in (graph.executable.pieces[0], graph.program)]
    del graphs
    torch.compiler.reset()
    gc.collect()
    assert len(plans) == 4 and not any(plan() for plan in plans)

    stack = [vars(module) for name, module in sys.modules.items() if name.startswith("spmd_compiler")]
    seen = {id(each) for module in list(sys.modules.values()) for each in (module, getattr(module, "__dict__", None))}
    while stack:
        for held in gc.get_referents(stack.pop()):
            assert not issubclass(type(held), ShapeEnv | FakeTensor | torch.SymInt)
            foreign = callable(held) and not str(getattr(held, "__module__", "")).startswith("spmd_compiler")
            if id(held) not in seen and not foreign:
                seen.add(id(held))
                stack.append(held)


@on_ranks(2)
def test_weights_passed_as_arguments_stay_cut_by_heads(mesh):
    def program(x, weight):
        return F.linear(x, weight).view(x.shape[0], -1, 8).softmax(-1)

    report = check(mesh, program, (torch.randn(500, 6), Replicate()), (torch.randn(32, 6), Shard(0)), dynamic=True)
    assert report.sent_bytes == 0


@on_ranks(2)
def test_a_returned_view_whose_argument_is_a_whole_shape(mesh):
    def program(x, like):
        return x.view(like.shape), x.reshape(x.shape[:])

    compiled = torch.compile(program, backend="spmd_eager", dynamic=True, fullgraph=True)
    for rows in (4, 7):
        check(mesh, program, (trainable(rows, 6), Shard(0)), torch.ones(rows, 2, 3), compiled=compiled)
