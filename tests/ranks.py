"""Runs a test's body on real gloo ranks. The processes are kept from test to test."""

import atexit
import datetime
import functools
import gc
import importlib
import inspect
import math
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

NAMES = ("dp", "tp", "cp")
SECONDS = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["spmd_compiler.backend", "transformers.models.llama.modeling_llama", "pytest"])
_pools = {}


def on_ranks(*shape):
    """The body gets a mesh of this shape as its first argument, and passes if it returns on every rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run(shape, body, **kwargs)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return test

    return decorate


def run(shape, body, /, **kwargs):
    """Each rank's result of `body(mesh, **kwargs)`."""
    count = math.prod(shape)
    pool = _pools.pop(count, None) or Pool(count)
    try:
        results = pool.call(shape, body, kwargs)
    except BaseException:
        pool.close()  # the ranks may be out of step
        raise
    _pools[count] = pool
    return results


def close():
    """The next run gets fresh processes."""
    while _pools:
        _pools.popitem()[1].close()


class Pool:
    context = _context
    device_type = "cpu"
    backend = "gloo"

    def __init__(self, count, seconds=None):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = self.context.Pipe()
            arguments = (type(self), rank, count, self.folder.name, seconds or SECONDS, theirs)
            process = self.context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    @staticmethod
    def prepare():
        """Runs first in each process."""

    def call(self, shape, body, kwargs):
        for pipe in self.pipes:
            pipe.send((shape, body.__module__, body.__name__, kwargs))
        results, waiting = {}, list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            assert ready, "the ranks hang"
            for pipe in ready:
                waiting.remove(pipe)
                failure, results[pipe] = pipe.recv()
                assert not failure, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def spare_overheads():
    """Dynamo flushes the CPU's caches to time each guard, and `distribute` looks through all objects not frozen."""
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    gc.freeze()


def _serve(kind, rank, count, folder, seconds, pipe):
    kind.prepare()
    spare_overheads()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(kind.backend, f"file://{folder}/store", rank=rank, world_size=count, timeout=timeout)
    mesh_of = functools.cache(
        lambda shape: init_device_mesh(kind.device_type, shape, mesh_dim_names=NAMES[: len(shape)])
    )
    while True:
        shape, module, name, kwargs = pipe.recv()
        try:
            torch.compiler.reset()
            torch.manual_seed(0)
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            pipe.send((None, body(mesh_of(shape), **kwargs)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
