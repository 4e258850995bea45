"""Mistakes get a clear error on every rank, and leave the tensors as they were."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler as spmd
from tests.compare import assert_close, spread
from tests.ranks import Pool, on_ranks


def compiled(program, **options):
    return torch.compile(program, backend="spmd_eager", options=options)


@on_ranks(2, 2)
def test_ranks_with_their_own_plain_batch(mesh):
    def update(weight, batch):
        weight.add_(batch.sum(0))

    weight = spread(torch.zeros(4), mesh, Shard(0), Replicate())
    with pytest.raises(
        spmd.SpmdError, match=r"argument batch in update \(.*test_errors.py:\d+\).* rank 3 .*shard_batch"
    ):
        compiled(update)(weight, torch.ones(2, 4) + (dist.get_rank() == 3))
    assert_close(weight, torch.zeros(4))


@on_ranks(2)
def test_plain_tensors_are_checked_again_on_later_calls(mesh):
    program, x = compiled(lambda x, scale: x * scale), spread(torch.ones(4), mesh, Shard(0))
    for _ in range(3):
        program(x, torch.ones(4))
    with pytest.raises(spmd.SpmdError, match="argument scale"):
        program(x, torch.ones(4) * dist.get_rank())


@on_ranks(2)
@pytest.mark.parametrize("difference", ["shape", "placements", "options", "program"])
def test_ranks_that_disagree(mesh, difference):
    odd = {difference: dist.get_rank()}.get
    x = spread(torch.ones(6 + 2 * odd("shape", 0), 4), mesh, Shard(odd("placements", 0)))
    program = (lambda x: x.exp().sum()) if odd("program") else (lambda x: x.sin().sum())
    expected = {"shape": r"x .*\[6, 4\].*\[8, 4\]", "placements": r"x .*dim=0.*dim=1"}.get(difference, difference)
    program.__code__ = program.__code__.replace(co_name=difference)
    with pytest.raises(spmd.SpmdError, match=f"disagree on the (argument )?{expected}"):
        compiled(program, bucket_bytes=1000 + odd("options", 0))(x)


@on_ranks(2)
def test_a_graph_that_needs_no_other_rank_may_run_on_one(mesh):
    x = spread(torch.ones(4), mesh, Shard(0))
    if dist.get_rank() == 0:
        assert compiled(lambda x: (x * 2).to_local().sum())(x) == 4


@on_ranks(2)
def test_a_local_value_that_meets_a_dtensor(mesh):
    x = spread(torch.ones(4), mesh, Shard(0))
    with pytest.raises(RuntimeError, match=r"test_errors.py:\d+, a DTensor meets a value from the to_local\(\)"):
        compiled(lambda x: x * x.to_local().sum())(x)


@on_ranks(2, 2)
def test_unrelated_meshes(mesh):
    x, y = (
        spread(torch.ones(4), mesh, Shard(0), Shard(0)),
        spread(torch.ones(4), DeviceMesh("cpu", [0, 3, 1, 2]), Shard(0)),
    )
    with pytest.raises(RuntimeError, match=r"test_errors.py:\d+, these meshes are not slices of one mesh"):
        compiled(lambda x, y: x + y)(x, y)


@on_ranks(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_byte": 1}, "did you mean 'bucket_bytes'"),
        ({"bucket_bytes": "1MB"}, "type int"),
        ({"profile": "x"}, "h100"),
    ],
)
def test_bad_options(mesh, options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(torch.sin, **options)(spread(torch.ones(4), mesh, Shard(0)))


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "message"), [(Shard(2), "out of range"), ({"tp": Shard(0)}, "no dimension named 'tp'")]
)
def test_bad_layouts(mesh, layout, message):
    x = spread(torch.ones(4), mesh, Shard(0))
    for program in (spmd.constrain, compiled(lambda x, layout: spmd.constrain(x + 1, layout))):
        with pytest.raises(RuntimeError, match=message):
            program(x, layout)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(spmd.SpmdError, match=rf"cannot place 1\.bias of shape \[2\]: .*{message}"):
        spmd.distribute(model, mesh, {"1.bias": layout})
    assert not any(isinstance(p, DTensor) for p in model.parameters())


@on_ranks(2)
def test_a_pattern_that_matches_nothing(mesh):
    with pytest.raises(spmd.SpmdError, match=r"'\*.wieght' matches no parameter; did you mean '0.weight'"):
        spmd.distribute(nn.Sequential(nn.Linear(2, 2)), mesh, {"*.wieght": Shard(0)})


def lose_a_rank(mesh, how):
    def step(weight):
        weight.sub_(weight.sum())

    weight, program = spread(torch.ones(4), mesh, Shard(0)), compiled(step)
    if how == "dies":
        for _ in range(2):
            program(spread(torch.ones(4), mesh, Shard(0)))
        if dist.get_rank() == 1:
            return threading.Timer(1, os._exit, [1]).start()
    elif dist.get_rank() == 1:
        program = compiled(step, no_such_option=1)
    with pytest.raises(RuntimeError, match="no_such_option" if dist.get_rank() else "another rank"):
        program(weight)
    assert_close(weight.to_local(), torch.ones(2))


@pytest.mark.parametrize("how", ["dies", "fails to compile"])
def test_a_lost_rank(how):
    pool = Pool(2, seconds=8)
    try:
        pool.call((2,), lose_a_rank, {"how": how})
    finally:
        pool.close()


@on_ranks(2)
def test_shard_batch_joins_equal_batches_and_refuses_others(mesh):
    batch = spmd.shard_batch({"ids": torch.full((2, 3), dist.get_rank()), "name": "text"}, mesh)
    assert batch["name"] == "text" and batch["ids"].full_tensor()[:, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(
        spmd.SpmdError, match=r"shapes of the batch .* rank 0 has \[\[2, 3\]\], and rank 1 has \[\[2, 4"
    ):
        spmd.shard_batch(torch.ones(2, 3 + dist.get_rank()), mesh)
