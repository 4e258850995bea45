"""Traces a module's training step on fake tensors, without Dynamo or a process group, for `plan`."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from spmd_compiler.base.errors import LIBRARIES
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.ir.program import LAYER, NAME, PARAMETER, REPEATS, UPDATED_LIKE
from spmd_compiler.planning.layers import Layers, folded
from spmd_compiler.sharding import ops

aten = torch.ops.aten


@dataclasses.dataclass
class TrainingStep:
    """Forward, backward, clipping and AdamW.

    The graph takes the parameters, the inputs, two moments for each trained parameter, and the buffers. It returns the
    loss, the gradients, and the new value of each trained parameter and its moments.
    """

    module: fx.GraphModule
    fake_mode: FakeTensorMode
    layers: Layers
    parameters: list[str]
    trained: list[str]
    inputs: dict[str, torch.Size]


def trace_step(
    module: nn.Module,
    args: tuple,
    kwargs: Mapping[str, Any],
    layers: Layers,
    autocast: torch.dtype | None,
    for_gpu: bool,
) -> TrainingStep:
    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    leaves, structure = pytree.tree_flatten_with_path((args, dict(kwargs)))
    given = {_input_name(path): x for path, x in leaves if isinstance(x, Tensor)}
    with folded(module, layers), torch.device("cpu"), contextlib.ExitStack() as stack:
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        trained = [name for name, x in parameters.items() if x.requires_grad]
        origins = _Origins(module, layers, stack)

        def step(*flat: Tensor) -> list[Tensor]:
            values = iter(flat)
            weights = {name: next(values) for name in parameters}
            inputs = pytree.tree_unflatten([next(values) if isinstance(x, Tensor) else x for _, x in leaves], structure)
            moments = {name: (next(values), next(values)) for name in trained}
            with origins, _GpuAttention() if for_gpu else contextlib.nullcontext():
                with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                    state = weights | {name: next(values) for name in buffers}
                    loss = _loss(torch.func.functional_call(module, state, *inputs))
                origins.check_calls()
                return [loss.detach(), *_update(loss, {name: weights[name] for name in trained}, moments, origins)]

        examples = [*parameters.values(), *given.values(), *(parameters[n] for n in trained for _ in range(2))]
        stack.enter_context(
            torch.compiler._compile_session_context()
        )  # models take the branches that they take compiled
        with fake_mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta(), torch.enable_grad():
            fakes = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in (*examples, *buffers.values())]
            for fake, x in zip(fakes, parameters.values(), strict=False):
                fake.requires_grad_(x.requires_grad)
            graph = make_fx(step)(*fakes)
            with torch.no_grad():
                functional = dispatch_functionalize(fx.Interpreter(graph).run)
                graph = make_fx(functional, decompositions())(*[x.detach() for x in fakes])

    placeholders = graph.graph.find_nodes(op="placeholder")
    notes: list[dict] = [{NAME: name, PARAMETER: True, LAYER: origins.layer_of(name)} for name in parameters]
    notes += [{NAME: name} for name in given]
    notes += [{UPDATED_LIKE: name, LAYER: origins.layer_of(name)} for name in trained for _ in range(2)]
    for node, note in zip(placeholders, notes, strict=False):
        node.meta |= note
    for node in list(graph.graph.nodes):
        if layer := node.meta.setdefault(LAYER, node.meta.get("custom", {}).get(LAYER)):
            node.meta[REPEATS] = len(layers[layer])
        if node.target is aten.copy_.default:  # running statistics, which cost nothing worth planning for
            node.replace_all_uses_with(node.args[1])
            graph.graph.erase_node(node)
    graph.graph.eliminate_dead_code()
    return TrainingStep(graph, fake_mode, layers, list(parameters), trained, {n: x.shape for n, x in given.items()})


def _input_name(path: tuple) -> str:
    return ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path[1:])


def _loss(output: Any) -> Tensor:
    """Without a loss of its own, a model is planned as if the mean of its first result were one."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    first = next(x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
    return first.float().square().mean() if first.ndim else first


def _update(loss: Tensor, weights: dict[str, Tensor], moments: dict[str, tuple], origins: _Origins) -> list[Tensor]:
    """The hyperparameters do not matter."""
    if not weights:
        return []
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    gradients, norms, updated = dict(zip(weights, found, strict=True)), [], []
    with torch.no_grad():
        for name, gradient in gradients.items():
            origins.turn_to_update(name)
            norms.append(gradient.float().square().sum())
        origins.turn_to_update("")
        scale = (torch.stack(norms).sum().sqrt() + 1e-6).reciprocal().clamp(max=1)
        for name, gradient in gradients.items():
            origins.turn_to_update(name)
            clipped, (first, second) = gradient * scale, moments[name]
            first, second = first * 0.9 + clipped, second * 0.99 + clipped * clipped
            updated += [weights[name] - first / second.sqrt(), first, second]
    return [*found, *updated]


class _Origins(TorchDispatchMode):
    """Notes on each op its layer and its source line. An op of the backward pass gets those of its forward op."""

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module, layers: Layers, hooks: contextlib.ExitStack) -> None:
        super().__init__()
        self.layers, self.entered = layers, list[str]()
        self.layer: str | None = None
        self.in_update = False
        self.by_sequence_number: dict[int, dict] = {}
        for name in layers:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args, name=name: self._enter(name, args)))
            hooks.enter_context(layer.register_forward_hook(lambda _, args, output: self._leave(args, output)))

    def layer_of(self, parameter: str) -> str | None:
        return next((name for name in self.layers if parameter.startswith(f"{name}.")), None)

    def turn_to_update(self, parameter: str) -> None:
        self.layer, self.in_update = self.layer_of(parameter), True

    def check_calls(self) -> None:
        if any(len(names) > 1 and self.entered.count(name) != 1 for name, names in self.layers.items()):
            raise ValueError("a layer that stands for others must be called once")

    def _enter(self, name: str, args: tuple) -> tuple:
        self.layer = name
        self.entered.append(name)
        return (ops.seam(args[0]), *args[1:]) if len(self.layers[name]) > 1 else args

    def _leave(self, args: tuple, output: Any) -> Any:
        if len(self.layers[self.layer or ""]) > 1:
            result, *others = output if isinstance(output, tuple) else (output,)
            if (result.shape, result.dtype) != (args[0].shape, args[0].dtype):
                raise ValueError("a layer that stands for others must be able to feed itself")
            output = (ops.seam(result), *others) if isinstance(output, tuple) else ops.seam(result)
        self.layer = None
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if node := torch._C._current_autograd_node():
            meta = self.by_sequence_number.get(node._sequence_nr(), {}) | {"autograd_backward": True}
        else:
            meta = {"custom": {LAYER: self.layer}, "autograd_backward": self.in_update}
            meta["stack_trace"] = 'File "optimizer", line 1' if self.in_update else _users_frame()
            self.by_sequence_number.setdefault(torch.autograd._get_sequence_nr() - 1, meta)
        with mock.patch.object(fx.traceback, "current_meta", meta):
            return op(*args, **(kwargs or {}))


def _users_frame() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


class _GpuAttention(torch.overrides.TorchFunctionMode):
    """Puts in the kernel that a GPU would run, which cannot be cut in all the ways that the CPU's can."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (_gpu_attention if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))


def _gpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    if query.ndim != 4 or dropout_p:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    q, k, v = (x.to(dtype) for x in (query, key, value))
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]
    bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype is torch.bool else attn_mask
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)) if kwargs.get("enable_gqa") else (k, v)
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias.to(dtype).expand(*q.shape[:3], k.shape[2]), True)[
        0
    ]
