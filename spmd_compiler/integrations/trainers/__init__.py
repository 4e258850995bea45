"""`trainer`: Hugging Face's and TRL's trainers, partitioned.

A trainer's code is a program for one device. So every rank runs all of it as the only process, on the global batch, and
only the calls of a model and the optimizer's update are partitioned. Whatever a collator or a loss does across rows
then means what it does in one process.
"""

import functools

lazy import transformers

from spmd_compiler.base.errors import SpmdError
lazy from spmd_compiler.integrations.trainers import subclass


@functools.cache
def trainer[Trainer: type](cls: Trainer) -> Trainer:
    """A subclass of `transformers.Trainer`, or of a trainer built on it, that trains partitioned.

    It takes three more keywords. `mesh` is by default all ranks. `rules` are as for `distribute`, or a function that
    makes them from a model; by default the model is fully sharded. `options` are the backend's.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise SpmdError(f"trainer takes a class built on transformers.Trainer, as in trainer(SFTTrainer), not {cls!r}")
    return subclass.of(cls)
