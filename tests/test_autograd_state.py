"""Hooks, leaves and gradients behave as in eager, whenever they appear."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate

import spmd_compiler as spmd
from tests.loops import Devices, gradients, loop_test, snapshot
from tests.ranks import on_ranks


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


def on_accumulator(model, _):
    model.node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    return model.node.register_prehook(lambda grads: (grads[0] * 3,))


HOOKS = {
    "tensor": lambda model, _: model[0].weight.register_hook(lambda grad: grad * 3),
    "mask": lambda model, _: model[0].weight.register_hook(lambda grad: grad * torch.arange(5)),
    "accumulated": lambda model, _: model[2].bias.register_post_accumulate_grad_hook(halve_gradient),
    "accumulator": on_accumulator,
    "forward": lambda model, _: model[1].register_forward_hook(lambda module, args, y: y * 2),
    "before forward": lambda model, _: model[2].register_forward_pre_hook(lambda module, args: args[0] + 1),
    "backward": lambda model, _: model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,)),
    "every module": lambda *_: nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 1.5),
    "optimizer": lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: halve_gradient(model[0].bias)),
}


@loop_test()
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_comes_and_goes_between_steps(on, kind):
    model = on.network()
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.3), []

    @on.compile
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(on.random(6, 5))
    with HOOKS[kind](model, optimizer):
        step(on.random(6, 5))
        history.append(snapshot(model.state_dict()))
    step(on.random(6, 5))
    return history, model.state_dict()


@loop_test()
@pytest.mark.parametrize("target", ["weight", "hidden"])
@pytest.mark.parametrize("when", ["before its use", "after its use"])
@pytest.mark.parametrize("kind", ["scale", "record", "retain", "removed"])
def test_a_hook_made_inside_the_step(on, target, when, kind):
    model, seen = on.network(), []

    def watch(x):
        if kind == "retain":
            return x.retain_grad()
        handle = x.register_hook(seen.append if kind == "record" else lambda grad: grad * 3)
        return handle.remove() if kind == "removed" else handle

    @on.compile
    def step(x):
        hidden = model[0](x)
        watched = hidden if target == "hidden" else model[2].weight
        handle = watch(watched) if when == "before its use" else None
        loss = model[2](hidden).square().mean()
        handle = watch(watched) if when == "after its use" else handle
        loss.backward()
        if handle is not None:
            handle.remove()
        return watched.grad if kind == "retain" else None

    return snapshot([step(on.random(6, 5)) for _ in range(2)]), gradients(model), seen


@loop_test()
def test_autograd_grad_runs_a_late_hook(on):
    weight = on.random(4, grad=True)
    differentiate = on.compile(lambda: torch.autograd.grad(weight.square().sum(), weight))
    first = differentiate()
    weight.register_hook(lambda grad: grad * 5)
    return first, differentiate()


@loop_test()
def test_a_leaf_and_a_computed_tensor_in_turn(on):
    weight, history = on.random(4, grad=True), []
    step = on.compile(lambda x: x.sin().sum().backward())
    look = on.compile(lambda x: x.detach() * (1 + x.is_leaf + 2 * (x.grad_fn is None)))
    for is_leaf in (True, False, True):
        history.append(look(weight if is_leaf else weight * 2))
        step(weight if is_leaf else weight * 2)
    return weight.grad, history


@loop_test()
def test_layers_are_frozen_and_thawed(on):
    model, history = on.network(), []
    scale = nn.ParameterDict({"plain": torch.ones(3)})
    step = on.compile(lambda x: (model(x) * scale["plain"]).sum().backward())
    for is_trained in (True, False, True):
        for each in (model[0], scale):
            each.requires_grad_(is_trained).zero_grad()
        step(on.random(6, 5))
        history.append(snapshot(gradients(model) + gradients(scale)))
    return history


@loop_test()
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_grad_dtype_that_is_set_late(on, whole_step):
    weight = nn.Parameter(on.place(torch.ones(4, 2, dtype=torch.bfloat16)))
    loss = on.compile(lambda x: (weight * x).sum())
    step = on.compile(lambda x: (weight * x).sum().backward(), fullgraph=True)
    for index, scale in enumerate((1, 512, 1, 1)):
        if index == 1:
            weight.grad, weight.grad_dtype = None, torch.float32
        x = on.place(torch.full((4, 2), scale, dtype=torch.bfloat16))
        step(x) if whole_step else loss(x).backward()
    return weight.grad


@loop_test()
@pytest.mark.parametrize("whole_step", [False, True])
def test_regions_that_are_marked_as_nested(on, whole_step):
    class Block(nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return F.linear(x, self.weight).sin()  # its bias gets no gradient

    model = on.distribute(nn.Sequential(*(Block(5, 5) for _ in range(3))))
    if whole_step:
        on.compile(lambda x: model(x).sum().backward(), fullgraph=True)(on.random(6, 5))
    else:
        on.compile(model, fullgraph=True)(on.random(6, 5)).sum().backward()
    return gradients(model)


@pytest.mark.parametrize("backend", ["spmd_eager", "spmd"])
@on_ranks(2)
def test_equal_gradients_do_not_share_memory(mesh, backend):
    on = Devices(mesh, backend)
    first, second, incoming = on.random(4, 3, grad=True), on.random(4, 3, grad=True), on.random(4, 3)
    on.compile(lambda: first + second)().backward(incoming)
    assert len({x.to_local().data_ptr() for x in (first.grad, second.grad, incoming)}) == 3


@loop_test()
def test_results_that_are_not_used_leave_their_weights_without_a_gradient(on):
    trunk, heads = on.network(), on.distribute(nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]))
    forward = on.compile(lambda x: [head(trunk(x)) for head in heads])
    forward(on.random(6, 5))[1].sum().backward()
    return gradients(trunk), gradients(heads)


@loop_test()
def test_separate_losses_of_one_graph_each_run_their_own_backward(on):
    models, leaf = [on.network(), on.network()], on.random(6, 5, grad=True)
    for loss in on.compile(lambda x: [model(x).square().mean() for model in models])(on.random(6, 5)):
        loss.backward()
    for part in on.compile(lambda x: x.chunk(3))(leaf):
        part.square().sum().backward()
    return [gradients(model) for model in models], leaf.grad


@on_ranks(2)
def test_a_gradient_that_cannot_be_seen_is_refused(mesh):
    on = Devices(mesh)
    logits, loss = on.compile(lambda x: (y := x.sin(), y.square().sum()))(on.random(4, grad=True))
    logits.retain_grad()
    with pytest.raises(spmd.SpmdError, match="has a hook or retain_grad"):
        loss.backward()


@loop_test()
def test_a_gradient_penalty_and_the_function_form_of_backward(on):
    model = on.network()

    @on.compile
    def step(x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        torch.autograd.backward([model(x).mean()], inputs=[model[0].bias])

    step(on.random(6, 5, grad=True))
    return gradients(model)[:3]


@loop_test()
def test_a_sparse_embedding_trains_as_a_dense_one(on):
    table = on.distribute(nn.Embedding(6, 3, sparse=True))
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    on.compile(lambda x: (table(x).square().sum().backward(), optimizer.step()))(on.place(torch.tensor([1, 1, 4, 0])))
    return table.weight


@loop_test()
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("whole_step", [False, True])
def test_recurrent_layers(on, kind, whole_step):
    layer, x = on.distribute(kind(3, 4, batch_first=True, bidirectional=True), {}), on.random(4, 2, 3)
    if whole_step:
        on.compile(lambda: layer(x)[0].sum().backward())()
    else:
        on.compile(layer)(x)[0].sum().backward()
    return gradients(layer)


@loop_test()
def test_code_that_the_user_has_disabled(on):
    @torch.compiler.disable
    def untraced(x):
        return x.cumsum(0) + torch.arange(3)

    x = on.place(torch.randn(5, 3, requires_grad=True), Replicate())
    on.compile(lambda x: untraced(x * 2).square().sum().backward())(x)
    return x.grad


@loop_test()
def test_a_gradient_that_is_placed_unlike_its_weight_is_added_to(devices):
    model = devices.distribute(nn.Linear(4, 6, bias=False), {})
    model.weight.grad = devices.random(6, 4)
    devices.compile(lambda x: model(x).square().mean().backward())(devices.random(8, 4))
    return model.weight.grad
