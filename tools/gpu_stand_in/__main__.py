"""Trains on stand-ins for GPUs, beside one eager CPU: python -m tools.gpu_stand_in {models,optimizers} [NAME ...]"""

import argparse
import sys

import torch._inductor

from tests import models, test_optimizers
from tools.gpu_stand_in import cubins, log, sweeps
from tools.gpu_stand_in.ranks import Gpus
from tools.gpu_stand_in.training import KERNELS

SWEEPS = {
    "models": (sweeps.train_model, [(name, layout) for name in models.MODELS for layout in models.LAYOUTS]),
    "optimizers": (sweeps.train_optimizer, test_optimizers.FORMS),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("names", nargs="*", help="of architectures or optimizers; all by default")
    parser.add_argument("--variant", help="only this layout, or this form of an optimizer")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", choices=["spmd", "spmd_eager"], default="spmd")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--attention", choices=KERNELS, help="the only kernel that torch may choose")
    parser.add_argument("--cuda-graphs", action="store_true", help='as under mode="reduce-overhead"')
    parser.add_argument("--compile", action="store_true", help="also compile the kernels for sm_90")
    arguments = parser.parse_args()
    cases = SWEEPS[arguments.sweep][1]
    if unknown := set(arguments.names) - {name for name, _ in cases}:
        parser.error(f"the sweep has no {', '.join(sorted(unknown))}")
    arguments.cases = [
        (name, variant)
        for name, variant in cases
        if name in (arguments.names or [name]) and arguments.variant in (None, variant)
    ]
    if not arguments.cases:
        parser.error(f"none of these has the variant {arguments.variant!r}")
    return arguments


def summary(entries: log.Log) -> str:
    kernels, collectives = len(entries.only(log.Kernel)), len(entries.only(log.Start))
    replayed = len(log.Log(entries.replayed).only(log.Kernel))
    return f"{kernels} kernels ({replayed} replayed), {collectives} collectives ({len(entries.exposed())} exposed)"


def main() -> int:
    arguments = parse_arguments()
    options = torch._inductor.list_mode_options("reduce-overhead") if arguments.cuda_graphs else {}
    steps = 3 if arguments.cuda_graphs else 2  # a graph is warmed up, then captured, then replayed
    settings = sweeps.Settings(arguments.backend, arguments.autocast, arguments.attention, options, steps)
    failures = 0
    with Gpus(arguments.ranks) as gpus:
        for name, variant in arguments.cases:
            try:
                logs = gpus.run(SWEEPS[arguments.sweep][0], name=name, variant=variant, settings=settings)
            except AssertionError as error:
                failures += 1
                print(f"{name}, {variant}: FAILED\n{error}", flush=True)
                continue
            outcome = summary(logs[0])
            if arguments.compile:
                binaries = cubins.compile_all({source for entries in logs for source in entries.sources()})
                outcome += f", {len(binaries)} compiled for sm_90"
            print(f"{name}, {variant}: {outcome}", flush=True)
    print(f"{len(arguments.cases) - failures} of {len(arguments.cases)} agree with one device")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
