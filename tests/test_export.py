"""`weights=` reads what `from_pretrained` reads, and `export` writes what `save_pretrained` writes."""

import copy
import json
from unittest import mock

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from spmd_compiler.api import hub, tensor_stream
from tests import models
from tests.compare import assert_close
from tests.loops import snapshot
from tests.ranks import on_ranks

CAUSAL, EXPERTS = hf.AutoModelForCausalLM, models.DECODER | models.EXPERTS
KINDS = {
    "llama": (CAUSAL, models.DECODER | dict(tie_word_embeddings=True)),
    "mixtral": (CAUSAL, EXPERTS | dict(num_local_experts=11)),
    "qwen3_moe": (CAUSAL, EXPERTS | dict(num_experts=3, moe_intermediate_size=6)),
    "gpt_neox": (CAUSAL, models.TOKENS | models.LAYERS),
    "vit": (hf.AutoModelForImageClassification, models.LAYERS | models.IMAGES),
    "nomic_bert": (hf.AutoModelForMaskedLM, models.TOKENS | models.LAYERS),
    "t5": (hf.AutoModelForSeq2SeqLM, models.T5),
}


def build(kind, device="cpu", auto=None):
    with torch.device(device):
        return (auto or KINDS[kind][0]).from_config(hf.AutoConfig.for_model(kind, **KINDS[kind][1]))


def stored(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    dist.barrier()
    return model


def loaded(model, mesh, weights, rules=None):
    return spmd.distribute(model, mesh, rules or spmd.standard_rules(model, fully_sharded="dp"), weights=weights)


def weights_of(model):
    return snapshot(dict(model.state_dict()))


@on_ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_there_and_back(mesh, kind, tmp_path):
    reference = stored(build(kind), tmp_path / "stock")
    stored(reference, tmp_path / "ours", max_shard_size="8KB")
    model = loaded(build(kind, "meta"), mesh, tmp_path / "ours")
    assert_close(weights_of(model), weights_of(reference), 0)
    spmd.export(model, tmp_path / "ours")
    ours, stock = ({file.name: file for file in (tmp_path / name).iterdir()} for name in ("ours", "stock"))
    assert ours.keys() == stock.keys() and ours["config.json"].read_text() == stock["config.json"].read_text()
    assert_close(load_file(ours["model.safetensors"]), load_file(stock["model.safetensors"]), 0)


@on_ranks(2)
def test_fused_experts_cut_inside_and_without_their_head(mesh, tmp_path):
    reference = stored(build("mixtral"), tmp_path)
    with pytest.warns(UserWarning, match="lm_head"):
        trunk = loaded(build("mixtral", "meta", hf.AutoModel), mesh, tmp_path, {"*experts*": Shard(1)})
    assert_close(weights_of(trunk), weights_of(reference.model), 0)
    dist.barrier()
    if dist.get_rank() == 0:
        tensors = load_file(file := tmp_path / "model.safetensors")
        torch.save({key: x for key, x in tensors.items() if "experts.4." not in key}, tmp_path / "pytorch_model.bin")
        file.unlink()
    dist.barrier()
    with pytest.raises(spmd.SpmdError, match=r"experts\.gate_up_proj has the shape \[10,"):
        loaded(build("mixtral", "meta"), mesh, tmp_path)


@on_ranks(2)
def test_a_hub_name_with_pickled_weights(mesh, tmp_path):
    (folder := tmp_path / str(dist.get_rank())).mkdir()
    torch.save(state := (reference := build("llama")).state_dict(), folder / "part.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, "part.bin")}))

    def download(name, file):
        if name != "someone/model" or not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return folder / file

    with mock.patch.object(hub, "hf_hub_download", download):
        assert_close(weights_of(loaded(build("llama", "meta"), mesh, "someone/model")), weights_of(reference), 0)
        with pytest.raises(spmd.SpmdError, match="someone/other is no folder"):
            loaded(build("llama", "meta"), mesh, "someone/other")


@on_ranks(2)
def test_adapters_start_from_the_stored_model_and_are_exported_alone(mesh, tmp_path):
    reference, ids = stored(build("llama"), tmp_path / "base"), torch.arange(6)[None]
    with torch.device("meta"):
        config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"])
        model = peft.get_peft_model(build("llama", "meta"), config)
        other = peft.get_peft_model(build("llama", "meta"), peft.IA3Config())
    with pytest.raises(spmd.SpmdError, match="only plain LoRA"):
        loaded(other, mesh, tmp_path / "base")
    spmd.export(loaded(model, mesh, tmp_path / "base"), tmp_path / "adapters")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(reference), tmp_path / "adapters")
    assert_close(again(ids).logits, reference(ids).logits, 0)
    assert_close(weights_of(again), weights_of(model), 0)
    assert all(x.any() for name, x in again.named_parameters() if "lora_A" in name)
    spmd.save(tmp_path / "saved", model=model)
    with torch.device("meta"):
        twin = peft.get_peft_model(build("llama", "meta"), config)
    assert_close(weights_of(loaded(twin, mesh, tmp_path / "saved")), weights_of(model), 0)


@on_ranks(2)
def test_a_failed_export_leaves_the_old_one(mesh, tmp_path):
    model = spmd.distribute(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5).bfloat16()), mesh, {"*": Shard(0)})
    spmd.export(model, tmp_path)
    before = weights_of(model)
    nn.init.zeros_(model[0].weight)
    with (
        mock.patch.object(tensor_stream, "as_bytes", side_effect=OSError("No space left on device")),
        pytest.raises(spmd.SpmdError, match="No space left"),
    ):
        spmd.export(model, tmp_path)
    dist.barrier()
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]
    assert_close(load_file(tmp_path / "model.safetensors"), before, 0)
