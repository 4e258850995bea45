"""How the arguments and results of a global graph map to those of one rank's."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from spmd_compiler.ir.nodes import absent, changes_layout, is_tensor
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.roles import write_to
from spmd_compiler.local import shards
from spmd_compiler.passes.lower import Lowering
from spmd_compiler.runtime.boundary import Boundary
from spmd_compiler.runtime.executable import Form, Signature
from spmd_compiler.sharding.layout import local_shape
from spmd_compiler.sharding.mesh import Placed
from spmd_compiler.sharding.sizes import is_static
from spmd_compiler.sharding.stages import is_elsewhere
from spmd_compiler.sharding.strides import dense, dense_strides


def signature_of(program: Program) -> Signature:
    inputs = dict(enumerate(program.inputs))
    outputs = {index: node for index, node in enumerate(program.outputs) if is_tensor(node)}
    saved = {index: node for index, node in outputs.items() if index >= len(program.demands)}
    position = {node: index for index, node in inputs.items()}
    passed_through = {
        index: position[node] for index, node in saved.items() if node in position and not Notes(node).is_carried
    }
    placed = {index: program.demands[index] for index in outputs if index not in saved}
    placed |= {index: program.placed_as_laid_out(node) for index, node in saved.items() if Notes(node).distributed}

    held = {
        index: node
        for index, node in inputs.items()
        if isinstance(x := Notes(node).placed, Placed) and not is_elsewhere(x.mesh)
    }

    def form(node: fx.Node, placed: Any) -> Form:
        shape, dtype = program.type_of(node)
        mesh, regular = program.mesh.number_of(placed.mesh), program.mesh.regular(placed, shape).placements
        return Form(
            mesh, placed.placements, regular, dtype, program.order_of(node), shape if is_static(*shape) else None
        )

    return Signature(
        {index: form(node, Notes(node).placed) for index, node in held.items()},
        {
            index: program.order_of(node)
            for index, node in inputs.items()
            if Notes(node).is_incoming_gradient and (index in held or not Notes(node).placed)
        },
        [index for index, node in held.items() if write_to(node)],
        _unbound_sizes(program),
        {index: form(outputs[index], each) for index, each in placed.items() if each and index not in passed_through},
        passed_through,
        len(program.outputs),
    )


def sizes_of(program: Program) -> list[tuple[int, int | None, torch.SymInt]]:
    """Each symbol, with the input that it is, or the input and the dim that it is read off."""
    values = [node.meta.get("val") for node in program.inputs]
    given = [(at, None, x) for at, x in enumerate(values) if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol]
    return given + [(index, dim, values[index].shape[dim]) for index, dim in _unbound_sizes(program)]


def _unbound_sizes(program: Program) -> list[tuple[int, int]]:
    """A local shape does not give away the global one, so global sizes must be arguments."""
    values = [node.meta.get("val") for node in program.inputs]
    bound = {x.node.expr for x in values if isinstance(x, torch.SymInt)}
    found: dict[sympy.Symbol, tuple[int, int]] = {}
    for index, x in enumerate(values):
        for dim, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in bound:
                found.setdefault(size.node.expr, (index, dim))
    return list(found.values())


def examples_of(program: Program, signature: Signature) -> list[Any]:
    """Fakes of the local graph's arguments."""
    nodes = program.inputs
    with program.fake_mode:
        examples = [_example(program, node, signature.inputs.get(index)) for index, node in enumerate(nodes)]
    return examples + [nodes[index].meta["val"].shape[dim] for index, dim in signature.sizes]


def _example(program: Program, node: fx.Node, form: Form | None) -> Any:
    value = node.meta.get("val")
    is_carried = Notes(node).is_carried and is_tensor(node)
    if not (form or is_carried or Notes(node).is_incoming_gradient):
        return value.detach() if is_tensor(node) else value
    if not (form or is_carried):
        sizes = value.shape
    elif form and form.shape is not None:
        sizes = Boundary(form, program.mesh).shard_shape(form.shape)
    else:
        padded = local_shape(program.type_of(node).shape, program.layout_of(node), program.mesh.ranks)
        sizes = tuple(map(program.symint, padded))
    return value.new_empty_strided(sizes, dense_strides(sizes, program.order_of(node)))


def result_of(lowering: Lowering, node: fx.Node, form: Form | None) -> tuple[Any, list[Any]]:
    """A value as it leaves the local graph, and its global shape if that is symbolic."""
    program, x, sizes = lowering.program, lowering.env[node], []
    if is_tensor(node):
        if changes_layout(node):  # a slice would keep all of its base alive, or alias an input
            x = x.clone()
        if form and form.shape is not None:
            x = x if node.target is absent else shards.trim(x, Boundary(form, program.mesh).shard_shape(form.shape))
        elif form:
            sizes = list(map(lowering.evaluate, program.type_of(node).shape))
        if (form or Notes(node).distributed or Notes(node).is_carried) and is_strided(x) and node.target is not absent:
            x = dense(x.resolve_conj(), program.order_of(node))
    return x, sizes


def unshared(gradients: list[Any], arguments: Sequence[Any]) -> list[Any]:
    """Autograd keeps a gradient that nothing else refers to, and cannot see that two DTensors hold one shard."""
    taken = {x.untyped_storage()._cdata for x in arguments if is_strided(x)}
    for index, x in enumerate(gradients):
        if is_strided(x) and x.untyped_storage()._cdata in taken:
            gradients[index] = x.clone()
        elif is_strided(x):
            taken.add(x.untyped_storage()._cdata)
    return gradients


def is_strided(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided
