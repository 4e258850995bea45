"""From a model on the meta device to shards with values."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import spmd_compiler as spmd
from tests import models
from tests.compare import assert_close, full
from tests.ranks import on_ranks, run


class Mixed(nn.Module):
    """Has every kind of initialisation: draws, chains of in-place ops, writes through views, and factorisations."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(301, 64, padding_idx=200), nn.BatchNorm1d(64)
        self.linear, self.head = nn.Linear(64, 70), nn.Linear(64, 301, bias=False)
        self.rotation, self.clipped = nn.Parameter(torch.empty(6, 6)), nn.Parameter(torch.empty(50, 40))
        self.scale = nn.Parameter(torch.empty(()))
        self.head.weight = self.table.weight

    def reset_parameters(self):
        self.table.reset_parameters()
        nn.init.orthogonal_(self.rotation)
        nn.init.trunc_normal_(self.clipped, a=-0.5, b=0.5)
        self.scale.data.fill_(2).mul_(3)


def on_meta(make):
    with torch.device("meta"):
        return make()


def initialised(mesh, layout):
    torch.manual_seed(dist.get_rank())
    model = spmd.distribute(on_meta(Mixed), mesh, {"scale": {}, "*.bias": {}, "norm.*": {}, "*": layout})
    assert model.head.weight is model.table.weight
    return {name: x.tolist() for name, x in full(model.state_dict()).items()}


def test_initial_values_do_not_depend_on_the_layout_or_the_ranks():
    first, *others = [
        state
        for shape, layout in [((2,), Replicate()), ((3,), Shard(0)), ((2, 2), [Shard(1), Shard(1)])]
        for state in run(shape, initialised, layout=layout)
    ]
    assert all(other == first for other in others)
    state = {name: torch.tensor(x) for name, x in first.items()}
    assert abs(state["table.weight"].std() - 1) < 0.03 and not state["table.weight"][200].any()
    assert 0.12 < state["linear.weight"].abs().max() <= 1 / 8 and abs(state["linear.weight"].mean()) < 0.01
    assert 0.45 < state["clipped"].abs().max() <= 0.5 and state["scale"] == 6 and state["norm.running_var"].eq(1).all()
    assert_close(state["rotation"] @ state["rotation"].T, torch.eye(6))


@on_ranks(2)
def test_a_hugging_face_model_gets_its_own_initialisation(mesh):
    config = hf.LlamaConfig(**models.DECODER, initializer_range=0.5)
    model = on_meta(lambda: hf.LlamaForCausalLM(config))
    model.lm_head = nn.Linear(32, 67)
    kept = model.lm_head.weight.detach().clone()
    spmd.distribute(model, mesh, spmd.standard_rules(model, tensor_parallel="dp"))
    assert abs(full(model.model.layers[0].mlp.up_proj.weight).std() - 0.5) < 0.05
    assert_close(model.lm_head.weight, kept)
    assert_close(model.model.rotary_emb.inv_freq, hf.LlamaForCausalLM(config).model.rotary_emb.inv_freq)


@on_ranks(2)
def test_a_tensor_that_nothing_initialises(mesh):
    model = on_meta(lambda: nn.ParameterDict({"gain": torch.ones(4)}))
    with pytest.raises(spmd.SpmdError, match="nothing gives a value to gain"):
        spmd.distribute(model, mesh, {"*": Shard(0)})
    assert model["gain"].is_meta
    spmd.distribute(model, mesh, {"*": Shard(0)}, initialize=lambda model: nn.init.constant_(model["gain"], 3))
    assert_close(model["gain"], torch.full((4,), 3.0))


class Assigning(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        self.weight.data = torch.arange(12.0, device=self.weight.device).view(4, 3)
        self.bias = nn.Parameter(self.bias * 0 + 2)


@on_ranks(2)
def test_an_initialiser_that_assigns(mesh):
    model = spmd.distribute(on_meta(lambda: Assigning(3, 4)), mesh, {"*": Shard(0)})
    assert_close([model.weight, model.bias], [torch.arange(12.0).view(4, 3), torch.full((4,), 2.0)])


class ThroughData(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))
        self.init_weights()

    def init_weights(self):
        self[0].bias.data.zero_()


@on_ranks(2)
def test_initialisation_that_the_meta_device_lost(mesh):
    with torch.device("meta"):
        zeroed, replaced, llama = (
            nn.Linear(2, 2),
            nn.Linear(2, 2),
            hf.LlamaForCausalLM(hf.LlamaConfig(**models.DECODER)),
        )
        nn.init.zeros_(zeroed.weight)
        nn.init.zeros_(llama.lm_head.weight)
        replaced.weight = nn.Parameter(torch.eye(2))
        adapted = hf.LlamaForCausalLM(llama.config)
        adapted.model.adapter = nn.Linear(2, 2)
        nn.init.zeros_(adapted.model.adapter.weight)
    for model in (zeroed, replaced, llama, adapted, on_meta(ThroughData)):
        with pytest.raises(spmd.SpmdError, match="Move the initialisation into"):
            spmd.distribute(model, mesh, {})
        assert all(x.is_meta for x in model.parameters())
    with pytest.raises(spmd.SpmdError, match="nothing gives a value to weight"):
        spmd.distribute(zeroed, mesh, {}, initialize=lambda layer: (layer.weight[0].zero_(), layer.bias.zero_()))


@on_ranks(2)
def test_torchs_own_layers_on_the_meta_device(mesh):
    with torch.device("meta"):
        layers = [nn.Transformer(4, 2, 1, 1, 4, batch_first=True), nn.LSTM(3, 3), nn.Conv2d(2, 2, 1), nn.PReLU()]
    for model in (nn.ModuleList(layers).double(), nn.Linear(2, 2).to("meta")):
        assert all(full(x).isfinite().all() for x in spmd.distribute(model, mesh, {}).parameters())


@on_ranks(2, 2)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["safetensors", "headless", "checkpoint"])
def test_loading_reads_the_same_model(mesh, name, kind, tmp_path):
    reference, _ = models.build(name)
    if dist.get_rank() == 0 and kind == "checkpoint":
        dcp.save({"model": reference.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    elif dist.get_rank() == 0:
        saved = reference.base_model if kind == "headless" and name == "gpt2" else reference
        saved.save_pretrained(tmp_path, max_shard_size="10KB")
    dist.barrier()
    model = on_meta(lambda: type(reference)(reference.config))
    spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp", tensor_parallel="tp"), weights=tmp_path)
    assert_close(dict(model.named_parameters()), dict(reference.named_parameters()), 0)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), 0)
    assert sum(p.to_local().numel() for p in model.parameters()) < 0.3 * reference.num_parameters()


@on_ranks(3)
def test_loading_empty_and_strided_shards_in_another_dtype(mesh, tmp_path):
    state = {"few": torch.randn(2, 3).half(), "fused": torch.randn(12, 2).half(), "scalar": torch.randn(()).half()}
    save_file(state, path := tmp_path / f"{dist.get_rank()}.safetensors")
    model = on_meta(lambda: nn.ParameterDict({name: torch.empty(x.shape) for name, x in state.items()}))
    spmd.distribute(model, mesh, {"few": Shard(0), "fused": _StridedShard(0, split_factor=2)}, weights=path)
    assert_close(dict(model), {name: x.float() for name, x in state.items()}, 0)


@on_ranks(2)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "has no tensor for bias; did you mean 'biases'"),
        ("shape", r"weight has the shape \[4, 2\] in .*, but \[4, 3\] in the model"),
        ("cut short", "is damaged"),
        ("absent", "there is no safetensors file"),
    ],
)
def test_a_bad_file_on_one_rank_fails_on_all(mesh, fault, message, tmp_path):
    fault, path = fault * dist.get_rank(), tmp_path / f"{dist.get_rank()}.safetensors"
    state = {"weight": torch.ones(4, 3 - (fault == "shape")), "biases" if fault == "missing" else "bias": torch.ones(4)}
    if fault != "absent":
        save_file(state, path)
    if fault == "cut short":
        path.write_bytes(path.read_bytes()[:-9])
    model = on_meta(lambda: nn.Linear(3, 4))
    with pytest.raises(spmd.SpmdError, match=message):
        spmd.distribute(model, mesh, {"*": Shard(0)}, weights=path)
    assert all(p.is_meta for p in model.parameters())


@on_ranks(2)
def test_ranks_with_different_models(mesh):
    with pytest.raises(spmd.SpmdError, match=r"disagree on weight in distribute: rank 0 has \[4, 3\].*\[5, 3\]"):
        spmd.distribute(nn.Linear(3, 4 + dist.get_rank()), mesh, {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"q_proj.weight": 0, "down_proj.weight": 1, "embed_tokens.weight": 0, "norm.weight": None}),
        ("gpt2", {"c_attn.weight": 1, "c_fc.bias": 0, "c_proj.weight": 0, "c_proj.bias": None, "wpe.weight": None}),
        ("bert", {"query.weight": 0, "intermediate.dense.weight": 0, "output.dense.weight": 1}),
        ("mixtral", {"experts.down_proj": 0, "gate.weight": None}),
    ],
)
def test_standard_rules_pair_columns_with_rows(name, expected):
    rules = spmd.standard_rules(models.build(name)[0], tensor_parallel="tp")
    for ending, dim in expected.items():
        assert {layout.get("tp") for key, layout in rules.items() if key.endswith(ending)} == {
            dim if dim is None else Shard(dim)
        }
