"""Alike layers and parameters are traced and compiled once, and still give one device's answer."""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import spmd_compiler as spmd
from spmd_compiler.base.profiles import PROFILES
from spmd_compiler.capture.observe import plans_of
from spmd_compiler.compiler import watching
from spmd_compiler.ir.nodes import is_backward, is_pointwise, is_product
from spmd_compiler.ir.notes import Notes
from spmd_compiler.passes.emit import emit
from tests import models
from tests.compare import spread
from tests.loops import gradients, local, loop_test, snapshot
from tests.ranks import on_ranks
from tools.bench import training

TRACED = []
SETTINGS = {"scale": 1.0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(5, 7), nn.Linear(7, 5), nn.LayerNorm(5)
        self.gain, self.index = 0.5, 0

    def forward(self, x, first=None):
        torch._dynamo.comptime.comptime(lambda _: TRACED.append(1))
        y = self.down(self.up(self.norm(x)).tanh())
        for _ in range(3):
            y = (y * self.gain).sin() + y * SETTINGS["scale"] / 4
        return x + y if first is None else x + y * first


class Stack(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(depth))
        for index, layer in enumerate(self.layers):
            layer.index = index

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def train(devices, model, forward=None, between=lambda step: None, whole=True, optimizer=torch.optim.AdamW, **settings):
    model = devices.distribute(model)
    clips, optimizer = (
        optimizer is torch.optim.AdamW,
        optimizer([p for p in model.parameters() if p.requires_grad], lr=0.01),
    )
    forward = functools.partial(forward, model) if forward else model
    forward = forward if whole else devices.compile(forward, **settings)

    def step(x):
        loss = forward(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5) if clips else None
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    def eager_backward(x):
        model.zero_grad()
        forward(x).square().mean().backward()
        return gradients(model)

    step, seen = devices.compile(step, **settings) if whole else eager_backward, []
    for index in range(3):
        seen.append(snapshot(step(devices.random(6 + index * bool(settings.get("dynamic")), 5))))
        between(index)
    return seen, model.state_dict()


@loop_test()
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
def test_alike_layers_are_traced_once(devices, whole, dynamic):
    TRACED.clear()
    with mock.patch.object(torch._dynamo.config, "specialize_float", True), watching() as graphs:
        outcome = train(devices, Stack(depth=6), whole=whole, dynamic=dynamic)
    assert not devices.mesh or (len(TRACED) <= 2 and (graphs[-1].executable.driver or not whole))
    return outcome


@loop_test()
@pytest.mark.parametrize(("exceptions", "repeated"), [([], 1), (["u*"], 0)])
def test_the_products_that_recomputed_layers_keep(devices, exceptions, repeated):
    options = {"recompute": [f"layers.{index}" for index in range(4)], "recompute_except": [*exceptions, "down"]}
    with watching() as graphs:
        outcome = train(devices, Stack(), options=options)
    for graph in graphs:
        products = [node for node in graph.program.graph.nodes if is_product(node)]
        assert len(products) == 4 * (6 + repeated)
    return outcome


def set_gain(model):
    model.layers[3].gain = 0.9


def add_hook(model):
    model.layers[3].up.register_forward_hook(lambda module, args, y: y * 2)


def swap_module(model):
    model.layers[3].norm = nn.Identity()


def freeze(model):
    model.layers[3].up.weight.requires_grad_(False)


def tie(model):
    model.layers[3].up.weight = model.layers[1].up.weight


def add_layer(model):
    model.layers.append(copy.deepcopy(model.layers[0]))


@loop_test()
@pytest.mark.parametrize("change", [set_gain, add_hook, swap_module, freeze, tie, add_layer])
def test_a_later_layer_changes_between_steps(devices, change):
    model = Stack()
    return train(
        devices,
        model,
        whole=change is not add_hook,
        between=lambda step: step == 1 and change(model),
        optimizer=torch.optim.SGD,
    )


class ByIndex(Block):
    def forward(self, x):
        return super().forward(x) * (1 if self.index % 2 else 0.5)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls = 1
        SETTINGS["seen"] = self.index
        return super().forward(x)


class WithStatistics(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).sin().cos().sin().cos()


class WithUnusedWeight(Block):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(5, 5)

    def forward(self, x):
        return super().forward(x) + self.unused(x).detach() + torch.tensor([1.0, 2, 3, 4, 5])


@loop_test()
@pytest.mark.parametrize("block", [ByIndex, Counting, WithStatistics, Checkpointed, WithUnusedWeight])
def test_layers_of_many_kinds(devices, block):
    model = Stack(block)
    outcome = train(devices, model, optimizer=functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1))
    return outcome, [getattr(layer, "calls", 0) for layer in model.layers], SETTINGS.pop("seen", 0)


def with_changing_global(model, x):
    for index, layer in enumerate(model.layers):
        SETTINGS["scale"] = 1.0 + index // 3
        x = layer(x)
    SETTINGS["scale"] = 1.0
    return x


def with_changed_layer(model, x):
    model.layers[3].gain = 0.1
    x = model(x)
    model.layers[3].gain = 0.5
    return x


def with_the_first_input(model, x):
    first = x = x * 2
    for layer in model.layers:
        x = layer(x, first=first)
    return x


def with_some_under_no_grad(model, x):
    for index, layer in enumerate(model.layers):
        with torch.set_grad_enabled(index != 3):
            y = layer(x)
        x = x + y
    return x


def twice(model, x):
    return model(x) + model(x.flip(1))


def with_a_look_at_the_placements(model, x):
    y = model(x)
    return y * (local(y).shape[1] == 5)


def with_a_second_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), [model.layers[0].up.bias], create_graph=True)
    return slope


@loop_test()
@pytest.mark.parametrize(
    "forward",
    [
        with_changing_global,
        with_changed_layer,
        with_the_first_input,
        with_some_under_no_grad,
        twice,
        with_a_look_at_the_placements,
        with_a_second_derivative,
    ],
)
def test_what_happens_around_the_layers(devices, forward):
    return train(devices, Stack(), forward, optimizer=torch.optim.SGD)


@loop_test()
@pytest.mark.parametrize("use", ["read", "twice", "loaded", "shared", "overwritten", "undetached"])
def test_the_state_of_alike_parameters(devices, use):
    model = devices.distribute(nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3))))
    optimizer, last = torch.optim.Adam(model.parameters(), lr=0.1), model[2].weight
    other, average = devices.random(6, 5, grad=True), torch.zeros_like(last)

    @devices.compile
    def step(x, average):
        model(x).square().sum().backward()
        optimizer.step()
        if use == "twice":
            optimizer.step()
        if use == "overwritten":
            last.detach().fill_(0.5)
        optimizer.zero_grad()
        read = optimizer.state[last]["exp_avg"] if use == "read" else average
        return read * 1, other * 2 if use == "undetached" else None

    seen = []
    for index in range(4):
        seen.append(snapshot(step(devices.random(6, 5), average)))
        if index == 1 and use == "loaded":
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.state[last]["exp_avg"] = torch.ones_like(optimizer.state[last]["exp_avg"])
        if index == 1 and use == "shared":
            average = optimizer.state[last]["exp_avg"]
    return seen, model.state_dict(), optimizer.state_dict()["state"]


@on_ranks(2)
def test_each_layer_draws_its_own_noise(mesh):
    class Noisy(Block):
        def forward(self, x):
            return nn.functional.dropout(x + 0 * super().forward(x), 0.5)

    model = spmd.distribute(Stack(Noisy, depth=4), mesh, {})
    x = spread(torch.ones(2000, 5, requires_grad=True), mesh, Shard(0))
    y = torch.compile(model, backend="spmd_eager")(x)
    y.sum().backward()
    assert 0.05 < (y.full_tensor() > 0).float().mean() < 0.075 and torch.equal(x.grad.full_tensor(), y.full_tensor())


@pytest.mark.parametrize("name", ["gemma2", pytest.param("mixtral", marks=pytest.mark.long)])
def test_the_number_of_pieces_does_not_grow_with_depth(fake_mesh, name):
    mesh, (auto, inputs, sizes) = fake_mesh(dp=2), models.MODELS[name]

    def pieces(depth):
        depths = {key: depth for key in sizes if key.endswith("layers")}
        model = auto.from_config(hf.AutoConfig.for_model(name, **sizes | depths)).train()
        spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp"))
        optimizer = torch.optim.AdamW(model.parameters())

        def step(batch):
            model(**batch).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        (graph,) = plans_of(
            step, ({key: spread(x.repeat(256, 1), mesh, Shard(0)) for key, x in inputs().items()},), {}, {}
        )
        return len(emit(graph.program).pieces)

    assert pieces(8) <= pieces(6)


def test_layers_that_share_a_plan_repeat_no_product_and_save_no_fused_value(fake_mesh):
    mesh, sizes = fake_mesh(dp=2), dict(hidden_size=128, intermediate_size=384, vocab_size=1024, use_cache=False)
    config = hf.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=4)
    model = hf.Qwen3ForCausalLM(config)
    spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp"))
    batch = dict.fromkeys(("input_ids", "labels"), spread(torch.zeros(4, 64, dtype=torch.int64), mesh, Shard(0)))
    (graph,) = plans_of(training(model, torch.optim.AdamW(model.parameters())), (batch,), {}, {})
    products = graph.program.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert products and all(any(graph.program.layout_of(node)) for node in products)

    # Nor does backward read a gated layer's activation from forward: it can fuse that, from the gate's product.
    wide = [node for node in graph.program.graph.nodes if is_pointwise(node) and node.meta["val"].shape[-1:] == (384,)]
    saved = [x for x in wide if x.meta["val"].ndim == 3 and not is_backward(x) and any(map(is_backward, x.users))]
    assert Notes(products[0]).piece and wide and not saved


@loop_test(2, 2)
@pytest.mark.parametrize("native", [False, True])
def test_collectives_between_pieces(devices, native):
    profile = dataclasses.replace(PROFILES["cpu"], native_collectives=native, bucket_bytes=500, keep_gathered_bytes=200)
    return train(devices, Stack(depth=6), options={"profile": profile})


@loop_test(backend="spmd")
def test_pieces_through_inductor(devices):
    return train(devices, Stack(depth=6))


@on_ranks(2)
def test_micro_batches_of_changing_lengths_compile_twice(mesh):
    model = spmd.distribute(nn.Linear(5, 3), mesh, {})

    @torch.compile(backend="spmd_eager")
    def step(batches):
        for batch in batches:
            model(batch["x"]).sum().backward()
        model.zero_grad()

    with watching() as graphs:
        for call in range(6):
            step([{"x": spread(torch.ones(2, 9 if slot == call else 7, 5), mesh, Shard(0))} for slot in range(6)])
    assert len(graphs) == 2
