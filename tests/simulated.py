"""Plans and runs programs on simulated ranks, without Dynamo. Fast enough for sweeps."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from spmd_compiler import check_rule, compiler
from spmd_compiler.api.simulation import assemble, simulate
from spmd_compiler.base.options import Options
from spmd_compiler.capture.decompositions import decompositions
from spmd_compiler.ir.nodes import is_random
from spmd_compiler.ir.notes import Notes, Unpinned
from spmd_compiler.ir.program import Program, copied
from spmd_compiler.sharding.mesh import Placed, SimulatedMesh
from spmd_compiler.sharding.sizes import Symbols


def with_gradients(function):
    """`function`, made to return its tensors and then the gradients of a weighted sum of them."""

    def joint(*inputs):
        results = [x for x in pytree.tree_leaves(function(*inputs)) if isinstance(x, torch.Tensor)]
        roots, leaves = [x for x in results if x.requires_grad], [x for x in inputs if x.requires_grad]
        if not roots:
            return results
        weights = [(x.detach().real * 3 + 1).cos().nan_to_num().to(x.dtype) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
        return [x.detach() for x in (*results, *gradients) if x is not None]

    return joint


class Traced:
    """The functional, decomposed graph of a function of tensors, forward and backward."""

    def __init__(self, function, inputs):
        self.inputs, joint = [x.detach() for x in inputs], with_gradients(function)
        self.expected = joint(*inputs)
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        fakes = [self.fake_mode.from_tensor(x.detach().clone().requires_grad_(x.requires_grad)) for x in inputs]
        with self.fake_mode, torch._dispatch.python.enable_python_dispatcher():
            module = make_fx(joint)(*fakes)
            functional = torch._subclasses.functional_tensor.dispatch_functionalize(module)
            with torch.no_grad():
                self.module = make_fx(functional, decompositions())(*[x.detach() for x in fakes])
        self.module.graph.eliminate_dead_code()

    def plan(self, ranks, placements, **options):
        """`placements` has a tuple for each input."""
        mesh = SimulatedMesh(ranks)
        demands = (Unpinned(mesh.device_mesh),) * len(self.expected)
        settings = Options.parse({"check_ranks": False} | options, "cpu")
        program = Program(copied(self.module), demands, mesh, settings, Symbols(), self.fake_mode, "", decompositions())
        for node, each in zip(program.inputs, placements, strict=True):
            Notes(node).placed = Placed(mesh.device_mesh, tuple(each))
        return compiler.advance(program)

    def check(self, ranks, placements, tolerance=1e-4, **options):
        program = self.plan(ranks, placements, **options)
        by_rank = simulate(program, self.inputs)
        for index, (node, whole) in enumerate(zip(program.graph.output_node().args[0], self.expected, strict=True)):
            shards = {coordinate: results[index] for coordinate, results in by_rank.items()}
            scale = (
                max(whole.abs().nan_to_num(0, 0, 0).max().item(), 1)
                if whole.is_floating_point() and whole.numel()
                else 1
            )
            for replica in assemble(shards, program.layout_of(node), whole, program.mesh):
                torch.testing.assert_close(replica, whole, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        return program

    def force_rules(self, seen, meshes=((2,), (3,), (2, 2))):
        """Forces every candidate of each op in the graph. `seen` maps the calls already checked to their counts."""

        class Forcing(torch.fx.Interpreter):
            def run_node(self, node):
                if isinstance(node.target, torch._ops.OpOverload) and not is_random(node):
                    args, kwargs = self.fetch_args_kwargs_from_env(node)
                    call = (
                        node.target,
                        str(pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))),
                    )
                    if call not in seen and "empty" not in node.target.name() and not node.target._schema.is_mutable:
                        seen[call] = check_rule(node.target, *args, meshes=meshes, **kwargs)
                return super().run_node(node)

        with torch.no_grad():
            Forcing(self.module).run(*[x.clone() for x in self.inputs])
