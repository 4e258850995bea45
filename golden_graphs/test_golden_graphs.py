"""Compares printed graphs with the files here. `make golden` rewrites them."""

from pathlib import Path

import expecttest
import pytest
import torch
from torch.distributed.tensor import distribute_tensor

from golden_graphs.layers import LAYERS, arguments
from golden_graphs.steps import STEPS, whole_step
from spmd_compiler.compiler import watching
from spmd_compiler.ir.printing import format_local, format_program
from tests.compare import check
from tests.ranks import run

FOLDER = Path(__file__).parent


def assert_golden(name, text):
    path = FOLDER / f"{name}.txt"
    if expecttest.ACCEPT:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert text == path.read_text(), "run `make golden` if the change is intended"


def placed(layer, mesh):
    data, *weights = (distribute_tensor(x, mesh, placements, src_data_rank=None) for x, *placements in arguments(layer))
    return data.detach().requires_grad_(len(weights) != 1) * 1, *weights  # an activation, not a leaf


def printed(graph):
    program = graph.program
    guards = "".join(f"guard {guard.expr}\n" for guard in program.fake_mode.shape_env.guards)
    return format_program(program), format_local(graph.executable.pieces[0].graph, program.mesh) + guards


@pytest.mark.parametrize("name", LAYERS)
def test_graphs(fake_mesh, name):
    layer = LAYERS[name]
    inputs = placed(layer, fake_mesh(**layer.mesh))
    with watching() as graphs:
        result = torch.compile(layer.function, backend="spmd_eager", fullgraph=True, dynamic=layer.dynamic)(*inputs)
        result.backward(torch.ones_like(result))
    assert [graph.phase for graph in graphs] == ["forward", "backward"]
    for graph in graphs:
        for stage, text in zip(("propagated", "lowered"), printed(graph), strict=True):
            assert_golden(f"{name}/{graph.phase}.{stage}", text)


@pytest.mark.parametrize("name", STEPS)
def test_whole_steps(fake_mesh, name):
    step, tokens = whole_step(STEPS[name], fake_mesh(**STEPS[name].mesh))
    with watching() as graphs:
        torch.compile(step, backend="spmd_eager", fullgraph=True, options={"bucket_bytes": 1 << 16})(tokens)
    (graph,) = graphs
    assert_golden(f"whole_steps/{name}", printed(graph)[0])


def test_compiled_autograd_graph(fake_mesh):
    layer = LAYERS["data_parallel"]
    result = layer.function(*placed(layer, fake_mesh(**layer.mesh)))
    compiler = torch.compile(backend="spmd_eager", fullgraph=True, dynamic=False)
    with watching() as graphs, torch._dynamo.compiled_autograd._enable(compiler, dynamic=False):
        result.backward(torch.ones_like(result))
    for stage, text in zip(("propagated", "lowered"), printed(*graphs), strict=True):
        assert_golden(f"compiled_autograd/backward.{stage}", text)


def compare(mesh, name):
    layer = LAYERS[name]
    check(mesh, layer.function, *arguments(layer), tolerance=2e-3, dynamic=layer.dynamic)


@pytest.mark.parametrize("name", LAYERS)
def test_values(name):
    run(tuple(LAYERS[name].mesh.values()), compare, name=name)
