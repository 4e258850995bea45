"""`save` and `load`.

A checkpoint has the shared tensors under keys such as `model.weight`, and these objects beside them:

    #ranks            the number of ranks that saved it
    #rank 3           that rank's random state, and the key of each part's state
    #state <digest>   a part's description and the rest of its state. Ranks with equal states have the same key.
"""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd_compiler.api import checkpoints, pickling
from spmd_compiler.api.checkpoints import Checkpoint, explained
from spmd_compiler.api.job import Job
from spmd_compiler.api.parts import Part, ValuePart, as_parts
from spmd_compiler.api.tensors import as_bytes
from spmd_compiler.base.errors import SpmdError


def save(folder: str | os.PathLike, /, **parts: Any) -> None:
    """Replaces the checkpoint in `folder` by one of `parts` and the random state, or else leaves it whole.

    A part is a module, an optimizer, anything else with a `state_dict`, or a plain value. Every rank calls this.
    """
    path = Path(folder).expanduser()
    job = Job("save", f"save to {path}")
    with explained(job.action):
        with job.together():
            entries = _entries(as_parts(parts), job)
        job.agree(_tensor_facts(entries) | {"the parts": str(sorted(parts))})
        _require_equal_copies(entries, job)
        with job.together():
            name = checkpoints.begin(path).name if job.rank == 0 else None
        shards = path / job.gather(name)[0]
        try:
            checkpoints.write(shards, entries)
            with job.together():
                if job.rank == 0:
                    checkpoints.commit(shards)
        finally:
            if job.rank == 0:
                checkpoints.sweep(path)
        job.agree({})  # so that no rank finds the folder in the middle of the sweep


def load(folder: str | os.PathLike, /, **parts: Any) -> dict[str, Any]:
    """Restores `parts` and the random state from what `save` wrote, or else leaves all as it was.

    The layouts and the number of ranks may have changed. Returns the parts that are plain values, by name.
    """
    path = Path(folder).expanduser()
    job = Job("load", f"load {path}")
    with explained(job.action):
        with job.together():
            checkpoint = Checkpoint(path)
            records = _records(checkpoint, job)
            states = {part: _read(checkpoint, records, part) for part in as_parts(parts)}
        job.agree({"the checkpoint": str(checkpoint.shards), "the parts": str(sorted(parts))})
        _restore_all_or_none(states, job)
        if job.rank in records:
            _set_random_state(records[job.rank]["random"])
    return {part.name: part.thing for part in states if isinstance(part, ValuePart)}


def _entries(parts: list[Part], job: Job) -> dict[str, Any]:
    if not parts:
        raise SpmdError("name what to save, as in save(folder, model=model, optimizer=optimizer)")
    entries: dict[str, Any] = {}
    record: dict[str, Any] = {"random": _random_state(), "parts": {}}
    for part in parts:
        with explained(f"save {part.name}"):
            state = part.state()
            shared = {key: x for key, x in part.tensors(state).items() if part.is_shared(key, x)}
            data = pickling.dumps(part.name, (part.description(), state), shared)
        key = record["parts"][part.name] = f"#state {_digest(data)}"
        entries |= {key: data} | {name: x.detach() for name, x in shared.items()}
    return entries | {"#ranks": job.size, f"#rank {job.rank}": pickling.dumps("the random state", record, {})}


def _tensor_facts(entries: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} of {x.dtype}{list(x.shape)} placed as {getattr(x, 'placements', 'a plain tensor')}"
        for key, x in entries.items()
        if isinstance(x, Tensor)
    }


def _require_equal_copies(entries: Mapping[str, Any], job: Job) -> None:
    """Slices of a mesh each have a DTensor of their own under one key, and only one of them is written."""
    digests = {
        (key, tuple(place)): _digest(as_bytes(x.to_local()).cpu().numpy())
        for key, x in entries.items()
        if isinstance(x, DTensor) and x.device_mesh.size() < job.size and (place := x.device_mesh.get_coordinate())
    }
    first: dict[tuple, str] = {}
    for each in job.gather(digests):
        for shard, digest in each.items():
            if first.setdefault(shard, digest) != digest:
                raise SpmdError(f"{shard[0]} differs between the slices of the mesh, and a checkpoint holds only one")


def _records(checkpoint: Checkpoint, job: Job) -> dict[int, Any]:
    """This rank's own record. On another number of ranks, all of them."""
    if not checkpoint.shards:
        raise SpmdError(f"save did not write {checkpoint.folder}. Read it with distribute(weights=...).")
    count = checkpoint.read_objects(["#ranks"])[0]
    ranks = [job.rank] if count == job.size else range(count)
    pickles = checkpoint.read_objects([f"#rank {rank}" for rank in ranks])
    return {rank: pickling.loads(data, dict[str, Any]().__getitem__) for rank, data in zip(ranks, pickles, strict=True)}


def _read(checkpoint: Checkpoint, records: Mapping[int, Any], part: Part) -> Any:
    """The part's stored state, in new tensors."""
    saved = [record["parts"] for record in records.values()]
    if part.name not in saved[0]:
        raise SpmdError(f"the checkpoint in {checkpoint.folder} has no {part.name}, only {', '.join(saved[0])}")
    if len({each[part.name] for each in saved}) > 1:
        raise SpmdError(
            f"{part.name} differed between the {len(saved)} ranks that saved it, so it cannot be loaded on another "
            "number of ranks. Leave it out."
        )
    (data,) = checkpoint.read_objects([saved[0][part.name]])
    description, _ = pickling.loads(data, checkpoint.tensors.__getitem__)
    part.check(description)

    present = part.tensors(part.state())
    targets: dict[str, Tensor] = {}

    def target(key: str) -> Tensor:
        if key not in targets:
            targets[key] = part.target(key, checkpoint.tensors[key], present.get(key))
        return targets[key]

    _, state = pickling.loads(data, target)
    checkpoint.read(targets)
    part.check_state(state)
    return state


def _restore_all_or_none(states: Mapping[Part, Any], job: Job) -> None:
    """The parts that cannot fail go last, and so need no backup. That saves a copy of the weights."""
    fallible = [part for part in states if part.can_fail()]
    with contextlib.ExitStack() as undo:
        with job.together():
            for part in fallible:
                undo.callback(_restore_quietly, part, part.backup())
                part.restore(states[part])
        undo.pop_all()
    with job.together():
        for part, state in states.items():
            if part not in fallible:
                part.restore(state)


def _restore_quietly(part: Part, state: Any) -> None:
    with contextlib.suppress(Exception):  # the error that led here is the one to report
        part.restore(state)


def _digest(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    states = _random_state()
    try:
        yield
    finally:
        _set_random_state(states)


def _generators() -> dict[str, Any]:
    """Torch's default generators, by device type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"cpu": torch} | ({accelerator.type: torch.get_device_module(accelerator)} if accelerator else {})


def _random_state() -> dict[str, Any]:
    states = {device_type: owner.get_rng_state() for device_type, owner in _generators().items()}
    return states | {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def _set_random_state(states: Mapping[str, Any]) -> None:
    for device_type, owner in _generators().items():
        if device_type in states:
            owner.set_rng_state(states[device_type])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
