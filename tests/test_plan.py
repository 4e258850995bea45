"""`plan`, its files and its command."""

import copy
import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spmd_compiler as spmd
from spmd_compiler import cli
from spmd_compiler.base.profiles import PROFILES, find_profile
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from spmd_compiler.planning import planner
from tests import models
from tests.compare import assert_close
from tests.ranks import on_ranks, run
from tools.cluster_plans import QWEN3_235B

STORED = Path(__file__).with_name("stored")


def llama(batch, length, layers=8, width=1024, vocabulary=4096):
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_attention_heads=8, vocab_size=vocabulary)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))
        return model, dict.fromkeys(("input_ids", "labels"), torch.empty(batch, length, dtype=torch.int64))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def network(batch=4096, length=1, layers=6, width=64):
    torch.manual_seed(0)
    blocks = (Residual(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width)) for _ in range(layers))
    return nn.Sequential(*blocks), torch.randn(batch * length, width)


def endless(batch, length):
    return nn.Sequential(nn.ModuleList(nn.Identity() for _ in range(10**12))), torch.ones(batch)


def mismatched(batch, length):
    return nn.Linear(3, 3), torch.ones(batch, 5)


def test_many_rows_give_data_parallelism_and_few_give_tensor_parallelism():
    many, few = (spmd.plan(*llama(batch, length), {"x": 4}, hardware="cpu") for batch, length in [(64, 512), (1, 64)])
    assert many.inputs["input_ids"] == (Shard(0),) and few.inputs["input_ids"] == (Replicate(),)
    cuts = [few.parameters[f"model.layers.5.mlp.{name}_proj.weight"] for name in ("up", "down")]
    assert cuts == [(Shard(0),), (Shard(1),)] and few.parameters["lm_head.weight"] == (Shard(0),)
    assert many.state["lm_head.weight"][0].is_shard()


def test_one_long_row_is_cut_along_its_length():
    assert spmd.plan(*llama(1, 65536, width=256), {"x": 4}, hardware="cpu").inputs["input_ids"] == (Shard(1),)


@pytest.mark.long
@pytest.mark.parametrize("micro_batches", [1, None])
def test_smaller_budgets_are_kept_down_to_the_one_that_the_error_names(micro_batches):
    plan = functools.partial(spmd.plan, *network(), {"x": 4}, hardware="cpu", micro_batches=micro_batches)
    with pytest.raises(spmd.SpmdError, match=r"no plan fits in 1 KiB.* of it is \w+") as refusal:
        plan("1KiB")
    smallest, free = int(re.search(r"(\d+) bytes", str(refusal.value))[1]), plan()
    tight, middle = map(plan, (smallest, (smallest + free.peak_bytes) // 2))
    assert tight.peak_bytes <= smallest < middle.peak_bytes <= (smallest + free.peak_bytes) // 2
    assert tight.seconds > middle.seconds > free.seconds
    thrift = [len(x.options["recompute"]) + x.options["micro_batches"] - 1 for x in (tight, middle, free)]
    assert thrift[0] > thrift[1] > thrift[2] == 0
    with pytest.raises(spmd.SpmdError, match="no plan fits"):
        plan(smallest - 1)


def test_spare_memory_keeps_long_attention_before_any_other_product():
    job, settings = llama(2, 32768, layers=16, vocabulary=256), dict(hardware="h100", micro_batches=1, batch=Shard(0))
    settings |= dict(pinned={"*": Shard(0)}, autocast=torch.bfloat16)
    plan = spmd.plan(*job, {"x": 2}, "7GiB", **settings)
    assert plan.options["recompute_except"][0] == "self_attn" and "mlp.up_proj" not in plan.options["recompute_except"]
    assert plan.peak_bytes <= 7 << 30 and "but for the products of self_attn" in str(plan)


@pytest.mark.long
def test_experts_go_on_the_fast_links_and_recomputation_spares_micro_batches():
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(QWEN3_235B)
        inputs = dict.fromkeys(("input_ids", "labels"), torch.empty(2048, 4096, dtype=torch.int64))
    plan = spmd.plan(model, inputs, {"nodes": 32, "gpus": 8}, "72GiB", hardware="h100", autocast=torch.bfloat16)
    assert plan.parameters["model.layers.5.mlp.experts.down_proj"][1] == Shard(0)
    assert plan.options["recompute"] and plan.options["micro_batches"] == 2


def test_one_layer_predicts_all(monkeypatch):
    job, pins = llama(8, 512, layers=6), dict(hardware="cpu", pinned={"*": Shard(0)}, batch=Shard(0))
    folded = spmd.plan(*job, {"x": 2}, **pins)
    monkeypatch.setattr(planner, "SHORTEST_FOLDED", 99)
    whole = spmd.plan(*job, {"x": 2}, **pins)
    assert (folded.seconds, folded.peak_bytes) == pytest.approx((whole.seconds, whole.peak_bytes), rel=0.05)
    assert set(folded.parameters.values()) == {(Shard(0),)}


def test_layers_that_are_not_a_chain_and_frozen_models():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.out = nn.ModuleList(nn.Sequential(nn.Linear(8, 4)) for _ in range(6)), nn.Linear(24, 2)

        def forward(self, x):
            return self.out(torch.cat([head(x) for head in self.heads], 1))

    trained, frozen = (spmd.plan(Heads().requires_grad_(each), torch.ones(64, 8), 2) for each in (True, False))
    assert len(trained.parameters) == 14 and frozen.peak_bytes < trained.peak_bytes


def train_beside_one_device(mesh, reference, inputs, plan):
    def trainer(model):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-2)

        def step(inputs):
            loss = model(**inputs).loss if "labels" in inputs else model(inputs["0"]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step, optimizer

    model = spmd.distribute(copy.deepcopy(reference), mesh, plan)
    (expected, _), (step, optimizer) = trainer(reference), trainer(model)
    step = torch.compile(step, backend="spmd_eager")
    placed = {name: distribute_tensor(x, mesh, plan.inputs[name]) for name, x in inputs.items()}
    with watching() as graphs:
        for _ in range(2):
            assert_close(step(placed), expected(inputs))
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert {name: optimizer.state[p]["exp_avg"].placements for name, p in model.named_parameters()} == plan.state
    return [report_on(graph.program, "") for graph in graphs]


@pytest.mark.long
@on_ranks(2)
@pytest.mark.parametrize("micro_batches", [1, None])
def test_the_compiled_step_keeps_to_a_plan_that_saves_memory(mesh, tmp_path, micro_batches):
    model, x = network()
    free = spmd.plan(model, x, mesh)
    spmd.plan(model, x, mesh, int(0.6 * free.peak_bytes), micro_batches=micro_batches).save(tmp_path / "plan.json")
    plan = spmd.Plan.load(tmp_path / "plan.json")
    (report,) = train_beside_one_device(mesh, model, {"0": x}, plan)
    assert plan.options["recompute"] if micro_batches else plan.options["micro_batches"] > 1
    assert report.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.15)


@pytest.mark.long
@on_ranks(2)
def test_a_context_plan_equals_one_device(mesh):
    model, tokens = models.build("llama")[0], torch.randint(3, 67, (1, 2048))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    plan = spmd.plan(model, inputs, mesh, batch=Shard(1))
    train_beside_one_device(mesh, model, inputs, plan)


@pytest.mark.long
@on_ranks(2)
def test_an_expert_plan_equals_one_device(mesh):
    sizes = models.DECODER | dict(hidden_size=128, intermediate_size=1024, num_local_experts=4, num_experts_per_tok=2)
    model, inputs = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes)), models.text()
    plan = spmd.plan(model, inputs, mesh, pinned={"*.experts.*": Shard(0)})
    reports = train_beside_one_device(mesh, model, inputs, plan)
    assert {transfer.kind for report in reports for transfer in report.transfers} == {"all_reduce"}  # no weight moves


def train_on_three_dimensions(mesh, path):
    model, x = network(2, 2048, layers=2, width=256)
    train_beside_one_device(mesh, model, {"0": x}, spmd.Plan.load(path))


@pytest.mark.long
def test_a_plan_on_three_dimensions_equals_one_device(tmp_path):
    pinned, mesh = {"*.0.weight": {"tp": Shard(0), "dp": Shard(1)}}, {"dp": 2, "tp": 2, "cp": 2}
    plan = spmd.plan(*network(2, 2048, layers=2, width=256), mesh, hardware="cpu", pinned=pinned)
    assert plan.parameters["1.0.weight"] == (Shard(1), Shard(0), Replicate())
    plan.save(tmp_path / "plan.json")
    run((2, 2, 2), train_on_three_dimensions, path=tmp_path / "plan.json")


@pytest.mark.parametrize("version", [1, 2, 4])
def test_plans_of_each_format_open(tmp_path, version):
    plan = spmd.Plan.load(STORED / f"plan_{version}.json")
    assert plan.mesh == {"dp": 2, "tp": 2} and plan.shapes["0.0.weight"] == (256, 64) and plan.options["recompute"]
    assert plan.options["profile"].attention_efficiency == (0.5 if version == 4 else 0.6)
    plan.save(tmp_path / "again.json")
    assert spmd.Plan.load(tmp_path / "again.json") == plan


@pytest.mark.parametrize(("version", "interference", "attention"), [(1, 0.25, 0.6), (2, 0.5, 0.6), (3, 0.5, 0.5)])
def test_profiles_of_each_format_open(version, interference, attention):
    profile = find_profile(STORED / f"profile_{version}.json", "cpu")
    assert (profile.ranks_per_node, profile.interference, profile.attention_efficiency) == (2, interference, attention)


def staged_plan():
    model, x = network(layers=8)
    pinned = spmd.standard_rules(model, fully_sharded="dp", pipeline="tp")
    return model, x, spmd.plan(model, x, {"dp": 2, "tp": 2}, hardware="cpu", pinned=pinned, batch={"dp": Shard(0)})


def train_on_stages(mesh):
    plan, (reference, x) = spmd.Plan.load(STORED / "plan_3.json"), network(layers=8)
    model = spmd.distribute(copy.deepcopy(reference), mesh, plan)
    assert sum(p.to_local().numel() for p in model.parameters()) < 0.3 * sum(p.numel() for p in model.parameters())
    rows = distribute_tensor(x := torch.randn(16, *x.shape[1:]), mesh, plan.inputs["0"])
    with torch.no_grad():
        assert_close(torch.compile(model, backend="spmd_eager")(rows), reference(x))


def test_a_plan_with_stages(tmp_path):
    _, _, plan = staged_plan()
    assert "pipeline of 4 stages" in str(plan) and plan.options["micro_batches"] >= 8
    assert re.search(r"rank 1 +\|.*F.*I.*W", str(plan.report)) and "Schedule" in plan.report.html()
    plan.save(tmp_path / "plan.json")
    assert spmd.Plan.load(tmp_path / "plan.json") == plan
    run((2, 2), train_on_stages)


def test_a_plan_says_why_others_lost_and_what_would_fit():
    model, x = network(layers=3)
    plan = spmd.plan(model, x, {"dp": 4}, int(0.8 * spmd.plan(model, x, {"dp": 4}).peak_bytes))
    assert "micro-batches" in str(plan) and any("it needs" in each for each in plan.rivals)
    with pytest.raises(spmd.SpmdError, match=r"micro-batches.*would help"):
        spmd.plan(model, x, {"dp": 4}, 1000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows(tmp_path, encoding):
    (tmp_path / "plan.json").write_text((STORED / "plan_1.json").read_text(), encoding, newline="\r\n")
    assert spmd.Plan.load(tmp_path / "plan.json") == spmd.Plan.load(STORED / "plan_1.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "format version 5"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "not a number"),
        (lambda text: text.replace('"inputs"', '"input"'), "the entry 'inputs' is missing"),
        (lambda text: re.sub(r'"dp": \d', '"dp": 7', text), "does not exist"),
        (lambda text: re.sub(r'"flops": [^,]+', '"flops": -1', text), "flops cannot be -1"),
        (lambda text: (STORED / "profile_1.json").read_text(), "is not a plan file"),
    ],
)
def test_a_bad_plan_file(tmp_path, change, message):
    (tmp_path / "plan.json").write_text(change((STORED / "plan_1.json").read_text()))
    with pytest.raises(spmd.SpmdError, match=rf"plan\.json.*{message}"):
        spmd.Plan.load(tmp_path / "plan.json")


@on_ranks(2, 2)
def test_a_plan_for_another_model_or_mesh(mesh):
    plan = spmd.Plan.load(STORED / "plan_1.json")
    with pytest.raises(spmd.SpmdError, match=r"another model: 0.0.weight is \[256, 64\] in it, and \[128, 32\] here"):
        spmd.distribute(network(layers=2, width=32)[0], mesh, plan)
    with pytest.raises(spmd.SpmdError, match="the plan is for the mesh"):
        spmd.distribute(network(layers=2)[0], mesh["dp"], plan)


def test_links_are_slower_between_nodes_unless_a_ring_pools_them():
    link = PROFILES["h100"].link
    assert [link(*each).bandwidth for each in [(8, 8, True), (8, 57, True), (64, 64, True), (64, 64, False)]] == [
        365e9,
        50e9,
        365e9,
        50e9,
    ]


def test_the_command_searches_meshes_and_writes_its_files(tmp_path, capsys):
    hf.LlamaConfig(**models.DECODER | dict(num_hidden_layers=6)).save_pretrained(tmp_path)
    out, page = tmp_path / "plan.json", tmp_path / "plan.html"
    cli.main(f"plan {tmp_path}/config.json --ranks 4 --memory 1GB --batch 8 --seq 32 --out {out} --html {page}".split())
    printed = capsys.readouterr()
    assert "outer=2, inner=2: trying" in printed.err and "Predicted" in printed.out
    assert len(json.loads(out.read_text())["parameters"]) == 57 and "<svg" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tests.test_plan:absent --mesh dp=2", "cannot load tests.test_plan:absent"),
        ("tests.test_plan:network --mesh dp=2 --memory 70G1B", "such as '70GiB'"),
        ("tests.test_plan:network --mesh dp=2 --hardware h1000", "neither a file nor one of"),
        ("tests.test_plan:network --mesh dp=2 --memory 1kB", "no plan fits"),
        ("tests.test_plan:network --mesh a=2,b=2,c=2,d=2,e=2", "1 to 4 dimensions"),
        ("tests.test_plan:network --mesh dp=2 --out absent/plan.json", "folder does not exist"),
        ("tests.test_plan:network --mesh dp=2 --out tests", "not a folder"),
        ("tests.test_plan:network --mesh dp=2 --memory 1e999", "such as '70GiB'"),
        ("tests.test_plan:network --mesh dp=100000,tp=100000", "at most 131072 ranks"),
        ("tests.test_plan:endless --ranks 2", "more than 50000 modules"),
        ("tests.test_plan:mismatched --ranks 2", "Linear cannot run a step on these inputs"),
        ("README.md --ranks 2", "as JSON: Expecting value: line 1"),
        ("tests/stored/plan_1.json --ranks 2", "has no model_type"),
        ("absent/config.json --ranks 2", "there is no file"),
        ("tests --ranks 2", "there is no file tests/config.json"),
    ],
)
def test_the_command_names_a_mistake(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["plan", *arguments.split(), "--batch=4", "--seq=4"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"num_hidden_layers": x}, "num_hidden_layers must be") for x in (0, -1, 10**9, "2", 2.5, True)),
        ({"hidden_size": 10**30}, "hidden_size must be"),
        ({"num_attention_heads": 6}, r"num_attention_heads \(6\) must divide hidden_size"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"hidden_act": "rleu"}, "cannot build .*rleu"),
        ({"model_type": "lama"}, "cannot load the configuration"),
    ],
)
def test_an_absurd_configuration(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(models.DECODER | {"model_type": "llama"} | change))
    with pytest.raises(SystemExit, match=message):
        cli.main(["plan", str(tmp_path), "--ranks=2", "--batch=4"])


@pytest.mark.parametrize(
    "outputs", ["--out config.json", "--html link.json", "--out ./profile.json", "--out same --html same"]
)
def test_outputs_overwrite_no_input(tmp_path, monkeypatch, outputs):
    monkeypatch.chdir(tmp_path)
    hf.LlamaConfig(**models.DECODER).save_pretrained(tmp_path)
    PROFILES["cpu"].save("profile.json")
    Path("link.json").symlink_to("config.json")
    with pytest.raises(SystemExit, match="would overwrite"):
        cli.main(f"plan . --ranks 2 --batch 4 --hardware profile.json {outputs}".split())


def test_the_latency_of_a_ring_grows_with_its_ranks():
    latencies = [PROFILES["h100"].link(ranks, ranks, True).latency for ranks in (2, 64, 128, 192)]
    assert latencies[0] == pytest.approx(PROFILES["h100"].inside_node.latency)
    assert latencies[3] - latencies[2] == pytest.approx(latencies[2] - latencies[1]) and latencies[2] > latencies[1]
