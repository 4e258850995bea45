"""Compiles a local graph with Inductor."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._guards import TracingContext
from torch._inductor import compile_fx, config, inductor_prims
from torch._inductor.cudagraph_utils import BoxedDeviceIndex
from torch._inductor.decomposition import select_decomp_table  # noqa: F401
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V

from spmd_compiler.base.options import Options
from spmd_compiler.compiler import LocalProgram
from spmd_compiler.ir.program import PARAMETER, is_tensor

DEFAULTS = {
    # Our schedule is the same on every rank. These would reorder by local sizes, which are not.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "reorder_for_compute_comm_overlap": False,
    "size_asserts": False,  # the boundary has checked the inputs' strides
    "alignment_asserts": False,
}


@dataclasses.dataclass
class SharedState:
    """What CUDA graphs need forward and backward to have in common."""

    cudagraphs: BoxedBool | None = None
    device: BoxedDeviceIndex = dataclasses.field(default_factory=lambda: BoxedDeviceIndex(None))


def configured(options: Options) -> contextlib.AbstractContextManager:
    return config.patch(DEFAULTS | dict(options.inductor or {}))


def compile_local(local: LocalProgram, phase: str, shared: SharedState) -> Callable[[list[Any]], Any]:
    context = TracingContext.get()
    if shared.cudagraphs is None:
        shared.cudagraphs = BoxedBool(config.triton.cudagraphs)
    # CUDA graphs work in place on these, which they must for whatever a step writes to.
    static = [
        i for i, node in enumerate(local.placeholders) if node.meta.get(PARAMETER) or i in local.signature.written
    ]
    with (
        V.set_fake_mode(context.fake_mode),
        torch.no_grad(),
        # AOTAutograd's notes on static inputs, donated buffers and strides are about the global graph.
        mock.patch.object(context, "fw_metadata", None),
        TracingContext.report_output_strides(),
    ):
        device = torch.device(local.program.mesh.device_mesh.device_type)
        module = compile_fx._recursive_joint_graph_passes(local.module, input_device=device)
        if device.type == "cpu":
            _compute_scalars_once(module.graph)
            module.recompile()
        output = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = [i for i, x in enumerate(output.args[0]) if isinstance(x, fx.Node)]
        compile_fx._recursive_record_user_visible_output_idxs(module)
        compiled = compile_fx.compile_fx_inner(
            module,
            local.inputs,
            static_input_idxs=static,
            cudagraphs=shared.cudagraphs,
            boxed_forward_device_index=shared.device,
            is_backward=phase == "backward",
            is_inference=phase == "inference",
        )

    def run(args: list[Any]) -> Any:
        # AOTAutograd keeps the books. The autograd kernels of collectives are written in Python, and slow.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return compiled(args)

    return run


def _compute_scalars_once(graph: fx.Graph) -> None:
    """Inductor would inline a scalar's arithmetic, such as Adam's powers, into the innermost loop of its readers."""
    for node in list(graph.nodes):
        if is_tensor(node) and node.meta["val"].ndim == 0 and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            readers = [user for user in node.users if is_tensor(user) and user.meta["val"].ndim]
            if readers:
                with graph.inserting_after(node):
                    stored = graph.call_function(inductor_prims.force_stride_order, (node, []))
                stored.meta["val"] = node.meta["val"]
                for reader in readers:
                    reader.replace_input_with(node, stored)
