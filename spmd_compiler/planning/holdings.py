"""Finds the modules and optimizers that a step uses, and lends it stand-ins that have shapes and no data."""

import collections
import contextlib
import dis
import functools
import inspect
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import substituted
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.strides import dense_strides

_INSTALLED = (sysconfig.get_path("stdlib"), torch.__path__[0])


class Holdings:
    def __init__(self, step: Any, inputs: Any) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lists: list[list] = []  # of parameters, as an optimizer or clipping takes them
        self._seen: set[tuple[int, Any]] = set()
        self._visit(step, "step", frozenset())
        self._visit(inputs, "inputs", frozenset())

    def root(self) -> nn.Module:
        """The one module with parameters, or a ModuleDict of them all by the names that the step has for them."""
        inner = {child for module in self.modules for child in module.modules() if child is not module}
        roots = {
            module: name for module, name in self.modules.items() if module not in inner and [*module.parameters()]
        }
        if len(roots) == 1:
            return next(iter(roots))
        if not roots or len(set(roots.values())) < len(roots):
            raise SpmdError("a step must name its modules, or get them as inputs; this one has none, or two of a name")
        return nn.ModuleDict({name: module for module, name in roots.items()})

    @contextlib.contextmanager
    def lent(self, root: nn.Module, mesh: DeviceMesh) -> Iterator[None]:
        """Within the block all hold stand-ins, and only for the parameters that `root` has now."""
        originals = list(root.parameters())

        def substitute(x: Tensor) -> Tensor:
            return stand_in(x, mesh) if isinstance(x, nn.Parameter) else torch.empty_like(x, device="cpu")

        def state(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return stand_in(x, mesh) if x.ndim else torch.ones_like(x, device="cpu")

        with substituted(root, substitute), contextlib.ExitStack() as stack:
            lent = dict(zip(originals, root.parameters(), strict=True))
            for each in self.lists:
                stack.callback(each.__setitem__, slice(None), each[:])
                each[:] = [lent[x] for x in each if x in lent]
            for optimizer in self.optimizers:
                stack.callback(setattr, optimizer, "state", optimizer.state)
                states = {
                    lent[p]: {k: state(x) for k, x in each.items()} for p, each in optimizer.state.items() if p in lent
                }
                optimizer.state = collections.defaultdict(dict, states)
            yield

    def _visit(self, value: Any, name: str, words: frozenset[str]) -> None:
        """Of an object, only the attributes count that are among the `words` of the code which has it."""
        if isinstance(value, Tensor | str | int | float | type) or (id(value), words) in self._seen:
            return
        self._seen.add((id(value), words))
        parts: Iterable[tuple[str, Any]] = ()
        match value:
            case nn.Module():
                self.modules.setdefault(getattr(value, "_orig_mod", value), name)
            case torch.optim.Optimizer() if value not in self.optimizers:
                self.optimizers.append(value)
                parts = [(name, group["params"]) for group in value.param_groups]
            case list([nn.Parameter(), *_]) if not any(value is each for each in self.lists):
                self.lists.append(value)
            case list() | tuple():
                parts = [(f"{name}_{index}", each) for index, each in enumerate(value)]
            case dict():
                parts = [(str(key), each) for key, each in value.items()]
            case functools.partial():
                parts = [(name, value.func), (name, value.args), *value.keywords.items()]
                words = _words(inspect.unwrap(value.func))
            case types.MethodType():
                parts, words = [(name, value.__func__), (name, value.__self__)], _words(value.__func__)
            case types.FunctionType() if hasattr(value, "__wrapped__"):
                parts = [(name, value.__wrapped__)]
            case types.FunctionType() if not value.__code__.co_filename.startswith(_INSTALLED):
                words = _words(value)
                parts = [(key, value.__globals__.get(key)) for key in sorted(_globals_of(value.__code__))]
                parts += inspect.getclosurevars(value).nonlocals.items()
            case types.FunctionType() | types.ModuleType() | torch.optim.Optimizer():
                pass
            case _:
                found = [(key, inspect.getattr_static(value, key, None)) for key in sorted({*words, "__call__"})]
                parts = [(key, types.MethodType(x, value) if inspect.isfunction(x) else x) for key, x in found]
        for key, part in parts:
            self._visit(part, key, words)


def _words(function: Any) -> frozenset[str]:
    def of(code: types.CodeType) -> set[str]:
        return set(code.co_names).union(*(of(each) for each in code.co_consts if isinstance(each, types.CodeType)))

    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset(of(code) if code and not code.co_filename.startswith(_INSTALLED) else ())


def _globals_of(code: types.CodeType) -> set[str]:
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}.union(*inner)


def stand_in(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """A replicated DTensor on a mesh that this rank is not in. Such a rank holds nothing, and computes nothing."""
    meta = TensorMeta(x.shape, dense_strides(x.shape, tuple(range(x.ndim))), x.dtype)
    spec = DTensorSpec(mesh, Placed.replicated(mesh).placements, meta)
    return DTensor(torch.empty(0, dtype=x.dtype, device="cpu"), spec, requires_grad=False)
