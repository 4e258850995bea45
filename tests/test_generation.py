"""`generate` gives one device's tokens."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from tests import models
from tests.ranks import on_ranks


@on_ranks(2)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"cache_implementation": "static", "do_sample": True}),
        ("gpt2", {"do_sample": True}),
        pytest.param("t5", {"num_beams": 2}, marks=pytest.mark.long),
    ],
)
def test_the_same_tokens_with_the_cache_cut_by_heads(mesh, name, settings):
    reference, inputs = models.build(name)
    model = copy.deepcopy(reference.eval())
    spmd.distribute(model, mesh, spmd.standard_rules(model, tensor_parallel="dp"))
    prompt = {key: inputs[key][:2].flip(1) for key in ("input_ids", "attention_mask")}
    settings = (
        prompt | settings | dict(min_new_tokens=7, max_new_tokens=7, use_cache=True, return_dict_in_generate=True)
    )
    torch.manual_seed(0)
    expected = reference.generate(**settings).sequences
    torch.manual_seed(dist.get_rank())
    with watching() as graphs:
        output = spmd.generate(model, backend="spmd_eager", **settings)
    assert output.sequences.tolist() == expected.tolist() and len(graphs) <= 4
    cache = getattr(output.past_key_values, "self_attention_cache", output.past_key_values)
    assert {x.placements for layer in cache.layers for x in (layer.keys, layer.values)} == {(Shard(1),)}
    assert "forward" not in vars(model)


@on_ranks(2)
def test_other_prompts_compile_nothing(mesh):
    reference, _ = models.build("llama")
    model = copy.deepcopy(reference.eval())
    spmd.distribute(model, mesh, spmd.standard_rules(model, tensor_parallel="dp"))
    with watching() as graphs:
        for shape in [(3, 5), (3, 9), (2, 6), (5, 11)]:
            tokens = torch.randint(3, 60, shape)
            settings = dict(attention_mask=torch.ones_like(tokens), min_new_tokens=3, max_new_tokens=3, use_cache=True)
            actual = spmd.generate(model, tokens, backend="spmd_eager", **settings)
            assert actual.tolist() == reference.generate(tokens, **settings).tolist()
    assert len(graphs) == 2
