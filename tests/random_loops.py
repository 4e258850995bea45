"""Draws random training loops: what is compiled, what the step does beside training, and what happens between steps."""

import copy
import dataclasses
import functools

import torch
from hypothesis import strategies as st
from torch import nn, optim
from torch.distributed.tensor import Replicate, Shard
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from tests.loops import gradients, local, snapshot

EPS = 1e-2  # so that rounding in a gradient near 0 is not blown up

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "adamw": functools.partial(optim.AdamW, eps=EPS),
    "fused": functools.partial(optim.AdamW, eps=EPS, fused=True),
    "amsgrad": functools.partial(optim.Adam, eps=EPS, amsgrad=True, foreach=True),
    "rmsprop": functools.partial(optim.RMSprop, eps=EPS, centered=True, momentum=0.5),
    "adagrad": functools.partial(optim.Adagrad, eps=EPS),
    "nadam": functools.partial(optim.NAdam, eps=EPS),
}
SCHEDULES = {
    "none": lambda optimizer: None,
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2),
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
}
RULES = {
    "replicated": {},
    "sharded": {"*": {"dp": Shard(0)}},
    "columns": {"*.weight": {"dp": Shard(1)}},
    "paired": {"first.*": {"dp": Shard(0)}, "last.weight": {"dp": Shard(1)}},
}


class Job:
    def __init__(self, devices, loop):
        self.devices, self.loop = devices, loop
        layers = {"first": nn.Linear(6, loop.width), "last": nn.Linear(loop.width, 6)}
        self.model = devices.distribute(nn.ModuleDict(layers), RULES[loop.rules])
        self.first, self.last = self.model.values()
        groups = [{"params": list(layer.parameters())} for layer in (self.first, self.last)]
        self.optimizer = OPTIMIZERS[loop.optimizer](groups if loop.groups else self.model.parameters(), lr=0.05)
        self.schedule = SCHEDULES[loop.schedule](self.optimizer)
        self.average, self.table = devices.random(loop.width), devices.random(6, 6)
        self.counter, self.scale, self.calls = torch.zeros(()), 1.0, 0
        self.kept, self.seen, self.handles = [], [], []

    def predict(self, x):
        hidden = self.first(x).tanh()
        for name in self.loop.forward:
            hidden = FORWARD[name](self, hidden)
        return self.last(hidden)

    def loss(self, x):
        return (self.predict(x) - x).square().mean() * self.scale

    def update(self):
        for name in self.loop.updates:
            with torch.no_grad():
                UPDATES[name](self)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.loop.set_to_none)

    def step(self, x, loss=None, update=None):
        for part in x.chunk(self.loop.parts):
            total = (loss or self.loss)(part)
            total.backward()
        (update or self.update)()
        return total.detach()

    def compiled_step(self):
        compiled = self.devices.compile
        if self.loop.compiled == "step":
            return compiled(self.step)
        loss, update = compiled(self.loss), compiled(self.update)
        if self.loop.compiled == "nested":
            return compiled(functools.partial(self.step, loss=loss, update=update))

        def in_parts(x):
            total = loss(x)
            total.backward()
            update()
            return total.detach()

        return in_parts


def _broken(job, x):
    torch._dynamo.graph_break()
    return x


def _broken_in_a_loop(job, x):
    for _ in range(2):
        x = _broken(job, x).sin()
    return x


def _hooked(job, x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 0.5)
    return x


def _written_through_a_view(job, x):
    x = x.clone()
    x[1:, :2].mul_(2)
    return x


def _averaged(job, x):
    job.average.lerp_(x.detach().mean(0), 0.3)
    return x - job.average.clone()


def _rebound(job, x):
    job.average = job.average * 0.5 + x.detach().sum(0)
    return x


def _counted(job, x):
    job.counter += 1
    return x * job.counter.clone().cos()


def _counted_in_python(job, x):
    job.calls += 1
    return x * (job.calls % 2 + 1)


def _kept(job, x):
    job.kept.append(x.detach()[1:3])
    return x


def _doubled_locally(job, x):
    extra = x.detach().clone()
    local(extra).mul_(2)
    return x + extra.sin()


def _written_out(job, x):
    torch.sum(x.detach(), 0, out=job.average)
    return x


@torch.compiler.disable
def _uncompiled(job, x):
    return x.cumsum(0).sin()


FORWARD = {
    "break": _broken,
    "break in a loop": _broken_in_a_loop,
    "branch": lambda job, x: x * 2 if x.detach().square().sum() > 1e-3 else x,
    "item": lambda job, x: x + x.detach().mean().item(),
    "hook": _hooked,
    "view": _written_through_a_view,
    "average": _averaged,
    "rebind": _rebound,
    "counter": _counted,
    "python counter": _counted_in_python,
    "keep": _kept,
    "local": _doubled_locally,
    "out": _written_out,
    "disabled": _uncompiled,
    "checkpoint": lambda job, x: checkpoint(lambda y: y.sin().softmax(0), x, use_reentrant=False),
    "reuse": lambda job, x: job.first(job.last(x)).tanh(),
    "data": lambda job, x: x + job.first.bias.data,
    "table": lambda job, x: x * job.table[1:4].mean(),
    "flip": lambda job, x: x + x.flip(0),
}


def _decayed_by_assignment(job):
    job.first.weight.data = job.first.weight.data * 0.9


def _gradient_replaced(job):
    if job.last.weight.grad is not None:
        job.last.weight.grad = job.last.weight.grad.tanh()


def _gradient_dropped(job):
    job.last.bias.grad = None


def _table_assigned(job):
    job.table[2:5, 1] = job.last.bias[:3]


UPDATES = {
    "clip": lambda job: nn.utils.clip_grad_norm_(job.model.parameters(), 0.1),
    "clamp": lambda job: nn.utils.clip_grad_value_(job.model.parameters(), 0.01),
    "break": lambda job: torch._dynamo.graph_break(),
    "data in place": lambda job: job.last.weight.data.mul_(0.9),
    "data assigned": _decayed_by_assignment,
    "row": lambda job: job.first.weight[1].zero_(),
    "local": lambda job: local(job.last.weight).mul_(0.95),
    "gradient replaced": _gradient_replaced,
    "gradient dropped": _gradient_dropped,
    "gradient zeroed": lambda job: [x.zero_() for x in gradients(job.last) if x is not None],
    "gradient kept": lambda job: job.kept.extend(x for x in gradients(job.first) if x is not None),
    "table": _table_assigned,
    "table view": lambda job: job.kept.append(job.table[1:4]),
    "transposed": lambda job: job.table.t().add_(job.last.bias),
}


def _evaluated(job):
    with torch.no_grad():
        job.seen.append(job.devices.compile(job.predict)(job.devices.random(4, 6)))


def _reloaded(job):
    job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))
    job.model.load_state_dict(copy.deepcopy(job.model.state_dict()))


def _rescaled(job):
    job.scale *= 0.5


def _slowed(job):
    job.optimizer.param_groups[-1]["lr"] = 0.0


def _hooked_with(register):
    return lambda job: job.handles.append(register(job))


def _halve_gradient(parameter):
    parameter.grad.mul_(0.5)


BETWEEN = {
    "nothing": lambda job: None,
    "tensor hook": _hooked_with(lambda job: job.last.weight.register_hook(lambda x: None if x is None else x * 2)),
    "accumulation hook": _hooked_with(lambda job: job.last.bias.register_post_accumulate_grad_hook(_halve_gradient)),
    "forward hook": _hooked_with(lambda job: job.first.register_forward_hook(lambda module, args, y: y * 0.5)),
    "forward pre-hook": _hooked_with(lambda job: job.last.register_forward_pre_hook(lambda module, args: args[0] + 1)),
    "optimizer hook": _hooked_with(lambda job: job.optimizer.register_step_post_hook(lambda *_: job.counter.add_(1))),
    "unhook": lambda job: job.handles and job.handles.pop().remove(),
    "freeze": lambda job: job.first.requires_grad_(not job.first.weight.requires_grad),
    "evaluate": _evaluated,
    "reload": _reloaded,
    "scale": _rescaled,
    "stop": _slowed,
    "reset": lambda job: job.table.mul_(0.5),
    "look": lambda job: job.seen.append(snapshot(job.kept)),
}


@dataclasses.dataclass
class Loop:
    rules: str
    width: int
    optimizer: str
    groups: bool
    schedule: str
    set_to_none: bool
    compiled: str
    parts: int
    cuts_batch: bool
    forward: list
    updates: list
    steps: list  # for each: its rows, and what follows it

    def __call__(self, devices):
        job = Job(devices, self)
        step, losses = job.compiled_step(), []
        for rows, between in self.steps:
            losses.append(step(devices.place(torch.randn(rows, 6), Shard(0) if self.cuts_batch else Replicate())))
            if job.schedule:
                job.schedule.step()
            BETWEEN[between](job)
        state = [list(each.values()) for each in job.optimizer.state_dict()["state"].values()]
        buffers = job.average, job.table, job.counter, job.calls
        return losses, job.model.state_dict(), gradients(job.model), state, buffers, job.kept, job.seen


def _names(table):
    return st.sampled_from(list(table))


LOOPS = st.builds(
    Loop,
    rules=_names(RULES),
    width=st.sampled_from([7, 8, 768]),  # the last is large enough for its optimizer state to be sharded
    optimizer=_names(OPTIMIZERS),
    groups=st.booleans(),
    schedule=_names(SCHEDULES),
    set_to_none=st.booleans(),
    compiled=st.sampled_from(["step", "step", "parts", "nested"]),
    parts=st.sampled_from([1, 1, 2]),
    cuts_batch=st.sampled_from([True, True, False]),
    forward=st.lists(_names(FORWARD), max_size=3),
    updates=st.lists(_names(UPDATES), max_size=2),
    steps=st.lists(st.tuples(st.sampled_from([8, 8, 8, 7]), _names(BETWEEN)), min_size=3, max_size=4),
)
