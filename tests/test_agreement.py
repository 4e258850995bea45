"""Ranks that disagree get an error on the very call, and ranks that may differ get none."""

import dataclasses
import itertools
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import spmd_compiler as spmd
from spmd_compiler.runtime import agreement, checksums, messages
from spmd_compiler.sharding.mesh import Mesh
from tests.compare import assert_close
from tests.loops import Devices, snapshot
from tests.ranks import on_ranks

SCALES = {
    "an int": lambda n: 3 + n,
    "a float": lambda n: 0.5 + n,
    "a lone number": lambda n: torch.tensor(1.0 + n),
    "a tensor": lambda n: torch.arange(4.0).roll(n).bfloat16(),
    "a dtype": lambda n: torch.ones((), dtype=[torch.float32, torch.float64][n % 2]),
    "a list": lambda n: [1.0, 2.0, 3.0, 4.0 + n],
}


@on_ranks(2)
@pytest.mark.parametrize("kind", SCALES)
@pytest.mark.parametrize("call", [0, 4])
def test_one_rank_brings_another_value(mesh, kind, call):
    on = Devices(mesh)
    weight, update = on.random(4), on.compile(lambda x, k: x.mul_(torch.tensor(k) if isinstance(k, list) else k))
    for index in range(call):
        update(weight, SCALES[kind](index % 2))
    before = snapshot(weight)
    with pytest.raises(spmd.SpmdError, match=r"The ranks disagree on .*test_agreement.py:\d+"):
        update(weight, SCALES[kind](dist.get_rank()))
    assert_close(weight, before, 0)


@on_ranks(2)
@pytest.mark.parametrize("how", ["by index", "as an argument", "by its own call"])
def test_ranks_read_different_layers(mesh, how):
    on, rank = Devices(mesh), dist.get_rank()
    layers, x = on.distribute(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])), on.random(6, 4)
    with pytest.raises(spmd.SpmdError, match="disagree"):
        if how == "by index":
            on.compile(lambda index: layers[index](x))(rank)
        elif how == "as an argument":
            on.compile(lambda layer: layer(x))(layers[rank])
        else:
            on.compile(layers[rank])(x)


@on_ranks(2, 2)
@pytest.mark.parametrize("other", ["function", "backward", "shard_batch"])
def test_one_rank_is_somewhere_else(mesh, other):
    on = Devices(mesh)
    x, forward = on.random(4, grad=True), on.compile(lambda x: x.softmax(0)[0])
    loss = forward(x)
    calls = {
        "function": lambda: on.compile(lambda: x.sum())(),
        "backward": loss.backward,
        "shard_batch": lambda: spmd.shard_batch(torch.ones(2), mesh),
    }
    with pytest.raises(spmd.SpmdError, match="disagree"):
        calls[other]() if dist.get_rank() == 2 else forward(x)


@on_ranks(2)
def test_a_number_from_a_local_tensor_meets_a_dtensor(mesh):
    on = Devices(mesh)
    with pytest.raises(RuntimeError, match=r"a DTensor meets a value from the to_local"):
        on.compile(lambda x: x / x.to_local().sum().item())(on.random(4))


@on_ranks(2)
def test_ranks_may_differ_in_local_code_and_one_may_log(mesh):
    def program(shard, rank):
        return DTensor.from_local(shard.sum(0, keepdim=True) * rank, mesh, [Shard(0)]).sum()

    on, rank = Devices(mesh), dist.get_rank()
    for rows in (2, 3, 4):
        total = on.compile(program)(torch.ones(rows + 5 * rank), rank)
        if rank == 0:
            assert on.compile(lambda loss: loss / 2)(total).to_local() == (rows + 5) / 2


@on_ranks(2, 2)
def test_replicas_of_a_batch_must_be_equal(mesh):
    rows = torch.full((2, 3), mesh.get_local_rank("dp"))
    assert spmd.shard_batch({"ids": rows}, mesh, {"dp": Shard(0)})["ids"].full_tensor()[:, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(spmd.SpmdError, match=r"rows of batch\['ids'\] .* rank 2 .* rank 3 .* must load the same batch"):
        spmd.shard_batch({"ids": rows + (dist.get_rank() == 3)}, mesh, {"dp": Shard(0)})
    with pytest.raises(spmd.SpmdError, match="dtypes of the batch"):
        spmd.shard_batch(rows.int() if dist.get_rank() else rows, mesh)


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    extra: object = None


@on_ranks(2)
def test_a_batch_keeps_its_types_and_is_left_as_it_was(mesh):
    rows = torch.full((1, 3), dist.get_rank())
    batch = Batch(rows, [transformers.BatchEncoding({"ids": rows}), types.SimpleNamespace(ids=rows, name="text")])
    joined = spmd.shard_batch(batch, mesh)
    total = Devices(mesh).compile(lambda batch: batch.ids + batch.extra[0]["ids"] + batch.extra[1].ids)(joined)
    assert_close(total, torch.tensor([[0] * 3, [3] * 3]))
    assert list(map(type, joined.extra)) == list(map(type, batch.extra)) and batch.extra[0]["ids"] is rows


def test_the_checksum_for_devices_sees_values_and_their_order():
    x, signs = torch.randn(3000, 3, generator=torch.Generator().manual_seed(0)), torch.ones(3000, 3)
    signs[:2] = -1
    variants = [x, x.flip(0), x.flip(1), x.roll(1024), x * signs, x.bfloat16(), x[:-1]]
    sums = [checksums.weighted_sum([torch.tensor(True), each]).item() for each in (*variants, x.t().contiguous().t())]
    assert all(a != b for a, b in itertools.combinations(sums[:-1], 2)) and sums[-1] == sums[0]


@on_ranks(2)
def test_tensors_on_a_device_are_compared_in_the_next_message_over_a_group_of_the_hosts(mesh):
    class OnDevice(torch.Tensor):
        is_cpu = False

    twin, reads = messages.gloo_twin(mesh.get_group()), mock.Mock(return_value=dist.get_rank())
    with (
        mock.patch.object(agreement, "start_device_checksum", return_value=reads),
        mock.patch.object(messages, "host_groups", return_value=[twin]),
    ):
        agreement.require_agreement(Mesh(mesh), {}, "step", {"the argument mask": torch.ones(2).as_subclass(OnDevice)})
        reads.assert_not_called()
        with pytest.raises(spmd.SpmdError, match="the argument mask of the last call of step"):
            agreement.require_agreement(Mesh(mesh), {}, "save")
