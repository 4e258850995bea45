"""The `spmd-compiler` command."""

import argparse
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.base.profiles import PROFILES, find_profile
from spmd_compiler.cost.calibration import calibrate
from spmd_compiler.planning.limits import MOST_EXTENT
from spmd_compiler.planning.planner import mesh_sizes, parse_bytes, plan
from spmd_compiler.planning.sources import build, find_source

PRECISIONS = {
    "mixed": (torch.float32, torch.bfloat16),
    "bf16": (torch.bfloat16, None),
    "fp32": (torch.float32, None),
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except SpmdError as error:
        sys.exit(f"spmd-compiler: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "spmd-compiler", description="Plans training jobs for a cluster that you need not have."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add = (planning := commands.add_parser("plan", help="choose layouts for a model, and explain them")).add_argument
    planning.set_defaults(run=_plan)
    add("model", metavar="MODEL", help="a Hugging Face name, a config.json, or module:function")
    cluster = planning.add_mutually_exclusive_group(required=True)
    cluster.add_argument("--mesh", type=_mesh, help="sizes by name, slowest links first, such as dp=16,tp=8")
    cluster.add_argument("--ranks", type=_positive, help="search the mesh shapes for this many ranks")
    add("--memory", help="the budget of one rank, such as 70GiB (default: no limit)")
    add("--hardware", default="h100", help=f"{', '.join(PROFILES)}, or a file from calibrate (default: h100)")
    add("--batch", type=_positive, required=True, help="rows in a step, over all ranks")
    add("--seq", type=_positive, default=2048, help="tokens in a row (default: 2048)")
    add("--precision", choices=PRECISIONS, help="default: mixed (bf16 autocast, fp32 weights) for GPUs, else fp32")
    add("--html", metavar="FILE", help="write the report as a page")
    add("--out", metavar="FILE", help="write the plan, for distribute")

    calibration = commands.add_parser("calibrate", help="measure this cluster; start it with torchrun --no-python")
    calibration.set_defaults(run=_calibrate)
    calibration.add_argument("--out", metavar="FILE", default="profile.json", help="default: profile.json")
    return parser


def _positive(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,20}(_[0-9]{3}){0,6}\s*", text) or not 0 < int(text) <= MOST_EXTENT:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a positive whole number of at most {MOST_EXTENT}")
    return int(text)


def _mesh(text: str) -> dict[str, int]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    mesh = {name.strip(): _positive(size) for name, equals, size in pairs if equals and name.strip()}
    if not mesh or len(mesh) != len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of distinct names with sizes, such as dp=16,tp=8")
    return mesh


def _plan(options: argparse.Namespace) -> None:
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:5.1f} s] {message}", file=sys.stderr, flush=True)

    parse_bytes(options.memory)
    profile = find_profile(options.hardware, "cuda")
    dtype, autocast = PRECISIONS[options.precision or ("fp32" if profile.device_type == "cpu" else "mixed")]
    mesh = options.mesh or options.ranks
    mesh_sizes(mesh)
    builder, source = find_source(options.model)
    inputs = {"the model's file": source, "the profile": None if options.hardware in PROFILES else options.hardware}
    _check_outputs({"--out": options.out, "--html": options.html}, inputs)
    progress(f"building {options.model} without weights")
    module, batch = build(builder, options.model, options.batch, options.seq)
    result = plan(module.to(dtype), batch, mesh, options.memory, hardware=profile, autocast=autocast, progress=progress)
    assert result.report
    if options.out:
        result.save(options.out)
    if options.html:
        result.report.save_html(options.html)
    print(f"{result.report}\n\n{result}")


def _check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[str, str | Path | None]) -> None:
    """Before the work, so that none is lost, and by identity, since links give a file several names."""
    taken = {role: _resolved(path) for role, path in inputs.items() if path}
    for flag, name in outputs.items():
        if name is None:
            continue
        path = _resolved(name)
        if os.path.isdir(path) or name.endswith(os.sep):
            raise SpmdError(f"cannot write {name!r}: {flag} takes a file, not a folder")
        if not os.path.isdir(path.parent):
            raise SpmdError(f"cannot write {name}: its folder does not exist")
        if not os.access(path.parent, os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
            raise SpmdError(f"cannot write {name}: it is not an ordinary file in a folder that can be written to")
        for role, other in taken.items():
            if path == other or (os.path.exists(path) and os.path.exists(other) and path.samefile(other)):
                raise SpmdError(f"{flag} {name} would overwrite {role}; choose another file")
        taken[f"the file of {flag}"] = path


def _resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _calibrate(options: argparse.Namespace) -> None:
    _check_outputs({"--out": options.out}, {})
    if not {"LOCAL_WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        raise SpmdError("start this on every rank: torchrun --nproc-per-node 8 --no-python spmd-compiler calibrate")
    profile = calibrate()
    if os.environ["LOCAL_RANK"] == "0":
        profile.save(options.out)
        print(f"{profile}\nwritten to {options.out}")
