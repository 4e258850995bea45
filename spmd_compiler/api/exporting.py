"""`export`."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
lazy import peft

from spmd_compiler.api.checkpoints import explained, flush
from spmd_compiler.api.job import Job
from spmd_compiler.api.tensor_files import SINGLE
from spmd_compiler.api.tensor_stream import TensorStream
from spmd_compiler.api.tensors import whole
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import is_hugging_face, names_by_tensor, substituted, uncompiled
from spmd_compiler.sharding.stages import whole_mesh
lazy from spmd_compiler.api import conversions

# What `save_pretrained` leaves of a model that it has split. Beside a single file it would be ambiguous.
_SPLIT = re.compile(r"model\.safetensors\.index\.json|model-\d+-of-\d+\.safetensors")


def export(model: nn.Module, folder: str | os.PathLike) -> None:
    """Writes what `from_pretrained` reads: the model with its configuration, or only its adapters if it has any.

    Every rank calls this. One tensor at a time is whole, and the first rank writes it. A failure leaves the old files.
    """
    path, model = Path(folder).expanduser(), getattr(model, "_orig_mod", model)
    job = Job("export", f"export to {path}")
    with explained(job.action), torch.no_grad(), contextlib.ExitStack() as stack:
        with job.together():
            state = _state_of(model, job)
            staging = Path(stack.enter_context(_staging_in(path))) if job.rank == 0 else None
        job.agree({name: f"{x.dtype}{list(x.shape)} {getattr(x, 'placements', '')}" for name, x in state.items()})
        if has_adapters(model):
            with whole_adapters(model), job.together():
                if staging:
                    model.save_pretrained(staging)
        else:
            _write_model(model, state, staging, job)
        with job.together():
            if staging:
                _publish(staging, path)
            stack.close()


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


@contextlib.contextmanager
def whole_adapters(model: Any) -> Iterator[dict[Tensor, Tensor]]:
    """Within the block, all that peft saves and loads is plain. The rest of the model has no data."""
    names = names_by_tensor(model)
    blanks = {x: _blank(x) for x in names}
    originals = {id(blank): x for x, blank in blanks.items()}
    state = {name: blanks[x] for x, aliases in names.items() for name in aliases}
    with substituted(model, blanks.__getitem__):
        saved = [peft.get_peft_model_state_dict(model, state, adapter) for adapter in model.peft_config]
    chosen = {originals[id(x)] for each in saved for x in each.values() if id(x) in originals}
    wholes = {x: whole(x.detach()).clone() for x in names if x in chosen or x.requires_grad or type(x) is Tensor}
    with substituted(model, (blanks | wholes).__getitem__):
        yield wholes


def _state_of(model: nn.Module, job: Job) -> dict[str, Tensor]:
    state = {uncompiled(name): x for name, x in model.state_dict(keep_vars=True).items()}
    for name, x in state.items():
        if not isinstance(x, Tensor):
            raise SpmdError(f"{name} is no tensor, so safetensors cannot hold it. Use save.")
        if x.is_meta:
            raise SpmdError(f"{name} is on the meta device. Call distribute first.")
        if isinstance(x, DTensor) and job.rank == 0 and whole_mesh(x.device_mesh).get_coordinate() is None:
            raise SpmdError(f"{name} is on a mesh without the first rank, which writes the files")
    return {name: state[name] for name in _stored_names(model, state)}


def _stored_names(model: Any, state: dict[str, Tensor]) -> list[str]:
    """A tied tensor is stored once, if whoever loads it will tie it again."""
    if not is_hugging_face(model):
        return list({id(x): name for name, x in reversed(state.items())}.values())[::-1]
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    repeated = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    return [name for name in state if name not in {*repeated, *(model._keys_to_ignore_on_save or ())}]


def _write_model(model: Any, state: dict[str, Tensor], staging: Path | None, job: Job) -> None:
    with job.together():
        blanks = {name: _blank(x) for name, x in state.items()}
        groups: list[Any] = [([name], dict) for name in state]
        if is_hugging_face(model):
            blanks, groups = conversions.stored_form(model, blanks)
            if staging:
                model.save_pretrained(staging, state_dict={})
        stream = TensorStream(staging / SINGLE, blanks) if staging else None
    for names, convert in groups:
        wholes = {name: whole(state[name].detach()) for name in names}
        with job.together():
            if stream:
                stream.write(convert(wholes))
        del wholes
    with job.together():
        if stream:
            stream.finish()


def _blank(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _staging_in(folder: Path) -> tempfile.TemporaryDirectory:
    """On the same file system, so that its files can be renamed into place."""
    folder.mkdir(parents=True, exist_ok=True)
    for killed in folder.glob(".exporting-*"):
        shutil.rmtree(killed, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder)


def _publish(staging: Path, folder: Path) -> None:
    files = [file for file in sorted(staging.rglob("*")) if file.is_file()]
    for file in files:
        flush(file)
    for file in files:
        target = folder / file.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        if not (file.name == "README.md" and target.exists()):  # peft's blank card must not replace the user's
            file.replace(target)
    for old in list(folder.iterdir()) if staging / SINGLE in files else ():
        if _SPLIT.fullmatch(old.name):
            old.unlink()
    flush(folder)
