"""Times long context, a mixture of experts and micro-batches on two gloo ranks, beside forms written by hand.

    python -m tools.bench_scale [JOB ...] [--link MEGABYTES_PER_SECOND]

The contenders take turns in one pair of processes, and the medians are printed. The compiler has the profile that
`calibrate` measures there. Run nothing else meanwhile.
"""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import spmd_compiler as spmd
from spmd_compiler.cost import calibration
from tests import ranks
from tools.processes import allocated_during, limit_link, median_seconds

RANKS, WIDTH, HEADS, KEY_HEADS, LAYERS, EXPERTS, CHOSEN, PARTS = 2, 256, 8, 2, 2, 8, 2, 8

type Step = Callable[[], Tensor]


def exchanged(x: Tensor, arriving: Any = None, leaving: Any = None) -> Tensor:
    return wait_tensor(all_to_all_single_autograd(x.contiguous(), arriving, leaving, dist.group.WORLD))


class Attention(nn.Module):
    by_hand = False

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * WIDTH // HEADS, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """By hand, one all-to-all trades the cut of the sequence for one of the key heads, and one trades it back."""
        heads = self.qkv(self.norm(x)).unflatten(-1, (KEY_HEADS, -1, WIDTH // HEADS))  # row, token, key head, head
        if self.by_hand:
            heads = exchanged(heads.unflatten(2, (RANKS, -1)).movedim(2, 0)).movedim(0, 1).flatten(1, 2)
        q, k, v = (each.flatten(2, 3).transpose(1, 2) for each in heads.split([HEADS // KEY_HEADS, 1, 1], 3))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        if self.by_hand:
            mixed = exchanged(mixed.unflatten(1, (RANKS, -1)).movedim(1, 0)).movedim(0, 2).flatten(2, 3)
        return x + self.out(mixed.flatten(2))


class Dense(nn.Sequential):
    def __init__(self) -> None:
        layers = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        super().__init__(nn.RMSNorm(WIDTH), *layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Mixture(nn.Module):
    """With a shared expert."""

    by_hand = False

    def __init__(self) -> None:
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, EXPERTS, bias=False), Dense()
        shapes = [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, *shape) / 32) for shape in shapes)

    def experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0).int()
        return F.grouped_mm(F.gelu(F.grouped_mm(rows, self.up.mT, offs=ends)), self.down.mT, offs=ends)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(CHOSEN)
        keys, order = chosen.flatten().sort(stable=True)
        counts, rows = torch.histc(keys.float(), EXPERTS, 0, EXPERTS - 1), tokens[order // CHOSEN]
        rows = self.dispatched(rows, counts.long()) if self.by_hand else self.experts(rows, counts)
        routed = (rows[order.argsort()].unflatten(0, (-1, CHOSEN)) * weights[..., None]).sum(1)
        return self.shared(x) + routed.view_as(x)

    @torch.compiler.disable
    def dispatched(self, rows: Tensor, counts: Tensor) -> Tensor:
        theirs = exchanged(counts)
        leaving, arriving = (each.view(RANKS, -1).sum(1).tolist() for each in (counts, theirs))
        order = torch.arange(EXPERTS // RANKS).repeat(RANKS).repeat_interleave(theirs).argsort(stable=True)
        made = self.experts(exchanged(rows, arriving, leaving)[order], theirs.view(RANKS, -1).sum(0))
        return exchanged(made[order.argsort()], leaving, arriving)


JOBS = {  # the layers, the batch, and the dim that is cut
    "context": ((Attention, Dense), (1, 4096), 1),
    "experts": ((Attention, Mixture), (8, 256), 0),
    "micro_batches": ((Attention, Dense, Dense), (64, 128), 0),
}


def network(job: str) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(*(kind() for kind in JOBS[job][0])) for _ in range(LAYERS)))


def ours(model: nn.Module, mesh: DeviceMesh, x: DTensor, **options: Any) -> Step:
    spmd.distribute(model, mesh, {"*": Shard(0)})
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x: Tensor) -> Tensor:
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return functools.partial(torch.compile(step, backend="spmd", options=options), x)


def by_hand(job: str, model: nn.Module, mesh: DeviceMesh, x: Tensor) -> Step:
    """FSDP2 on compiled layers. It keeps the weights whole throughout, and reduces after the last micro-batch."""
    experts = set()
    for module in model.modules():
        module.by_hand = isinstance(module, Mixture) or job == "context"
        if isinstance(module, Mixture):
            module.up, module.down = (
                nn.Parameter(p.detach().chunk(RANKS)[dist.get_rank()].clone()) for p in (module.up, module.down)
            )
            experts |= {module.up, module.down}
    for layer in model:
        layer.compile()
        fully_shard(layer, mesh=mesh, reshard_after_forward=False, ignored_params=experts)
    fully_shard(model, mesh=mesh, ignored_params=experts)
    groups = [[p for p in model.parameters() if p not in experts], list(experts)]
    optimizer = torch.optim.AdamW([{"params": each} for each in groups if each], fused=True)
    parts = x.chunk(PARTS if job == "micro_batches" else 1)

    def step() -> Tensor:
        total = 0
        for index, part in enumerate(parts, 1):
            model.set_requires_gradient_sync(index == len(parts))
            model.set_reshard_after_backward(index == len(parts))
            (loss := model(part).square().mean() / len(parts)).backward()
            total = total + loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def measure(mesh: DeviceMesh, job: str) -> str:
    _, shape, dim = JOBS[job]
    profile = calibration.measure(torch.device("cpu"), RANKS)
    model, x = network(job), distribute_tensor(torch.randn(*shape, WIDTH), mesh, [Shard(dim)])
    steps = {
        "peer": by_hand(job, copy.deepcopy(model), mesh, x.to_local()),
        "spmd": ours(copy.deepcopy(model), mesh, x, profile=profile),
    }
    if job == "micro_batches":
        steps |= {
            "whole": steps["spmd"],
            "spmd": ours(copy.deepcopy(model), mesh, x, profile=profile, micro_batches=PARTS),
        }
    first, losses = {}, {}
    for name, step in steps.items():
        start, losses[name] = time.perf_counter(), step()
        first[name] = time.perf_counter() - start
    dist.all_reduce(losses["peer"])
    torch.testing.assert_close(losses["spmd"].full_tensor(), losses["peer"] / RANKS, rtol=1e-3, atol=0)
    median_seconds(steps, rounds=1, calls=1)
    seconds = median_seconds(steps, rounds=5, calls=1)
    dist.barrier()
    peaks = {name: allocated_during(step) >> 20 for name, step in steps.items()}
    note = ""
    if job == "micro_batches":
        note = f"Whole: {seconds['whole'] * 1e3:.0f} ms, {peaks['whole']} MiB. "
        note += f"First step: {first['spmd']:.0f} s, whole {first['whole']:.0f} s"
    times = f"{seconds['peer'] * 1e3:.0f} | {seconds['spmd'] * 1e3:.0f} | {seconds['peer'] / seconds['spmd']:.2f}x"
    return f"| {job} | {times} | {peaks['peer']}, {peaks['spmd']} | {note} |"


def attention_memory(mesh: DeviceMesh) -> str:
    def peak(length: int) -> float:
        x = distribute_tensor(torch.randn(1, length, WIDTH), mesh, [Shard(1)])
        torch.compiler.reset()
        (step := ours(Attention(), mesh, x))()
        return allocated_during(step) / 2**20

    return f"Attention at 2,048 and 20,480 tokens: {peak(2048):.0f} and {peak(20480):.0f} MiB"


def main() -> None:
    from tools import bench_scale  # the ranks find a function by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "attention_memory"])
    parser.add_argument("--link", type=float)
    arguments, ranks.SECONDS = parser.parse_args(), 1200
    if arguments.link:
        limit_link(arguments.link, RANKS)
    print(f"| Job | By hand | This compiler | Speed-up | MiB for a step: by hand, ours | |\n{'|---' * 6}|")
    for job in arguments.jobs:
        run = functools.partial(ranks.run, (RANKS,))
        print(
            (run(bench_scale.measure, job=job) if job in JOBS else run(bench_scale.attention_memory))[0],
            flush=True,
        )


if __name__ == "__main__":
    main()
