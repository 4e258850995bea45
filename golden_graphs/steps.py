"""The whole steps whose graphs are kept: two layers, clipping and AdamW."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import spmd_compiler as spmd

WIDTH, WORDS = 64, 128


class Step(NamedTuple):
    mesh: dict
    jobs: dict  # for `standard_rules`; with none, the weights are replicated
    autocast: bool = False


STEPS = {
    "data_parallel": Step({"dp": 2}, {}),
    "fully_sharded": Step({"dp": 2}, {"fully_sharded": "dp"}),
    "two_dimensional": Step({"dp": 2, "tp": 2}, {"fully_sharded": "dp", "tensor_parallel": "tp"}),
    "autocast": Step({"dp": 2}, {"fully_sharded": "dp"}, autocast=True),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH, bias=False), nn.Linear(8 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def whole_step(step, mesh):
    """The step and its batch."""
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS, bias=False))
    spmd.distribute(model, mesh, spmd.standard_rules(model, **step.jobs) if step.jobs else {})
    optimizer = torch.optim.AdamW(model.parameters())

    def train(tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=step.autocast):
            loss = F.cross_entropy(model(tokens), tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    rows = {"dp": torch.distributed.tensor.Shard(0)}
    return train, spmd.shard_batch(torch.zeros(2048, dtype=torch.int64), mesh, rows)
