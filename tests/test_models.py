"""Unmodified Hugging Face models. `tools/sweep_models.py` runs many more."""

import pytest
import torch
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from tests import models
from tests.compare import assert_close
from tests.ranks import on_ranks, run


@pytest.mark.parametrize(
    ("ranks", "name", "layout"),
    [(3, "gpt2", "tensor parallel"), (3, "llama", "fully sharded"), (2, "resnet", "data parallel")],
)
def test_loss_and_gradients(ranks, name, layout):
    assert run((ranks,), models.check_model, name=name, layout=layout) == [[]] * ranks


@on_ranks(2, 2)
def test_distribute_keeps_ties_and_takes_the_first_match(mesh):
    model, _ = models.build("gpt2")
    model.transformer.wpe.weight.requires_grad_(False)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    spmd.distribute(model, mesh, {"lm_head.weight": {"tp": Shard(0)}, "*.weight": [Shard(-1), Shard(0)]})
    assert model.lm_head.weight is model.transformer.wte.weight
    placements = {name: "".join(map(str, p.placements)) for name, p in model.transformer.named_parameters()}
    assert [placements[name] for name in ("wte.weight", "wpe.weight", "ln_f.bias")] == ["RS(0)", "S(1)S(0)", "RR"]
    assert (
        isinstance(model.transformer.wpe.weight, torch.nn.Parameter) and not model.transformer.wpe.weight.requires_grad
    )
    assert_close(dict(model.named_parameters()), before)
