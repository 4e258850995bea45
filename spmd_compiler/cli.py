"""The `spmd-compiler` command."""

import argparse
import importlib
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from spmd_compiler.calibration import calibrate
from spmd_compiler.errors import SpmdError
from spmd_compiler.planning.planner import parse_bytes, plan
from spmd_compiler.profiles import PROFILES, find_profile

PRECISIONS = {
    "mixed": (torch.float32, torch.bfloat16),
    "bf16": (torch.bfloat16, None),
    "fp32": (torch.float32, None),
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        for path in filter(None, (options.out, getattr(options, "html", None))):
            if not os.path.isdir(os.path.dirname(os.path.abspath(os.path.expanduser(path)))):
                raise SpmdError(f"cannot write {path}: its folder does not exist")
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
    if not re.fullmatch(r"\s*0*[1-9][0-9_]*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _mesh(text: str) -> dict[str, int]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    mesh = {name.strip(): _positive(size) for name, equals, size in pairs if equals and name.strip()}
    if len(mesh) != len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of distinct names with sizes, such as dp=16,tp=8")
    return mesh


def _plan(options: argparse.Namespace) -> None:
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:5.1f} s] {message}", file=sys.stderr, flush=True)

    parse_bytes(options.memory)
    profile = find_profile(options.hardware, "cuda")
    dtype, autocast = PRECISIONS[options.precision or ("mixed" if profile.native_collectives else "fp32")]
    progress(f"building {options.model} without weights")
    with torch.device("meta"):
        is_function = re.fullmatch(r"[\w.]+:\w+", options.model) and not os.path.exists(options.model)
        module, inputs = (_from_function if is_function else _from_config)(options.model, options.batch, options.seq)
    mesh = options.mesh or options.ranks
    result = plan(
        module.to(dtype), inputs, mesh, options.memory, hardware=profile, autocast=autocast, progress=progress
    )
    assert result.report
    if options.out:
        result.save(options.out)
    if options.html:
        result.report.save_html(options.html)
    print(f"{result.report}\n\n{result}")


def _from_function(name: str, batch: int, seq: int) -> tuple[nn.Module, Any]:
    path, _, function = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        build = getattr(importlib.import_module(path.removesuffix(".py")), function)
    except (ImportError, AttributeError) as error:
        raise SpmdError(f"cannot load {name}: {error}") from None
    built = build(batch, seq)
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise SpmdError(f"{name}(batch, seq) must return a module and its inputs, not a {type(built).__name__}")
    return built


def _from_config(name: str, batch: int, seq: int) -> tuple[nn.Module, Any]:
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except ImportError:
        raise SpmdError("a Hugging Face model needs the transformers package") from None
    except Exception as error:  # the hub's errors and those of a config's checks share no other base
        raise SpmdError(f"cannot load the configuration of {name}: {' '.join(str(error).split())}") from None
    config.use_cache = False
    named = getattr(transformers, (config.architectures or [""])[0], None)
    model = named._from_config(config) if named else transformers.AutoModelForCausalLM.from_config(config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.empty(batch, getattr(config, "num_channels", 3), size, size)}
    elif model.main_input_name == "input_ids":
        inputs = {"input_ids": torch.empty(batch, seq, dtype=torch.int64)}
    else:
        raise SpmdError(f"{name} takes {model.main_input_name}; describe its inputs with module:function")
    if re.search("CausalLM|LMHead|MaskedLM|ConditionalGeneration", type(model).__name__):
        inputs["labels"] = torch.empty(batch, seq, dtype=torch.int64)
    return model.train(), inputs


def _calibrate(options: argparse.Namespace) -> None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SpmdError("start this on every rank: torchrun --nproc-per-node 8 --no-python spmd-compiler calibrate")
    profile = calibrate()
    if os.environ["LOCAL_RANK"] == "0":
        profile.save(options.out)
        print(f"{profile}\nwritten to {options.out}")
