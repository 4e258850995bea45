"""Builds the model and inputs that the command line names, on the meta device."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.planning.limits import check_configuration, limited_modules, one_line

type Builder = Callable[[int, int], Any]


def find_source(name: str) -> tuple[Builder, Path | None]:
    """A function of the batch and the sequence length, and the file that it comes from."""
    path = Path(os.path.expanduser(name))
    if re.fullmatch(r"[\w.]+:\w+", name) and not os.path.exists(path):
        return _from_function(name)
    if os.path.isdir(path):
        path /= "config.json"
    elif not (os.path.exists(path) or path.suffix == ".json" or name.startswith((".", "/", "~"))):
        return _from_config(name), None
    if not os.path.isfile(path):
        raise SpmdError(f"there is no file {path}")
    try:
        entries = json.loads(path.read_text(encoding="utf-8"))  # as Hugging Face will, but its error names no line
    except (OSError, ValueError, RecursionError) as error:
        raise SpmdError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(entries, dict) or "model_type" not in entries:
        raise SpmdError(f"{path} is not a Hugging Face configuration: it has no model_type")
    return _from_config(str(path)), path


def build(builder: Builder, name: str, batch: int, seq: int) -> tuple[nn.Module, Any]:
    try:
        with torch.device("meta"), limited_modules():
            built = builder(batch, seq)
    except Exception as error:
        raise SpmdError(f"cannot build {name}: {one_line(error)}") from error
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise SpmdError(f"{name}(batch, seq) must return a module and its inputs, not a {type(built).__name__}")
    return built


def _from_function(name: str) -> tuple[Builder, Path | None]:
    path, _, function = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(path.removesuffix(".py"))
        file = getattr(module, "__file__", None)
        return getattr(module, function), Path(file) if file else None
    except Exception as error:  # importing runs the user's code
        raise SpmdError(f"cannot load {name}: {one_line(error)}") from error


def _from_config(name: str) -> Builder:
    try:
        import transformers
    except ImportError:
        raise SpmdError("a Hugging Face model needs the transformers package") from None
    try:
        check_configuration(transformers.PreTrainedConfig.get_config_dict(name)[0])
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's errors and those of a config's checks share no other base
        raise SpmdError(f"cannot load the configuration of {name}: {one_line(error)}") from error
    config.use_cache = False

    def builder(batch: int, seq: int) -> tuple[nn.Module, Any]:
        named = getattr(transformers, (config.architectures or [""])[0], None)
        model = named._from_config(config) if named else transformers.AutoModelForCausalLM.from_config(config)
        return model.train(), _inputs(model, batch, seq)

    return builder


def _inputs(model: Any, batch: int, seq: int) -> dict[str, torch.Tensor]:
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        inputs = {"pixel_values": torch.empty(batch, getattr(model.config, "num_channels", 3), size, size)}
    elif model.main_input_name == "input_ids":
        inputs = {"input_ids": torch.empty(batch, seq, dtype=torch.int64)}
    else:
        raise SpmdError(f"it takes {model.main_input_name}; describe its inputs with module:function")
    if re.search("CausalLM|LMHead|MaskedLM|ConditionalGeneration", type(model).__name__):
        inputs["labels"] = torch.empty(batch, seq, dtype=torch.int64)
    return inputs
