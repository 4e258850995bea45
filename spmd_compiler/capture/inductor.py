"""Compiles a local graph with Inductor."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import fx
from torch._dynamo.utils import count_calls
from torch._functorch._aot_autograd.aot_autograd_result import BundledOutputCodeLoadable
from torch._guards import TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.choices import create_inductor_choices
from torch._inductor.cudagraph_utils import BoxedDeviceIndex
from torch._inductor.utils import BoxedBool, align_inputs_from_check_idxs
from torch._inductor.virtualized import V

from spmd_compiler.base.options import OWN_OPTIONS, Options
from spmd_compiler.capture.codegen import KeepingOverlap, compute_scalars_once
from spmd_compiler.runtime import progress
from spmd_compiler.runtime.driver import Boxed
from spmd_compiler.runtime.executable import SLIGHT

DEFAULTS = {
    # Our schedule is the same on every rank. These would reorder by local sizes, which are not.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "reorder_for_compute_comm_overlap": False,
    "inductor_choices_class": KeepingOverlap,
    "size_asserts": False,  # the boundary has checked the inputs' strides
    "alignment_asserts": False,
}


@dataclasses.dataclass
class SharedState:
    """What CUDA graphs need forward and backward to have in common."""

    cudagraphs: BoxedBool | None = None
    device: BoxedDeviceIndex = dataclasses.field(default_factory=lambda: BoxedDeviceIndex(None))


def parse_options(given: Mapping[str, Any], mode: str | None, device_type: str, use_inductor: bool) -> Options:
    """Any of Inductor's own options may stand beside ours."""
    options = Options.parse(given, device_type, torch._inductor.list_options() if given.keys() - OWN_OPTIONS else ())
    settings = torch._inductor.list_mode_options(mode or "default")
    settings = settings | {name: value for name, value in given.items() if name not in OWN_OPTIONS}
    draws_as_eager = (use_inductor and settings.get("fallback_random")) or config.fallback_random
    cudagraphs = use_inductor and settings.get("triton.cudagraphs", config.triton.cudagraphs)
    return dataclasses.replace(
        options, inductor=settings if use_inductor else None, draws_as_eager=draws_as_eager, cudagraphs=cudagraphs
    )


def configured(options: Options) -> contextlib.AbstractContextManager:
    return config.patch(DEFAULTS | dict(options.inductor or {}))


@dataclasses.dataclass
class Interpreted:
    """The code of a piece that calls only ops, in a form that can be stored."""

    source: str

    @staticmethod
    def of(module: fx.GraphModule) -> Interpreted | None:
        has_constants = any(node.op == "get_attr" for node in module.graph.nodes)
        return None if has_constants else Interpreted(module.graph.python_code("self").src)

    def __reduce__(self) -> Any:
        return Interpreted, (self.source,)

    def __post_init__(self) -> None:
        scope = {name: each.obj for name, each in fx.graph._custom_builtins.items()}
        exec(self.source, scope)
        self.forward = scope["forward"]

    def __call__(self, args: list[Any]) -> Any:
        return self.forward(None, *args)


def compile_pieces(
    modules: list[fx.GraphModule], static: list[int], device: torch.device, phase: str, shared: SharedState
) -> list[Any]:
    """Each rank begins with other pieces, and so finds in the cache what its neighbours have compiled meanwhile."""
    compiled: dict[int, Any] = {i: Interpreted.of(each) for i, each in enumerate(modules) if each.meta.get(SLIGHT)}
    by_size = sorted(
        (i for i in range(len(modules)) if not compiled.get(i)), key=lambda index: -len(modules[index].graph.nodes)
    )
    ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())), len(modules))
    own = by_size[dist.get_rank() % ranks :: ranks]
    for index in dict.fromkeys([*own, *reversed(by_size)]):
        progress.note(f"kernels for piece {len(compiled) + 1} of {len(modules)} ({phase})")
        compiled[index] = _compile(modules[index], static, device, phase, shared)
    return [compiled[index] for index in range(len(modules))]


def storable(compiled: Any) -> Any:
    if isinstance(compiled, Interpreted):
        return compiled
    stored = BundledOutputCodeLoadable(compiled)
    stored.pre_save()
    return stored


def restored(stored: Any, phase: str) -> Any:
    if isinstance(stored, Interpreted):
        return stored
    with mock.patch.object(TracingContext.get(), "output_strides", None):
        return stored.post_compile(
            stored.load([]), {"cudagraphs": BoxedBool(False), "is_backward": phase == "backward"}
        )


def below_autograd(kernel: Boxed) -> Boxed:
    def run(args: list[Any]) -> Any:
        # AOTAutograd keeps the books. The autograd kernels of collectives are written in Python, and slow.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return kernel(args)

    return run


def _compile(module: fx.GraphModule, static: list[int], device: torch.device, phase: str, shared: SharedState) -> Any:
    context = TracingContext.get()
    if shared.cudagraphs is None:
        shared.cudagraphs = BoxedBool(config.triton.cudagraphs)
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    with (
        V.set_fake_mode(context.fake_mode),
        V.set_choices_handler(create_inductor_choices(config.inductor_choices_class)),
        torch.no_grad(),
        # AOTAutograd's notes on static inputs, donated buffers and strides are about the global graph.
        mock.patch.object(context, "fw_metadata", None),
        TracingContext.report_output_strides(),
    ):
        module = compile_fx._recursive_joint_graph_passes(module, input_device=device)
        if device.type == "cpu":
            compute_scalars_once(module.graph)
            module.recompile()
        output = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = [i for i, x in enumerate(output.args[0]) if isinstance(x, fx.Node)]
        compile_fx._recursive_record_user_visible_output_idxs(module)
        # Inductor checks the alignment of all inputs but static ones, and only CUDA graphs gain from those.
        static = static if shared.cudagraphs else []
        # Bundling turns off Inductor's own cache, through which ranks share pieces. Only a graph with no op needs it.
        with torch._functorch.config.patch(bundled_autograd_cache=not count_calls(module.graph)):
            compiled = compile_fx.compile_fx_inner(
                module,
                examples,
                static_input_idxs=static,
                cudagraphs=shared.cudagraphs,
                boxed_forward_device_index=shared.device,
                is_backward=phase == "backward",
                is_inference=phase == "inference",
            )
    if static:
        run, written = compiled.current_callable, compiled.mutated_input_idxs
        compiled.current_callable = align_inputs_from_check_idxs(run, static, written)
    return compiled
