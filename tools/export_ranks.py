"""Writes whole training steps, as each rank would run them, for a machine that has only torch.

python -m tools.export_ranks FOLDER [cpu]   # with `cpu`, the steps have the CPU's kernels, for a rehearsal
python FOLDER/run_ranks.py [cpu]
"""

import copy
import dataclasses
import math
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import spmd_compiler as spmd
from spmd_compiler import compiler
from spmd_compiler.api.simulation import shard_of
from spmd_compiler.base.options import Options
from spmd_compiler.base.profiles import PROFILES
from spmd_compiler.capture.observe import capture_step
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.passes import outline
from spmd_compiler.passes.emit import emit
from spmd_compiler.sharding.mesh import SimulatedMesh

SMALL = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2, vocab_size=256)
WIDE = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8, vocab_size=32000)

# The model, the mesh and the batch. A wide one has no values, and only its first rank is exported, to be timed.
JOBS = {
    "fully_sharded": (SMALL, {"dp": 2}, (4, 64)),
    "tensor_parallel": (SMALL, {"tp": 2}, (4, 64)),
    "two_dimensional": (SMALL, {"dp": 2, "tp": 2}, (4, 64)),
    "wide_fully_sharded": (WIDE, {"dp": 8}, (8, 4096)),
    "wide_tensor_parallel": (WIDE, {"tp": 8}, (2, 4096)),
}


def training(model, autocast):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, optimizer


def zeros(model):
    for x in (*model.parameters(), *model.buffers()):
        x.zero_()


def tensors_of(model, optimizer):
    parameters = list(model.parameters())
    return parameters + [optimizer.state[p][name] for name in ("exp_avg", "exp_avg_sq") for p in parameters]


def export(sizes, axes, shape, device_type):
    has_values = sizes is SMALL
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(axes.values()))
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    torch.manual_seed(0)
    with torch.device("cpu" if has_values else "meta"):
        reference = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
    roles = {role: axis for role, axis in [("fully_sharded", "dp"), ("tensor_parallel", "tp")] if axis in axes}
    rules = spmd.standard_rules(reference, **roles)
    model = spmd.distribute(copy.deepcopy(reference), mesh, rules, initialize=zeros)
    tokens = torch.randint(sizes["vocab_size"], shape)
    batch = spmd.constrain(DTensor.from_local(tokens, mesh), {"dp": Shard(0)} if "dp" in axes else {})
    step, optimizer = training(model, autocast=True)
    program, arguments, _ = capture_step(step, (batch,), {}, device_type)
    # At a GPU's rates, every rank would simply compute all of a small model.
    profile = dataclasses.replace(PROFILES["cpu"], native_collectives=True) if has_values else "h100"
    program.options = Options.parse({"profile": profile, "check_ranks": False}, "cuda")
    simulated = program.mesh = SimulatedMesh(mesh.shape, mesh.mesh_dim_names)
    with mock.patch.object(outline, "SMALLEST_TOTAL_SAVING", math.inf):  # one graph needs no driver
        compiler.advance(program)

    before, after, loss = {batch: tokens}, {}, None
    if has_values:  # one eager device in float32 gives the expected ones
        ours, (eager_step, eager_optimizer) = tensors_of(model, optimizer), training(reference, autocast=False)
        before |= {x: y.detach().clone() for x, y in zip(ours, reference.parameters(), strict=False)}
        loss = eager_step(tokens)
        after = dict(zip(ours, tensors_of(reference, eager_optimizer), strict=True))

    def rank(here):
        module = emit(dataclasses.replace(program, mesh=here)).pieces[0]
        module.recompile()
        inputs, expected = [], {}
        for index, (node, local) in enumerate(
            zip(program.inputs, module.graph.find_nodes(op="placeholder"), strict=True)
        ):
            x, layout = arguments[node], program.layout_of(node)
            if x in before:
                inputs.append(shard_of(before[x], layout, here))
            else:  # of the others, only the shape and whether it is a weight
                shape = tuple(local.meta["val"].shape)
                inputs.append((shape, isinstance(x, torch.nn.Parameter)) if isinstance(x, DTensor) else x.clone())
            if x in after:
                expected[index] = shard_of(after[x].detach(), layout, here)
        constants = {node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
        return {"code": module.code, "constants": constants, "inputs": inputs, "expected": expected}

    ranks = {at: rank(simulated.at(at)) for at in simulated.coordinates[: None if has_values else 1]}
    dist.destroy_process_group()
    return {
        "mesh": tuple(axes.values()),
        "ranks": ranks,
        "loss": loss,
        "predicted": report_on(program, "").compute_seconds,
    }


def main(folder, device_type="cuda"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("run_ranks.py"), folder)
    for name, job in JOBS.items():
        if job[0] is SMALL or device_type != "cpu":
            torch.save(export(*job, device_type), Path(folder) / f"{name}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
