"""Compiled graphs are kept on disk. Whatever state a rank's cache is in, the ranks agree and every check is made."""

import datetime
import functools
import logging
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor.runtime.runtime_utils import cache_dir
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.api import extension
from spmd_compiler.capture import caching, inductor
from spmd_compiler.rules.notation import RULES, Rule
from spmd_compiler.runtime import progress
from tests.compare import check, outcome, spread, trainable
from tests.loops import snapshot
from tests.ranks import Pool, on_ranks


def program(x, w):
    return x @ w


def hits_and_result(mesh, placement=Shard(0), **settings):  # noqa: B008
    """As a new process would find them."""
    torch.compiler.reset()
    torch.manual_seed(0)
    counters.clear()
    x, w = trainable(4, 6), trainable(6, 2)
    compiled = torch.compile(program, backend="spmd", **settings)
    actual = snapshot(outcome(compiled, [spread(x, mesh, Shard(0)), spread(w, mesh, placement)]))
    torch.testing.assert_close(actual, snapshot(outcome(program, [x, w])))
    return counters["aot_autograd"]["autograd_cache_hit"]


@on_ranks(2)
def test_warm_cold_stale_and_damaged_ranks_agree(mesh, tmp_path):
    is_first = dist.get_rank() == 0
    with mock.patch.object(caching, "source_digest", lambda: f"{tmp_path}"):
        with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
            assert hits_and_result(mesh) == 0
            artifacts, info = torch.compiler.save_cache_artifacts()
        (own,) = Path(cache_dir(), "aotautograd", *info.aot_autograd_artifacts).iterdir()
        assert hits_and_result(mesh) == 1
        assert hits_and_result(mesh, Replicate()) == 0
        assert hits_and_result(mesh, options={"bucket_bytes": 1}) == 0

        whole = own.read_bytes()
        at = whole.index(b"all_to_all_single")
        for damaged in (whole[: len(whole) // 2], whole[:at] + b"X" + whole[at + 1 :]):
            for path in own.parent.iterdir() if is_first else ():
                path.write_bytes(damaged)
            assert hits_and_result(mesh) == (not is_first)

        for path in own.parent.iterdir():
            path.unlink()
        if is_first:
            torch.compiler.load_cache_artifacts(artifacts)
        assert hits_and_result(mesh) == is_first
    with mock.patch.object(caching, "source_digest", lambda: f"{tmp_path}{'' if is_first else 'another release'}"):
        assert hits_and_result(mesh) == is_first


def test_a_graph_with_no_local_op_is_cached_too(fake_mesh):
    x = spread(torch.ones(4, 3), fake_mesh(dp=2), Shard(0))
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: x.t(), backend="spmd")(x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_another_program_finds_the_kernels_of_an_equal_piece(fake_mesh, tmp_path):
    x = spread(torch.ones(4, 3), fake_mesh(dp=2), Shard(0))
    for index in range(2):
        torch.compiler.reset()
        counters.clear()
        with mock.patch.object(caching, "source_digest", return_value=f"{tmp_path}{index}"):
            torch.compile(lambda x: x @ x.new_ones(3, 3), backend="spmd")(x)
    assert counters["aot_autograd"]["autograd_cache_miss"] == counters["inductor"]["fxgraph_cache_hit"] == 1


@on_ranks(2)
def test_a_cached_graph_is_checked_like_a_new_one(mesh):
    def add(x, y, shift):
        return x.add_(y + shift)

    def ones():
        return spread(torch.ones(4), mesh, Shard(0))

    def restarted():
        torch.compiler.reset()
        counters.clear()
        return torch.compile(add, backend="spmd")

    restarted()(ones(), ones(), torch.ones(4))
    compiled = restarted()
    with pytest.raises(spmd.SpmdError, match="ranks disagree on the argument shift"):
        compiled(ones(), ones(), torch.ones(4) * dist.get_rank())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    memory = torch.ones(3)
    overlapping = [DTensor.from_local(part, mesh, [Shard(0)]) for part in (memory[:2], memory[1:])]
    with pytest.raises(Exception, match="shares memory"):
        compiled(*overlapping, torch.ones(4))


def compiles_slowly_on_one_rank(mesh):
    def slow(*args, stock=inductor.configured):
        time.sleep(5 * (dist.get_rank() == 0 and not slept))
        slept.append(True)
        return stock(*args)

    slept, messages = [], []
    with (
        mock.patch.object(inductor, "configured", slow),
        mock.patch.multiple(progress, BEAT=0.1, log=mock.Mock(logging.Logger, warning=lambda *a: messages.append(a))),
    ):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        check(mesh, lambda x: x.softmax(0), (torch.randn(4, 3), Shard(0)))
    return len(messages)


def test_a_long_compilation_is_shown_and_waited_for():
    pool = Pool(2)
    try:
        first, second = pool.call((2,), compiles_slowly_on_one_rank, {})
    finally:
        pool.close()
    assert first >= 2 and second == 0


def test_a_rule_of_the_users_turns_the_cache_off(fake_mesh):
    x = spread(torch.ones(4, 3), fake_mesh(dp=2), Shard(0))
    with mock.patch.dict(RULES), mock.patch.object(extension, "TAUGHT", taught := set()):
        spmd.register_rule(torch.ops.aten.sin.default, functools.partial(lambda x: Rule.parse("... -> ...")))
        with mock.patch.object(caching, "TAUGHT", taught), mock.patch.object(caching, "source_digest") as keyed:
            torch.compile(lambda x: x.t(), backend="spmd")(x)
    assert taught and not keyed.called
