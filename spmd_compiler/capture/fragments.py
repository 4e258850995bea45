"""The code that Dynamo leaves to eager: around a graph break, or a whole function if the break is in a loop.

Stock DTensor could refuse those ops or get them wrong. So for the length of a compiled call, each is compiled alone.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch._dynamo import trace_rules
from torch._guards import CompileContext
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from spmd_compiler.capture.whole_ops import read_whole, rebind, run_whole

_READ_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__", "is_nonzero"}
_NEED_NO_PLAN = {
    *("__get__", "__set__", "__delete__", "__len__", "__hash__", "__repr__", "__format__", "__dir__"),
    *("__deepcopy__", "__reduce_ex__", "size", "stride", "dim", "numel", "nelement", "ndimension", "element_size"),
    *("storage_offset", "untyped_storage", "data_ptr", "get_device", "_is_view", "requires_grad_", "detach", "grad"),
    *("backward", "retain_grad", "register_hook", "register_post_accumulate_grad_hook", "record_stream"),
}
_SET_DATA = torch.Tensor.data.__set__
_DTENSOR_ITSELF = torch.distributed.__path__[0]

_numbers = itertools.count()
_stock_checkpoint = torch.compiler.disable(checkpoint.__wrapped__)


class Fragments:
    """A context that is entered on every call of a compiled function."""

    def __init__(self, backend: Callable[..., Any], is_ours: Callable[[Any], bool]) -> None:
        self.backend, self.is_ours = backend, is_ours
        self.depth, self.lock, self.thread = 0, threading.Lock(), threading.local()
        self.compiled: dict[Any, Callable[..., Any]] = {}

        def torch_function(cls: type, func: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return self._dispatch(sys._getframe(1), func, args, kwargs or {})

        self.stock = DTensor.__torch_function__
        self.torch_function: Any = classmethod(torch_function)
        for own in (
            torch_function,
            self._dispatch,
            self._is_fragment,
            self._run,
            self.__enter__,
            self.__exit__,
            self.checkpoint,
            is_ours,
        ):
            torch._dynamo.eval_frame.skip_code(own.__code__)

    def __enter__(self) -> None:
        self.thread.depth = getattr(self.thread, "depth", 0) + 1
        with self.lock:
            self.depth += 1
            DTensor.__torch_function__ = self.torch_function

    def __exit__(self, *_: Any) -> None:
        self.thread.depth -= 1
        with self.lock:
            self.depth -= 1
            if not self.depth:
                DTensor.__torch_function__ = self.stock

    def checkpoint(self, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint that could not be traced turns Dynamo off. Its function gets it back, also when it is rerun."""
        callback = get_eval_frame_callback()

        def compiled(*args: Any, **kwargs: Any) -> Any:
            with self, torch._C._EnableTorchFunction():  # a `backward()` among the fragments has turned it off
                before = set_eval_frame(callback)
                try:
                    return function(*args, **kwargs)
                finally:
                    set_eval_frame(before)

        if not (function is not None and self.is_ours(callback)):
            return _stock_checkpoint(function, *args, **kwargs)
        torch._dynamo.eval_frame.skip_code(compiled.__code__)
        return _stock_checkpoint(compiled, *args, **kwargs)

    def set_(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self._dispatch(sys._getframe(2), stock, args, kwargs)

    def _dispatch(self, caller: types.FrameType, func: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(func, "__name__", "")
        rebinds = func == _SET_DATA or (name == "set_" and len(args) == 2 and isinstance(args[1], torch.Tensor))
        needs_no_plan = name in _NEED_NO_PLAN or (name.startswith("is_") and name not in _READ_VALUES)
        if (needs_no_plan and not rebinds) or not self._is_fragment(caller):
            return func(*args, **kwargs)
        if rebinds:
            rebind(*args)
            return args[0] if name == "set_" else None
        if name in _READ_VALUES:
            return read_whole(func, args, kwargs)
        if name == "__iter__":
            return iter(self._run((func, caller.f_code, caller.f_lasti), torch.unbind, args, kwargs))
        if getattr(self.thread, "busy", False):
            return run_whole(func, args, kwargs)
        return self._run((func, caller.f_code, caller.f_lasti), func, args, kwargs)

    def _is_fragment(self, caller: types.FrameType) -> bool:
        """Not on other threads, under other backends, or in the work of DTensor, FSDP and the compiler themselves."""
        if not getattr(self.thread, "depth", 0) or caller.f_code.co_filename.startswith(_DTENSOR_ITSELF):
            return False
        callback = get_eval_frame_callback()
        return self.is_ours(callback) if callback else CompileContext.try_get() is None

    def _run(self, site: Any, func: Any, args: tuple, kwargs: dict) -> Any:
        if site not in self.compiled:
            self.compiled[site] = _compile(fresh_caller(), self.backend)
        self.thread.busy = True
        try:
            with torch._C._EnableTorchFunction():
                return self.compiled[site](func, *args, **kwargs)
        finally:
            self.thread.busy = False


@torch.compiler.disable
def _compile(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=backend)


@torch.compiler.disable
def fresh_caller(name: str = "call") -> Callable[..., Any]:
    """Calls its first argument."""

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = name
    return with_own_cache(call)


def with_own_cache(function: Any) -> Callable[..., Any]:
    """A copy with new code, and so with a cache and a recompile budget of its own."""
    name = f"{function.__name__}#{next(_numbers)}"  # Dynamo remembers by name which sizes have changed
    code = function.__code__.replace(co_name=name)
    copy = types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def expect_changes(x: torch.Tensor, dims: Iterable[int]) -> None:
    """As `maybe_mark_dynamic`, which would also go through a DTensor's parts, for each of its dims."""
    x._dynamo_weak_dynamic_indices = set(dims)


def with_recompile_limit(limit: int) -> contextlib.AbstractContextManager:
    return torch._dynamo.config.patch(recompile_limit=limit)


def trace_from_own_frame(compiled: Any) -> None:
    """Once any backend has had to leave a `forward` to eager, Dynamo does so for all. Inlined, it is traced again."""
    module, forward = compiled._orig_mod, compiled._orig_mod.forward
    has_hooks = module._forward_pre_hooks or module._forward_hooks  # FSDP's must run outside the graph
    if isinstance(forward, types.MethodType) and not has_hooks and not trace_rules.check(forward):
        caller = compiled.dynamo_ctx(_caller_named_like(inspect.unwrap(forward).__code__))
        compiled.forward = functools.wraps(compiled.forward)(functools.partial(caller, module))


@functools.cache  # so that layers of one class share their graphs
def _caller_named_like(code: types.CodeType) -> Callable[..., Any]:
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    named = call.__code__.replace(
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )
    return types.FunctionType(named, call.__globals__)
