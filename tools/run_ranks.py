"""Runs the steps that `export_ranks` wrote beside this file. It needs only torch 2.11 or later, and Python 3.12.

One device runs all ranks, a thread each, and their collectives are copies. So this checks the graphs and the kernels,
and not NCCL. A step that has no expected values is timed, with each collective fed from the rank's own data.
"""

import concurrent.futures
import statistics
import sys
import threading
import time
import types
from pathlib import Path

import torch
import torch._inductor.inductor_prims
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx

DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else "cuda")
TOLERANCE = 0.03  # of the norm of a tensor, between bfloat16 autocast and float32

here = threading.local()


def peers(x, axis):
    """What each rank along the axis has passed."""
    if not hasattr(here, "coordinate"):
        return [x] * here.mesh[axis]
    here.posted[here.coordinate] = x
    here.barrier.wait()
    line = [(*here.coordinate[:axis], rank, *here.coordinate[axis + 1 :]) for rank in range(here.mesh[axis])]
    found = [here.posted[each].clone() for each in line]
    here.barrier.wait()
    return found


@torch.library.custom_op("ranks::collective", mutates_args=())
def collective(x: torch.Tensor, kind: str, axis: int, ranks: int) -> torch.Tensor:
    parts = peers(x, axis)
    if kind == "gather":
        return torch.cat(parts)
    if not hasattr(here, "coordinate"):
        return x.chunk(ranks)[0].clone()
    return sum(parts).chunk(ranks)[here.coordinate[axis] % ranks].clone()


@collective.register_fake
def _(x, kind, axis, ranks):
    return x.new_empty(len(x) * ranks if kind == "gather" else len(x) // ranks)


@torch.library.custom_op("ranks::exchange", mutates_args=())
def exchange(x: torch.Tensor, arriving: list[int], leaving: list[int], axis: int) -> torch.Tensor:
    if not hasattr(here, "coordinate"):
        return x[: sum(arriving)].clone()
    me = here.coordinate[axis]
    splits = peers(torch.tensor(leaving), axis)
    return torch.cat([sent.split(sizes.tolist())[me] for sent, sizes in zip(peers(x, axis), splits, strict=True)])


exchange.register_fake(lambda x, arriving, *_: x.new_empty(sum(arriving)))


def axis_of(group):
    return int(group.split()[-1])


COLLECTIVES = types.SimpleNamespace(
    all_gather_into_tensor=lambda x, ranks, group: collective(x, "gather", axis_of(group), ranks),
    reduce_scatter_tensor=lambda x, op, ranks, group: collective(x, op, axis_of(group), ranks),
    all_reduce=lambda x, op, group: collective(x, op, axis_of(group), 1),
    all_to_all_single=lambda x, arriving, leaving, group: exchange(x, arriving, leaving, axis_of(group)),
    wait_tensor=lambda x: x,
)


def function_of(rank):
    code = rank["code"].replace("torch.ops.spmd.pieces.default", "split_last")
    for name in vars(COLLECTIVES):
        code = code.replace(f"torch.ops._c10d_functional.{name}.default", f"collectives.{name}")
    scope = {"torch": torch, "inf": torch.inf, "device": lambda **_: DEVICE, "collectives": COLLECTIVES}
    exec(code, scope := scope | {"split_last": lambda x, sizes: x.split_with_sizes(sizes, -1)})
    constants = types.SimpleNamespace(**{name: x.to(DEVICE) for name, x in rank["constants"].items()})
    return lambda *inputs: scope["forward"](constants, *inputs)


def inputs_of(rank):
    def made(shape, is_weight):
        return torch.randn(shape, device=DEVICE) * 0.02 if is_weight else torch.zeros(shape, device=DEVICE)

    return [made(*x) if isinstance(x, tuple) else x.to(DEVICE, copy=True) for x in rank["inputs"]]


def compiled(rank):
    inputs = inputs_of(rank)
    graph = make_fx(function_of(rank), tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    # As in the product, the order of the collectives is kept.
    return compile_fx(graph, inputs, config_patches={"reorder_for_locality": False, "reorder_for_peak_memory": False})


def largest_error(job, functions):
    posted, barrier = {}, threading.Barrier(len(functions), timeout=120)

    def run(coordinate):
        vars(here).update(mesh=job["mesh"], coordinate=coordinate, posted=posted, barrier=barrier)
        rank = job["ranks"][coordinate]
        (loss,) = functions[coordinate](*(inputs := inputs_of(rank)))
        pairs = [(loss, job["loss"]), *((inputs[index], x) for index, x in rank["expected"].items())]
        return max(((actual.cpu() - x).norm() / x.norm()).nan_to_num(1).item() for actual, x in pairs)

    with concurrent.futures.ThreadPoolExecutor(len(functions)) as pool:
        return max(pool.map(run, functions))


def seconds(function, inputs):
    samples = []
    for _ in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda.set_sync_debug_mode("error" if samples else "default")  # the first call tunes kernels
        function(*inputs)
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[2:])


def main():
    failed = False
    for path in sorted(Path(__file__).parent.glob("*.pt")):
        job = torch.load(path)
        here.mesh = job["mesh"]
        for name, make in [("op by op", function_of), ("Inductor", compiled)]:
            functions = {coordinate: make(rank) for coordinate, rank in job["ranks"].items()}
            first, rank = next(iter(functions.values())), next(iter(job["ranks"].values()))
            if job["loss"] is None:
                result = f"{seconds(first, inputs_of(rank)) * 1e3:.1f} ms; predicted {job['predicted'] * 1e3:.1f}"
            else:
                for coordinate, function in functions.items():  # a first call tunes kernels
                    function(*inputs_of(job["ranks"][coordinate]))
                error = largest_error(job, functions)
                failed |= error > TOLERANCE
                result = f"largest error {error:.4f}"
            print(f"{path.stem}, {name}: {result}", flush=True)
    return failed


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
