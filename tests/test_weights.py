"""`weights=` leaves nothing unloaded, unscaled or dropped."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from tests import models
from tests.compare import assert_close
from tests.ranks import on_ranks


def llama(device="cpu", kind=hf.LlamaForCausalLM, **changes):
    with torch.device(device):
        return kind(hf.LlamaConfig(**models.DECODER | changes))


def own(tmp_path):
    (folder := tmp_path / str(dist.get_rank())).mkdir()
    return folder


@on_ranks(2)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_file_that_is_not_the_models(mesh, device, tmp_path):
    state, up = llama().state_dict(), "model.layers.0.mlp.up_proj.weight"
    files = [
        ({key: x for key, x in state.items() if key != up}, {}, f"no tensor for {up}"),
        ({key: x for key, x in state.items() if key != "lm_head.weight"}, {}, "no tensor for lm_head"),
        (state | {up: state[up].to(torch.int8)}, {}, "quantised to integers"),
        (state | {f"{up}.absmax": torch.ones(3)}, {}, "no place"),
        (llama(attention_bias=True).state_dict(), {}, r"_proj\.bias, for which the model has no place"),
        (llama(num_hidden_layers=2).state_dict(), {}, r"layers\.1\..*no place"),
        (state, {"tie_word_embeddings": True}, "are tied in the model"),
    ]
    path = own(tmp_path) / "model.safetensors"
    for tensors, changes, message in files:
        save_file(tensors, path)
        model = llama(device, **changes)
        with pytest.raises(spmd.SpmdError, match=message):
            spmd.distribute(model, mesh, {"*": Shard(0)}, weights=path)
        assert all(type(x) is nn.Parameter for x in model.parameters())


@on_ranks(2)
def test_running_statistics_are_required(mesh, tmp_path):
    save_file({"weight": torch.ones(2), "bias": torch.ones(2)}, path := own(tmp_path) / "norm.safetensors")
    with pytest.raises(spmd.SpmdError, match="no tensor for running_mean"):
        spmd.distribute(nn.BatchNorm1d(2, device="meta"), mesh, {}, weights=path)


@on_ranks(2)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_new_head(mesh, device, tmp_path):
    reference, folder = llama(), own(tmp_path)
    save_file(reference.state_dict(), folder / "model.safetensors")
    model = llama(device, hf.LlamaForSequenceClassification)
    model.score = nn.Linear(32, 2)
    head = model.score.weight.detach().clone()
    with pytest.warns(UserWarning) as caught:
        spmd.distribute(model, mesh, {"*": Shard(0)}, weights=folder)
    assert "lm_head.weight" in str(caught[-1].message)
    assert_close([model.score.weight, *model.model.parameters()], [head, *reference.model.parameters()], 0)


@on_ranks(2)
def test_the_index_says_which_files_count(mesh, tmp_path):
    folder, weight, bias = own(tmp_path), torch.randn(4, 3), torch.randn(4)
    save_file({"weight": weight, "bias": -bias}, folder / "a.safetensors")
    save_file({"bias": bias}, folder / "b.safetensors")
    save_file({"weight": -weight}, folder / "stray.safetensors")
    index = {"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_close(list(spmd.distribute(nn.Linear(3, 4), mesh, {}, weights=folder).parameters()), [weight, bias], 0)
    (folder / "b.safetensors").unlink()
    with pytest.raises(spmd.SpmdError, match=r"b\.safetensors is missing"):
        spmd.distribute(nn.Linear(3, 4), mesh, {}, weights=folder)


@on_ranks(2)
@pytest.mark.parametrize(("name", "block"), [("scale", (6, 10)), ("scale", (1, 10)), ("scale_inv", (4, 4))])
def test_float8_weights_are_scaled(mesh, name, block, tmp_path):
    folder, weight = own(tmp_path), torch.randn(6, 10).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-6 // block[0]), -(-10 // block[1]))
    save_file({"weight": weight, f"weight_{name}": scales, "input_scale": torch.ones(1)}, folder / "model.safetensors")
    model = nn.Linear(10, 6, bias=False, device="meta")
    if name == "scale_inv":
        with pytest.raises(spmd.SpmdError, match="weight_block_size"):
            spmd.distribute(model, mesh, {}, weights=folder)
        (folder / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": block}}))
    spmd.distribute(model, mesh, {"*": Shard(1)}, weights=folder)
    assert_close(model.weight, weight.float() * torch.kron(scales, torch.ones(block))[:6, :10], 0)
