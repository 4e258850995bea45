"""Fetches a model's weights from the Hugging Face hub, into the cache that `from_pretrained` uses."""

import contextlib
import re
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from spmd_compiler.api.checkpoints import explained
from spmd_compiler.api.tensor_files import USUAL_FILES, indexed_files
from spmd_compiler.base.errors import SpmdError


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text)) and not text.endswith((".safetensors", ".json", ".bin"))


def download(name: str) -> Path:
    """Returns the file, or the index of the files. Ranks that share a cache fetch each file once."""
    with explained(f"find {name}, as a folder or on the Hugging Face hub"):
        if not (first := next(filter(None, (_fetched(name, file) for file in USUAL_FILES)), None)):
            raise SpmdError(f"{name} is no folder, and no weights of that name are on the hub or in its cache")
        for file in indexed_files(first) if first.suffix == ".json" else ():
            hf_hub_download(name, str(file.relative_to(first.parent)))
        _fetched(name, "config.json")  # it has the block size of float8 weights
        return first


def _fetched(name: str, file: str) -> Path | None:
    with contextlib.suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(name, file))
    return None
