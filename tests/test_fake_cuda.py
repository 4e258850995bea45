"""Whole training steps are lowered for CUDA without a GPU. Nothing in them may touch the host."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import spmd_compiler as spmd
from spmd_compiler import compiler
from spmd_compiler.base.options import Options
from spmd_compiler.capture.observe import capture_step
from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import compute_time
from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.planning.steps import ordinary_step
from tests import models

# A build without CUDA cannot index even a fake CUDA tensor. There, the meta device is the one that is not the host.
CUDA = torch.device("cuda:0" if torch.backends.cuda.is_built() else "meta")


def move_to_cuda(program):
    def moved(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)

    before = program.inputs
    with program.fake_mode, torch.no_grad():
        for node in program.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: CUDA if isinstance(x, torch.device) else x
            )
            if node.op == "get_attr":
                setattr(program.module, node.target, moved(getattr(program.module, node.target)))
        program.module = make_fx(torch.fx.Interpreter(program.module).run)(*(moved(x.meta["val"]) for x in before))
    for old, new in zip(before, program.inputs, strict=True):
        new.meta = old.meta | new.meta


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit"])
def test_a_step_stays_on_the_device(fake_mesh, name):
    (model, inputs), mesh = models.build(name), fake_mesh(dp=3, tp=2)
    spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp", tensor_parallel="tp"))
    batch = spmd.shard_batch(inputs, mesh, {"dp": Shard(0)})
    program = capture_step(ordinary_step(model, torch.bfloat16), (), batch, "cuda").program
    program.options = Options.parse({}, "cuda")
    move_to_cuda(program)
    nodes = compiler.compile_program(program, "inference").executable.pieces[0].graph.nodes
    values = [x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")) if x is not None]
    assert all(type(x) is int or x.device == CUDA for x in values)  # a value read by the host would be symbolic
    assert any("all_gather_into_tensor" in node.name for node in nodes)


def test_unpadded_attention_is_causal_with_grouped_queries_and_priced_by_its_pairs(fake_mesh):
    (model, inputs), mesh = models.build("llama"), fake_mesh(dp=2)
    spmd.distribute(model, mesh, {})
    batch = spmd.shard_batch({"input_ids": inputs["input_ids"], "labels": inputs["labels"]}, mesh)
    program = compiler.advance(capture_step(ordinary_step(model, torch.bfloat16), (), batch, "cuda").program)
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._scaled_dot_product_flash_attention.default
    )
    assert [x.meta["val"].shape[1] for x in node.args[:3]] == [4, 2, 2] and node.args[4] is True
    cost = cost_model(program)
    with mock.patch.multiple(cost, memory_time=lambda _: 0, arithmetic_time=lambda flops, _: flops):
        flops = compute_time(cost, node.meta["strategy"], is_view=False)
    assert flops == 2 * (local_bytes(program, node.args[0]) // 2) * models.LENGTH
