"""Pickles a state without the tensors that all ranks share, which the checkpoint holds by key.

The bytes name no class of this package, and equal states give equal bytes, so that they are stored once for all ranks.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from spmd_compiler.base.errors import SpmdError


def dumps(name: str, state: Any, shared: Mapping[str, Tensor]) -> bytes:
    keys = {id(x): key for key, x in shared.items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> str | tuple[str, bytes] | None:
            if id(x) in keys:
                return keys[id(x)]
            if isinstance(x, DTensor | nn.Module | Optimizer):
                raise SpmdError(f"cannot save the {type(x).__name__} inside {name}. Pass it under a name of its own.")
            if isinstance(x, Tensor) and x.layout == torch.strided:
                return x.device.type, safetensors.torch.save({"values": x.detach().cpu().contiguous()})
            return None

    stream = io.BytesIO()
    Pickler(stream, protocol=5).dump(state)
    return stream.getvalue()


def loads(data: bytes, shared: Callable[[str], Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: str | tuple[str, bytes]) -> Tensor:
            if isinstance(reference, str):
                return shared(reference)
            device_type, values = reference
            x = safetensors.torch.load(values)["values"]
            return x.to(device_type) if torch.get_device_module(device_type).is_available() else x

    return Unpickler(io.BytesIO(data)).load()
