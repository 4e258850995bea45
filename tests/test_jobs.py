"""What real training jobs combine the backend with."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from tests import models
from tests.compare import assert_close, spread
from tests.ranks import on_ranks


def block(width=8):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


def gradients(model):
    return [p.grad for p in model.parameters()]


@on_ranks(2)
@pytest.mark.parametrize("whole_step", [False, True])
def test_autocast_gathers_in_bfloat16_and_reduces_in_float32(mesh, whole_step):
    def loss_of(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        return loss.backward() if whole_step else loss

    reference, x = block(64), torch.randn(8192, 64)
    model = spmd.distribute(copy.deepcopy(reference), mesh, {"*": Shard(0)})
    with watching() as graphs:
        losses = torch.compile(loss_of, backend="spmd_eager")(model, spread(x, mesh, Shard(0))), loss_of(reference, x)
        for loss in () if whole_step else losses:
            loss.backward()
    assert_close(gradients(model), gradients(reference), 1e-3)
    transfers = [t for graph in graphs for t in report_on(graph.program, "").transfers if t.sent_bytes > 64]
    assert {(t.kind, t.tensor.partition("[")[0]) for t in transfers} == {
        ("all_gather", "bf16"),
        ("reduce_scatter", "f32"),
    }


@on_ranks(2)
def test_the_gradients_of_bfloat16_weights_are_reduced_once(mesh):
    def step(x):
        model(x).float().square().mean().backward()
        return torch.stack([p.grad.float().square().sum() for p in model.parameters()]).sum()

    model = spmd.distribute(block(64).bfloat16(), mesh, {"*": Shard(0)})
    with watching() as graphs:
        torch.compile(step, backend="spmd_eager")(spread(torch.randn(8192, 64).bfloat16(), mesh, Shard(0)))
    sent = sum(t.sent_bytes for t in report_on(graphs[0].program, "").transfers if t.kind == "reduce_scatter")
    assert sent == sum(p.to_local().nbytes for p in model.parameters())


class LoRA(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.lora_A, self.lora_B = nn.Linear(base_layer.in_features, 2), nn.Linear(2, base_layer.out_features)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


@pytest.mark.long
@on_ranks(2, 2)
def test_lora_on_frozen_weights_with_checkpointing_and_accumulation(mesh):
    reference, inputs = models.build("llama")
    attention = reference.requires_grad_(False).model.layers[0].self_attn
    attention.q_proj, attention.o_proj = LoRA(attention.q_proj), LoRA(attention.o_proj)
    model = copy.deepcopy(reference)
    spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp", tensor_parallel="tp"))
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="spmd_eager")
    for _ in range(2):
        reference(**inputs).loss.backward()
        compiled(**{key: spread(x, mesh, Shard(0), Replicate()) for key, x in inputs.items()}).loss.backward()
    assert_close(gradients(model), gradients(reference))
    assert sum(gradient is not None for gradient in gradients(model)) == 8


@on_ranks(2, 2)
@pytest.mark.parametrize("tensor_parallel", [False, True])
@pytest.mark.parametrize("compiled", ["blocks", "model"])
def test_modules_wrapped_by_fsdp2(mesh, tensor_parallel, compiled):
    reference, x = nn.Sequential(block(), block()), torch.randn(2, 4, 8)
    model = copy.deepcopy(reference)
    for each in model:
        if tensor_parallel:
            parallelize_module(each, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if compiled == "blocks":
            each.compile(backend="spmd_eager")
        fully_shard(each, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    forward = torch.compile(model, backend="spmd_eager") if compiled == "model" else model
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    for _ in range(2):
        forward(x[mesh.get_local_rank("dp")]).square().mean().backward()
        reference(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(list(model.parameters()), list(reference.parameters()))


class Stage(nn.Module):
    """Stages hand each other plain tensors."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        y = self.layers(x)
        return y.full_tensor() if isinstance(y, DTensor) else y


@on_ranks(2, 2)
def test_pipeline_stages_on_sub_meshes(mesh):
    reference, (x, target), index = nn.Sequential(block(), block()), torch.randn(2, 6, 8), mesh.get_local_rank("dp")
    own = spmd.distribute(copy.deepcopy(reference[index]), mesh["tp"], {"0.*": Shard(0), "2.weight": Shard(1)})
    module = torch.compile(Stage(own), backend="spmd_eager")
    stage = PipelineStage(module, index, 2, torch.device("cpu"), group=mesh.get_group("dp"))
    schedule = ScheduleGPipe(stage, 3, loss_fn=F.mse_loss)
    schedule.step(target=target) if index else schedule.step(x)
    F.mse_loss(reference(x), target).backward()
    assert_close(gradients(own), gradients(reference[index]))
    dist.barrier()
