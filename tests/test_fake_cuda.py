"""Whole training steps are lowered for CUDA without a GPU. Nothing in them may touch the host."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import spmd_compiler as spmd
from spmd_compiler.api.distribution import match_rules
from spmd_compiler.api.simulation import SimulatedMesh
from spmd_compiler.base.options import Options
from spmd_compiler.capture.training_step import trace_step
from spmd_compiler.compiler import LocalProgram
from spmd_compiler.ir.program import Program
from spmd_compiler.planning.trial import Layouts, Trial
from spmd_compiler.sharding.sizes import Symbols
from tests import models

# A build without CUDA cannot index even a fake CUDA tensor. There, the meta device is the one that is not the host.
CUDA = torch.device("cuda:0" if torch.backends.cuda.is_built() else "meta")


def move_to_cuda(step):
    def moved(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)

    graph = step.module.graph
    for node in graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: CUDA if isinstance(x, torch.device) else x
        )
        if node.op == "get_attr":
            with step.fake_mode:
                setattr(step.module, node.target, moved(getattr(step.module, node.target)))
    before = graph.find_nodes(op="placeholder")
    with step.fake_mode, torch.no_grad():
        step.module = make_fx(torch.fx.Interpreter(step.module).run)(*(moved(node.meta["val"]) for node in before))
    for old, new in zip(before, step.module.graph.find_nodes(op="placeholder"), strict=True):
        new.meta = old.meta | new.meta


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit"])
def test_a_step_stays_on_the_device(name):
    (model, inputs), mesh = models.build(name), SimulatedMesh((3, 2), ("dp", "tp"), "cuda")
    step = trace_step(model, (), inputs, {}, torch.bfloat16, for_gpu=True)
    move_to_cuda(step)
    placed = match_rules(model, mesh.device_mesh, spmd.standard_rules(model, fully_sharded="dp", tensor_parallel="tp"))
    layouts = Layouts(placed, placed, dict.fromkeys(inputs, (Shard(0), Replicate())))
    program = Program(step.module, mesh, Options.parse({}, None, "cuda", False), Symbols(), step.fake_mode)
    nodes = LocalProgram(Trial(step, program, layouts).program, [None], 1, {}).module.graph.nodes
    values = [x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")) if x is not None]
    assert all(type(x) is int or x.device == CUDA for x in values)  # a value read by the host would be symbolic
    assert any("all_gather_into_tensor" in node.name for node in nodes)
