"""The layers of the source, the verifier, and what an Executable may depend on."""

import ast
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler import compiler
from spmd_compiler.ir import verify
from spmd_compiler.ir.nodes import wait_for
from spmd_compiler.ir.notes import Notes
from tests.compare import spread, trainable
from tests.simulated import Traced

PACKAGE = Path(spmd.__file__).parent
SOURCES = [path.relative_to(PACKAGE) for path in PACKAGE.glob("**/*.py", recurse_symlinks=True)]


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def layers():
    """From the top, as the map in the docs has them."""
    text = (PACKAGE.parent / "docs/design.md").read_text()
    return ["__init__", *re.findall(r"^\| `(\w+)(?:/|\.py)` \|", text, re.MULTILINE)]


def imported(path):
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + each.name for each in node.names)


def test_imports_go_only_downward():
    order = layers()
    assert sorted(order) == sorted(set(map(layer_of, SOURCES)))
    upward = [
        f"{path} imports {name}"
        for path in SOURCES
        for name in imported(path)
        if name.startswith("spmd_compiler") and order.index(name.split(".")[1]) < order.index(layer_of(path))
    ]
    assert not upward


def test_only_capture_knows_the_private_names_of_torchs_compiler():
    private = re.compile(r"\b_(dynamo|inductor|functorch|guards|decomp)\b")
    assert {layer_of(path) for path in SOURCES if private.search((PACKAGE / path).read_text())} == {"capture"}


def test_capture_changes_torch_only_where_the_list_of_patches_says():
    changing = {
        path.name
        for path in SOURCES
        if layer_of(path) == "capture" and "unittest.mock" in imported(path) and path.name != "patches.py"
    }
    assert all(name in (PACKAGE / "capture/patches.py").read_text() for name in changing)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda program, wait: setattr(Notes(program.inputs[0]), "distributed", False), "would not be partitioned"),
        (lambda program, wait: setattr(Notes(program.inputs[0]), "layout", None), "has no layout"),
        (lambda program, wait: wait.replace_all_uses_with(wait.args[0].args[0][0]), "its strategy does not take"),
        (lambda program, wait: wait.update_arg(1, -1), "not waited for exactly once"),
    ],
)
def test_the_verifier_finds_a_damaged_program(damage, message):
    program = Traced(lambda x: x.sum(0).sin(), [torch.randn(6, 1)]).plan((2,), [(Shard(0),)])
    damage(program, next(node for node in program.graph.nodes if node.target is wait_for))
    with pytest.raises(AssertionError, match=message):
        verify.verify(program, filter(None, compiler.PASSES.values()), "the damage")


def test_an_executable_is_plain_data_with_no_history(fake_mesh):
    def program(x):
        return spmd.constrain(x.softmax(0), Shard(1))

    def executables(mesh):
        torch.compiler.reset()
        with compiler.watching() as graphs:
            torch.compile(program, backend="spmd_eager")(spread(trainable(5, 4), mesh, Shard(0))).sum().backward()
        each = [graph.executable for graph in graphs]
        return [(x.pieces[0].code, pickle.loads(pickle.dumps(x._replace(pieces=None)))) for x in each]

    first = executables(mesh := fake_mesh(dp=2))
    torch.compile(lambda x: spmd.constrain(x, Replicate()), backend="spmd_eager")(spread(torch.ones(4), mesh, Shard(0)))
    other = torch.distributed.DeviceMesh.from_group(dist.new_group([0, 1]), "cpu", mesh_dim_names=("dp",))
    assert other.get_group().group_name != mesh.get_group().group_name
    assert len(first) == 2 and executables(other) == first
