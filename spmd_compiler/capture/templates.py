"""Takes repeated calls through AOTAutograd as single ops, and then puts in their nodes, which were traced only once."""

import contextvars
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher, suspend_functionalization
from torch._functorch._aot_autograd import functional_utils
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._subclasses.functional_tensor import FunctionalTensorMode, disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx

from spmd_compiler.capture.origins import storage_of
from spmd_compiler.ir.program import Decompositions

_library = torch.library.Library("spmd", "FRAGMENT")
_library.define(
    "repeat(int template, Tensor[] tensors, SymInt[] sizes, int[] held) -> Tensor[]"
)  # the last result is a token
_library.define("repeat_backward(int template, Tensor token, Tensor gradient) -> Tensor[]")
_forward, _backward = torch.ops.spmd.repeat.default, torch.ops.spmd.repeat_backward.default

fx.node.has_side_effect(_forward)  # on what is held

type Held = tuple[int]  # in place of an input that goes around AOTAutograd: its number

_INHERITED = ("autograd_backward", "partitioner_tag")


@fx.node.has_side_effect
def repeated(body: fx.GraphModule, *inputs: Any) -> Sequence[Tensor]:
    """The target of a node in Dynamo's graph. It means `body(*inputs)`."""
    templates = _current.get()
    template = templates and templates.find(body, inputs)
    if not template and any(map(_is_held, inputs)):
        raise CannotHold
    return template.call(inputs) if template else _interpret(body, inputs)


class CannotHold(Exception):
    """The state must be among the trace's inputs after all."""


class HeldInput(NamedTuple):
    """The description of an input that was added after AOTAutograd."""

    number: int


def _is_held(x: Any) -> bool:
    return type(x) is tuple


def _interpret(body: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """The nodes that are traced from it keep their source lines."""
    return fx.Interpreter(body).run(*inputs)


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _detached(x: Any, like: Any) -> Any:
    return x.detach().requires_grad_(like.requires_grad) if isinstance(x, Tensor) else x


class _Opaque(torch.autograd.Function):
    """One result needs a gradient, so that backward has one form."""

    @staticmethod
    def forward(ctx: Any, sketch: Sketch, *inputs: Any) -> tuple[Tensor, ...]:
        *results, ctx.token = sketch.forward(inputs)
        ctx.sketch = sketch
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for index, x in enumerate(results) if index != sketch.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        gradient = incoming[ctx.sketch.differentiable]
        made = iter(() if gradient is None else ctx.sketch.backward(ctx.token, gradient))
        return None, *(None if like is None else next(made, None) for like in ctx.sketch.gradients)


@dataclasses.dataclass
class Sketch:
    """As much of a call as Dynamo needs to know. The tensors are fakes."""

    results: list[Tensor]
    differentiable: int | None  # which of them is
    gradients: list[Tensor | None]  # for each input
    written: list[int]

    @staticmethod
    def of(fake_mode: Any, body: fx.GraphModule, fakes: list[Any], traced: list[Tensor]) -> Sketch | None:
        """None unless the results are new tensors, and the inputs keep their shapes."""
        trained = [index for index, x in enumerate(traced) if x.requires_grad]
        tensors = {index: x for index, x in enumerate(fakes) if isinstance(x, Tensor)}
        storages = set(map(storage_of, traced)) - set(map(storage_of, tensors.values()))
        if len(trained) > 1 or len(storages) < len(traced) or any(x.storage_offset() != 0 for x in traced):
            return None
        try:
            with fake_mode, enable_python_dispatcher():
                inputs = [_detached(_like(x), x) if isinstance(x, Tensor) else x for x in fakes]
                before = {index: form_of(inputs[index]) for index in tensors}
                results = _interpret(body, inputs)
                root = results[trained[0]] if trained else None
                gradients = _gradients(root, inputs, None if root is None else _like(root))
        except RuntimeError:  # such as a write to an argument that needs a gradient
            return None
        if any(form_of(inputs[index]) != state for index, state in before.items()):
            return None
        return Sketch(traced, next(iter(trained), None), gradients, [i for i in tensors if inputs[i]._version])

    def call(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        torch.autograd.graph.increment_version([inputs[i] for i in self.written if not _is_held(inputs[i])])
        return self.results_of(inputs)

    def results_of(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(self.forward(inputs)[:-1]) if self.differentiable is None else _Opaque.apply(self, *inputs)

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return [*map(_like, self.results), None]

    def backward(self, token: Any, gradient: Tensor) -> list[Tensor]:
        return [_like(x) for x in self.gradients if x is not None]


def form_of(x: Any) -> Any:
    """What an in-place op can change of a tensor, other than its values."""
    return isinstance(x, Tensor) and (str((x.shape, x.stride())), x.requires_grad, x.is_leaf)


def _gradients(root: Tensor | None, inputs: Sequence[Any], gradient: Tensor | None) -> list[Tensor | None]:
    trained = [index for index, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
    if root is None or not trained:
        return [None] * len(inputs)
    with torch._C._DisableAutocast():
        found = torch.autograd.grad(root, [inputs[index] for index in trained], gradient, allow_unused=True)
    return list(map(dict(zip(trained, found, strict=True)).get, range(len(inputs))))


@dataclasses.dataclass
class _Template(Sketch):
    """Its results end with the new values of what it writes."""

    number: int
    module: fx.GraphModule  # gives the results, a stand-in for the incoming gradient, and the gradients
    path: str  # of the module that was traced

    def call(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        results = self.results_of(inputs)
        count = len(self.results) - len(self.written)
        written = [inputs[index] for index in self.written if not _is_held(inputs[index])]
        for x, value in zip(written, results[count:], strict=True):
            _write(x, value)
        return results[:count]

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        tensors, sizes = ([x for x in inputs if isinstance(x, kind)] for kind in (Tensor, torch.SymInt | int))
        return _forward(self.number, tensors, sizes, [x[0] if _is_held(x) else -1 for x in inputs])

    def passing(self, held: list[int]) -> list[int]:
        """The results that pass through AOTAutograd. `held` has -1 for each input that does."""
        count = len(self.results) - len(self.written)
        return [*range(count), *(count + at for at, index in enumerate(self.written) if held[index] < 0)]

    def backward(self, token: Any, gradient: Tensor) -> list[Tensor]:
        return _backward(self.number, token, gradient)


def _write(x: Any, value: Any) -> None:
    """`x.copy_(value)` under no_grad, told straight to functionalization, as torch's own operators do."""
    torch._functionalize_replace(x.elem, functional_utils.from_fun(value))
    torch._functionalize_commit_update(x.elem)
    torch._functionalize_sync(x.elem)
    torch.autograd.graph.increment_version(x)


class _Unsuited(Exception):
    """The body is then traced for each call."""


class Templates:
    """Those of one run of AOTAutograd."""

    def __init__(self, decompositions: Decompositions) -> None:
        self.decompositions = decompositions
        self.by_number: list[_Template] = []
        self.by_body: dict[fx.GraphModule, _Template | None] = {}

    def in_use(self) -> Any:
        return _current.set(self)

    def find(self, body: fx.GraphModule, inputs: Sequence[Any]) -> _Template | None:
        if body not in self.by_body:
            self.by_body[body] = self._trace(body, inputs)
        template = self.by_body[body]
        if template and template.written:  # it was traced as if the inputs shared no memory
            storages = [storage_of(x.elem) for x in inputs if isinstance(x, Tensor)]
            return template if len(set(storages)) == len(storages) else None
        return template

    def _trace(self, body: fx.GraphModule, inputs: Sequence[Any]) -> _Template | None:
        sketches: list[Sketch] = []
        with suspend_functionalization(), disable_functional_mode(), disable_proxy_modes_tracing():
            first = [node.meta["example_value"] for node in body.graph.find_nodes(op="placeholder")]
            inputs = [like if _is_held(x) else x for x, like in zip(inputs, first, strict=True)]
            fakes = [_detached(_like(x), x) if isinstance(x, Tensor) else x for x in inputs]
            try:
                with fx.traceback.preserve_node_meta():
                    module = make_fx(functools.partial(_joint, body, sketches), self.decompositions)(*fakes)
            except _Unsuited:
                return None
        self.expand(module)
        template = _Template(**vars(sketches[0]), number=len(self.by_number), module=module, path=body.meta["path"])
        self.by_number.append(template)
        return template

    def expand(self, module: fx.GraphModule) -> None:
        """What is held becomes further inputs, in the order of their numbers."""
        graph, latest = module.graph, dict[int, tuple[fx.Node, fx.Node]]()
        calls = graph.find_nodes(op="call_function", target=_forward)
        for call in calls:
            _Expansion(module, self.by_number[call.args[0]], call, latest).run()
        first_op = next(node for node in graph.nodes if node.op != "placeholder")
        for _, (node, value) in sorted(latest.items()):
            first_op.prepend(node)
            if value is not node:
                with graph.inserting_before(graph.output_node()):
                    graph.call_function(torch.ops.aten.copy_.default, (node, value)).meta["val"] = node.meta["val"]
        if calls:
            graph.eliminate_dead_code()


def _joint(body: fx.GraphModule, sketches: list[Sketch], *fakes: Any) -> tuple[list, Any, list]:
    mode = FunctionalTensorMode()
    with mode:
        inputs = list(map(functional_utils.to_fun, fakes))
        results = list(_interpret(body, inputs))
        tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor)}
        written = [index for index, x in tensors.items() if functional_utils.has_data_mutation(x)]
        if mode._tokens or (torch.is_grad_enabled() and any(inputs[index].requires_grad for index in written)):
            raise _Unsuited
        differentiable = next((index for index, x in enumerate(results) if x.requires_grad), None)
        root = None if differentiable is None else results[differentiable]
        results += [inputs[index] for index in written]
        values = list(map(functional_utils.from_fun, results))
        incoming = None if root is None else _like(root)
        setup_stacktrace_preservation_hooks([] if root is None else [root.grad_fn])
        gradients = list(map(functional_utils.from_fun, _gradients(root, inputs, incoming)))
    sketches.append(Sketch(values, differentiable, gradients, written))
    return values, functional_utils.from_fun(incoming), [x for x in gradients if x is not None]


class _Expansion(NamedTuple):
    module: fx.GraphModule
    template: _Template
    call: fx.Node
    latest: dict[int, tuple[fx.Node, fx.Node]]  # for what is held: its input, and its value so far

    def run(self) -> None:
        source, (_, tensors, sizes, held) = self.template.module.graph, self.call.args
        made, incoming, gradients = source.output_node().args[0]
        tensors, sizes, copies = iter(tensors), iter(sizes), dict[fx.Node, Any]()
        for node, number in zip(source.find_nodes(op="placeholder"), held, strict=True):
            given = tensors if isinstance(node.meta["val"], Tensor) else sizes
            copies[node] = next(given) if number < 0 else self._held(number, node)
        results = [made[index] for index in self.template.passing(held)]
        nodes = [node for node in source.nodes if node.op not in ("placeholder", "output")]
        turn = len(nodes) if incoming is None else nodes.index(incoming)
        tokens = [user for user in self.call.users if user.args[1] == len(results)]
        self._insert(self.call, nodes[:turn], copies, results)
        for index, value in zip(reversed(self.template.written), reversed(made), strict=False):
            if held[index] >= 0:
                self.latest[held[index]] = self.latest[held[index]][0], copies[value]
        for token in tokens:
            for call in list(token.users):
                self._insert(call, nodes[turn + 1 :], copies | {incoming: call.args[2]}, gradients)
                self.module.graph.erase_node(call)
            self.module.graph.erase_node(token)
        self.module.graph.erase_node(self.call)

    def _held(self, number: int, like: fx.Node) -> fx.Node:
        if number not in self.latest:
            with self.module.graph.inserting_before():
                node = self.module.graph.placeholder(f"held_{number}")
            node.meta = {"val": like.meta["val"], "desc": HeldInput(number)}
            self.latest[number] = node, node
        return self.latest[number][1]

    def _insert(self, call: fx.Node, nodes: list[fx.Node], copies: dict[fx.Node, Any], results: list[fx.Node]) -> None:
        graph, inherited = call.graph, {key: call.meta[key] for key in _INHERITED if key in call.meta}
        stacks: dict[int, dict] = {}
        with graph.inserting_before(call):
            for node in nodes:
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                copy.meta |= inherited
                if node.op == "get_attr":
                    copy.target = f"repeated_{self.template.number}_{node.target}"
                    setattr(self.module, copy.target, getattr(self.template.module, node.target))
                if (region := node.meta.get("ac_graph_id")) is not None:
                    copy.meta["ac_graph_id"] = hash((region, self.call._sort_key)) % (1 << 60)
                if stack := node.meta.get("nn_module_stack"):
                    key = id(next(reversed(stack.values())))
                    copy.meta["nn_module_stack"] = stacks.get(key) or stacks.setdefault(key, self._moved(stack))
        for user in list(call.users):
            if user.args[1] < len(results):
                user.replace_all_uses_with(copies[results[user.args[1]]])
                graph.erase_node(user)

    def _moved(self, stack: dict[str, tuple[str, type]]) -> dict[str, tuple[str, type]]:
        """The modules that a node is in, for this call."""
        outer, old = self.call.meta.get("nn_module_stack") or {}, self.template.path
        new = next(reversed(outer.values()))[0] if outer else old
        inner = [(new + path.removeprefix(old), kind) for path, kind in stack.values() if path.startswith(f"{old}.")]
        return outer | {path: (path, kind) for path, kind in inner}


_current: contextvars.ContextVar[Templates | None] = contextvars.ContextVar("templates", default=None)


def _numbered(number: int) -> _Template:
    templates = _current.get()
    assert templates
    return templates.by_number[number]


def _fake_forward(number: int, tensors: list[Tensor], _: Any, held: list[int]) -> list[Tensor]:
    template = _numbered(number)
    return [*(_like(template.results[index]) for index in template.passing(held)), tensors[0].new_empty(0)]


torch.library.register_fake(_forward, _fake_forward)
torch.library.register_fake(_backward, lambda number, *tensors: Sketch.backward(_numbered(number), *tensors))
