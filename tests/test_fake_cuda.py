"""A step that is planned for a GPU is traced on the CPU, with the attention that the GPU would run."""

from unittest import mock

import torch

import spmd_compiler as spmd
from spmd_compiler import compiler
from spmd_compiler.capture.observe import capture_step
from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import compute_time
from spmd_compiler.cost.memory import local_bytes
from spmd_compiler.planning.steps import ordinary_step
from tests import models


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
    pairs = (local_bytes(program, node.args[0]) // 2) * models.LENGTH  # so short a row is one tile, computed whole
    assert flops == 2 * 2 * pairs / cost.profile.attention_efficiency
