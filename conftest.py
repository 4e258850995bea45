import gc
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.ranks import spare_overheads

os.environ["SPMD_VERIFY"] = "1"


def pytest_collection_finish():
    spare_overheads()


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report their objects as leaked


@pytest.fixture
def fake_mesh():
    """Makes a mesh on the fake process group, whose collectives move no data. This process is its rank 0."""

    def make(**sizes):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(sizes.values()))
        return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    torch.compiler.reset()
    yield make
    torch.compiler.reset()
    if dist.is_initialized():
        dist.destroy_process_group()
