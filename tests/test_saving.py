"""`save` and `load`."""

import copy
import os
import random
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import spmd_compiler as spmd
from spmd_compiler.api import checkpoints
from tests.compare import assert_close, full, spread
from tests.ranks import on_ranks, run

STORED = Path(__file__).with_name("stored")


def network(width=96):
    model = nn.Sequential(nn.Linear(48, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 6))
    model.unused = nn.Parameter(torch.ones(3))
    return model


def train(mesh, until, rules=None, folder=None):
    """Resumes if there is a checkpoint, and returns the losses."""
    model, losses = network(), []
    if mesh:
        spmd.distribute(model, mesh, rules)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    job = dict(model=model, optimizer=optimizer, schedule=torch.optim.lr_scheduler.StepLR(optimizer, 3))
    job["scaler"] = torch.amp.GradScaler("cpu")
    start = spmd.load(folder, **job, step=0)["step"] if folder and folder.exists() else 0
    assert model.unused not in optimizer.state

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = torch.compile(step, backend="spmd_eager") if mesh else step
    for index in range(start, until):
        x = torch.randn(12, 48, generator=torch.Generator().manual_seed(index))
        losses.append(full(step(spread(x, mesh, Shard(0)) if mesh else x)).item())
        job["schedule"].step()
    if folder:
        spmd.save(folder, **job, step=until)
    return losses


def test_a_job_resumes_on_other_ranks_and_layouts(tmp_path):
    folder = tmp_path / "run"
    losses = run((2,), train, until=2, rules={}, folder=folder)[0]
    losses += run((3,), train, until=4, rules={"*.weight": Shard(0)}, folder=folder)[0]
    losses += train(None, 6, folder=folder)
    losses += run((2,), train, until=7, rules={"0.weight": Shard(1)}, folder=folder)[0]
    torch.manual_seed(0)
    assert losses == pytest.approx(train(None, 7), rel=1e-4)
    assert len(list(folder.iterdir())) == 2


@on_ranks(2)
def test_a_compiled_step_goes_on_from_a_load(mesh, tmp_path):
    model, x = spmd.distribute(network(), mesh, {}), spread(torch.randn(12, 48), mesh, Shard(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    @torch.compile(backend="spmd_eager")
    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def after_two_steps():
        step()
        step()
        return copy.deepcopy(full(list(model.state_dict().values())))

    for _ in range(2):  # first with no state in the optimizer, and then with state that is cut further
        spmd.save(tmp_path, model=model, optimizer=optimizer)
        expected = after_two_steps()
        spmd.load(tmp_path, model=model, optimizer=optimizer)
        assert_close(after_two_steps(), expected, 0)
    assert optimizer.state[model[0].weight]["exp_avg"].placements == (Shard(0),)


@on_ranks(2)
def test_values_and_the_random_state_of_each_rank(mesh, tmp_path):
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand(), torch.rand((), generator=generator).item()

    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(rank)
    torch.manual_seed(rank)
    total = torch.distributed.tensor.DTensor.from_local(torch.tensor(2.0), mesh, [Partial()])
    progress = {"seen": [rank], "best": total, "average": spread(torch.arange(5.0), mesh, Shard(0))}
    spmd.save(tmp_path, progress=progress, generator=generator, name="a")
    expected = draws()
    average = spread(torch.zeros(5), mesh, Replicate())
    fresh = {"best": None, "average": average}
    assert spmd.load(tmp_path, progress=fresh, generator=generator, name="")["name"] == "a"
    assert draws() == expected and fresh["seen"] == [rank] and fresh["best"] == 4
    assert_close(average, torch.arange(5.0))


@on_ranks(2)
def test_weights_and_torch_read_what_was_saved(mesh, tmp_path):
    reference, strided = network(), {"0.weight": _StridedShard(0, split_factor=3)}
    model = spmd.distribute(copy.deepcopy(reference), mesh, strided)
    spmd.save(tmp_path, model=torch.compile(model), optimizer=torch.optim.Adagrad(model.parameters()))
    with torch.device("meta"):
        blank = network()
    plain = network().state_dict()
    dcp.load({"model": plain}, checkpoint_id=tmp_path)
    loaded = spmd.distribute(network(), mesh, strided)
    spmd.load(tmp_path, model=loaded)
    for state in (spmd.distribute(blank, mesh, strided, weights=tmp_path).state_dict(), plain, loaded.state_dict()):
        assert_close(dict(state), dict(reference.state_dict()), 0)


@on_ranks(2)
@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_full_disk_leaves_the_last_checkpoint(mesh, full_rank, tmp_path):
    model = spmd.distribute(nn.Linear(256, 256), mesh, {"*": Shard(0)})
    (tmp_path / "notes.txt").touch()
    spmd.save(tmp_path, model=model, step=1)
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == full_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.raises(spmd.SpmdError, match=f"cannot save to .*on rank {full_rank}"):
            spmd.save(tmp_path, model=model, step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert spmd.load(tmp_path, model=model, step=0) == {"step": 1} and sorted(tmp_path.rglob("*")) == before


def test_a_save_that_is_killed_at_any_point(tmp_path):
    """A copy of the folder, before each call that changes it, is what a kill there would leave."""
    folder, copies = tmp_path / "run", []
    spmd.save(folder, weight=nn.ParameterList([torch.ones(4)]), step=1)

    def watching(function):
        def watched(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return function(*args, **kwargs)

        return watched

    calls = {name: watching(getattr(os, name)) for name in ("fsync", "rename", "replace", "unlink", "rmdir")}
    with mock.patch.multiple(os, **calls):
        spmd.save(folder, weight=nn.ParameterList([torch.full((4,), 2.0)]), step=2)
    steps = []
    for each in copies:
        weight = nn.ParameterList([torch.zeros(4)])
        steps.append(spmd.load(each, weight=weight, step=0)["step"])
        assert weight[0].eq(steps[-1]).all()
        spmd.save(each, step=3)
        assert len(list(each.iterdir())) == 2
    assert steps == sorted(steps) and set(steps) == {1, 2}


class Refusing:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if dist.get_rank():
            raise ValueError("not today")


@on_ranks(2)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flipped", "has changed since"),
        ("cut short", "cut short"),
        ("file missing", "No such file"),
        ("absent", "there is no checkpoint"),
        ("other model", r"model: 0\.weight is \[96, 48\] in it, and \[64, 48\] here"),
        ("other optimizer", "Adagrad in it, and SGD here"),
        ("unknown part", "has no teacher"),
        ("refusing part", "not today"),
    ],
)
def test_a_failed_load_changes_nothing(mesh, fault, message, tmp_path):
    def job(width, optimizer):
        model = spmd.distribute(network(width), mesh, {"*": Shard(0)})
        return dict(model=model, optimizer=optimizer(model.parameters(), lr=0.1))

    saved = job(96, torch.optim.Adagrad)
    saved["optimizer"].param_groups[0]["lr"] = 7.0
    spmd.save(tmp_path, **saved, refusing=Refusing(), log=[1])
    if dist.get_rank() == 0:
        (file,) = tmp_path.glob("*/__1_0.distcp")
        data = file.read_bytes()
        start = data.rindex(full_bytes := b"\x00\x00\x80\x3f" * 48)  # the scales of the norm
        changed = {"flipped": data[:start] + bytes(len(full_bytes)) + data[start + 192 :], "cut short": data[:-900]}
        file.write_bytes(changed.get(fault, data))
        if fault == "file missing":
            file.unlink()
    parts = job(
        64 if fault == "other model" else 96, torch.optim.SGD if fault == "other optimizer" else torch.optim.Adagrad
    )
    parts |= {"unknown part": {"teacher": 1}, "refusing part": {"refusing": Refusing()}}.get(fault, {}) | {"log": [0]}
    before = copy.deepcopy(full(dict(parts["model"].state_dict())))
    with pytest.raises(spmd.SpmdError, match=message):
        spmd.load(tmp_path / "absent" if fault == "absent" else tmp_path, **parts)
    assert_close(dict(parts["model"].state_dict()), before, 0)
    assert parts["optimizer"].param_groups[0]["lr"] != 7 and parts["log"] == [0]


@on_ranks(2, 2)
def test_slices_of_a_mesh_must_hold_the_same(mesh, tmp_path):
    spmd.save(tmp_path, model=spmd.distribute(nn.Linear(4, 4), mesh["tp"], {"*": Shard(0)}))
    torch.manual_seed(dist.get_rank())
    with pytest.raises(spmd.SpmdError, match="differs between the slices"):
        spmd.save(tmp_path, model=spmd.distribute(nn.Linear(4, 4), mesh["tp"], {"*": Shard(0)}))


def test_a_checkpoint_of_another_program_is_not_replaced(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(spmd.SpmdError, match="did not write"):
        spmd.save(tmp_path, step=1)
    assert checkpoints.Checkpoint(tmp_path).tensors.keys() == {"x"}


def test_format_1_opens_and_later_ones_are_refused(tmp_path):
    """Two ranks saved the sample, after one step of Adam with a gradient of 1 from weights of 0 to 7."""
    model = nn.Linear(2, 4, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    assert spmd.load(STORED / "checkpoint_1", model=model, optimizer=optimizer, step=0) == {"step": 1}
    assert_close(model.weight, torch.arange(8.0).view(4, 2) - 0.5)
    assert_close(optimizer.state[model.weight]["exp_avg"], torch.full((4, 2), 0.1))
    with pytest.raises(spmd.SpmdError, match="differed between the 2 ranks"):
        spmd.load(STORED / "checkpoint_1", rank=None)

    (file,) = shutil.copytree(STORED / "checkpoint_1", tmp_path / "later").glob("*/format.json")
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(spmd.SpmdError, match="format version 2"):
        spmd.load(tmp_path / "later", model=model)
