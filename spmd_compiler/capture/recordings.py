"""Records what one call adds to Dynamo's graph, so that an alike call can repeat it without being traced.

A call can be repeated if it changed no Python state that outlives it, and nothing that it could have read has changed
since. Whatever is in doubt is traced as usual.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._dynamo import exc, variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._guards import Source
from torch.amp.autocast_mode import _autocast_state
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.attention import _cur_sdpa_kernel_backends
from torch.utils import _pytree as pytree

from spmd_compiler.capture.origins import LocalShard, example, origin_of, tag_of
from spmd_compiler.capture.templates import Sketch, form_of, repeated

type Variable = Any
type Attributes = dict[tuple[Variable, str], Variable]

REPEATING, HOLDING = "_spmd_no_repeats", "_spmd_no_held_state"  # shortcuts that a trace may have to do without

_BEYOND_THE_VALUE = {"grad", "_grad", "grad_fn", "is_leaf", "retain_grad", "retains_grad", "_base", "_version"}


@dataclasses.dataclass
class Ledger:
    """What one trace has done so far."""

    built: dict[Source, Variable] = dataclasses.field(default_factory=dict)
    mutated: list[Variable] = dataclasses.field(default_factory=list)  # containers and iterators, on each change
    places: dict[int, Any] = dataclasses.field(default_factory=dict)  # of optimizer state, by the tensor's identity
    held: dict[Any, int] = dataclasses.field(default_factory=dict)  # those that go around the trace, with their numbers
    unrepeatable: int = 0  # counts what only tracing can do
    known: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)  # recordings, or None for a failure


def ledger_of(output: Any) -> Ledger:
    return vars(output).get("_spmd_ledger") or vars(output).setdefault("_spmd_ledger", Ledger())


def take_ledger(output: Any) -> Ledger:
    """The trace may outlive the call, and must not keep its tensors alive."""
    return vars(output).pop("_spmd_ledger", Ledger())


def note_source(stock: Callable[..., Any], builder: Any, value: Any) -> Variable:
    source, variable = builder.source, stock(builder, value)
    ledger_of(builder.tx.output).built[source] = variable
    return variable


def note_mutation(stock: Callable[..., Any], effects: Any, variable: Variable) -> Any:
    ledger_of(effects.output_graph_weakref()).mutated.append(variable)
    return stock(effects, variable)


def note_attribute(tx: Any, name: str) -> None:
    """Alike tensors may differ in these."""
    if name in _BEYOND_THE_VALUE or "hook" in name or not hasattr(Tensor, name):
        ledger_of(tx.output).unrepeatable += 1


def may_repeat(tx: Any, shortcut: str = REPEATING) -> bool:
    is_transformed = torch._C._functorch.peek_interpreter_stack() or torch.autograd.forward_ad._current_level >= 0
    is_plain = tx.output.current_tracer is tx.output.root_tracer and not is_transformed
    return is_plain and vars(tx.output.root_tx.speculation_log).keys().isdisjoint([REPEATING, shortcut])


def require_full_trace(tx: Any) -> None:
    """For what must see every op: second derivatives, and the placements that eager DTensor would give."""
    if tx.output.graph.find_nodes(op="call_function", target=repeated):
        restart_without(tx, REPEATING)


def restart_without(tx: Any, shortcut: str) -> NoReturn:
    log = tx.output.root_tx.speculation_log  # which alone outlives the restart
    log.clear()
    setattr(log, shortcut, True)
    raise exc.TensorifyScalarRestartAnalysis  # the one restart that a backend too may ask for


def kind_of(x: Variable) -> Any:
    """All that a repeatable call can find out about a tensor."""
    fake = example(x.as_proxy().node)
    origin = origin_of(fake)
    geometry = str((fake.shape, fake.stride(), fake.storage_offset())) if fake.layout is torch.strided else id(fake)
    flags = fake.requires_grad, fake.is_conj(), fake.is_inference(), type(x), type(fake), x.class_type
    return geometry, fake.dtype, fake.device, flags, (origin.mesh, origin.placed) if origin else type(tag_of(fake))


def _global_state(tx: Any) -> Any:
    modes = tuple(map(id, tx.symbolic_torch_function_state.mode_stack))
    switches = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    kernels = tuple(_cur_sdpa_kernel_backends(with_priority=True))
    return modes, switches, _autocast_state(), kernels, torch.get_default_dtype()


class Arguments:
    """A call's tensors, and a key for all else that the call is given."""

    def __init__(self, tx: Any, given: Any) -> None:
        self.tensors: list[Variable] = []
        self.objects: list[Variable] = []
        self.key = self._key(given), _global_state(tx)

    def _key(self, x: Any) -> Any:
        if isinstance(x, variables.LazyVariableTracker) and not x.is_realized():
            return x.source
        x = x.unwrap() if isinstance(x, VariableTracker) else x
        if type(x) in (tuple, list, variables.TupleVariable, variables.ListVariable):
            return type(x), *map(self._key, getattr(x, "items", x))
        if type(x) is dict:
            return tuple(x), *map(self._key, x.values())
        if x.is_tensor():
            self.tensors.append(x)
            return kind_of(x)
        if isinstance(x, variables.SymNodeVariable):
            return type(x.sym_num), str(x.sym_num)
        if isinstance(x, variables.ConstantVariable):
            return type(x.value), repr(x.value)
        self.objects.append(x)
        return id(x)


@dataclasses.dataclass
class Recording:
    arguments: Arguments
    body: str  # its name in the trace
    inputs: dict[fx.Node, Any]  # with their forms
    sketch: Sketch
    result: Any  # a tree of constants, of inputs, and of positions among the body's results
    watched: set[int]  # the variables that the call could reach
    attributes: Attributes  # of those
    first_mutation: int  # in the ledger

    def is_current(self, tx: Any) -> bool:
        mutated = ledger_of(tx.output).mutated[self.first_mutation :]
        is_same = _visible(_attributes(tx), self.watched) == self.attributes
        return is_same and not any(_is_visible(x, self.watched) for x in mutated)

    def repeat(self, tx: Any, pairs: Iterable[tuple[Variable, Any]]) -> Variable | None:
        """Each pair has a recorded tensor, and the tensor or `Held` in its place. None if they alias in other ways."""
        replaced, identities = {}, set()
        for old, new in pairs:
            replaced[old.as_proxy().node] = new
            identity = new if type(new) is tuple else id(example(new.as_proxy().node))
            identities.add((id(example(old.as_proxy().node)), identity))
        if any(len(set(side)) < len(identities) for side in zip(*identities, strict=True)):
            return None
        if any(node not in replaced and form_of(example(node)) != form for node, form in self.inputs.items()):
            return None  # what all calls share has been changed in place
        body = tx.output.create_proxy("get_attr", self.body, (), {})
        given = {node: new if type(new) is tuple else new.as_proxy() for node, new in replaced.items()}
        inputs = [given[node] if node in given else fx.Proxy(node, body.tracer) for node in self.inputs]
        call = tx.output.create_proxy("call_function", repeated, (body, *inputs), {})
        with tx.fake_mode:
            fakes = self.sketch.call(list(map(example, call.node.args[1:])))
        made = wrap_fx_proxy(tx, call, fakes).items
        for fake, like in zip(fakes, self.sketch.results, strict=True):
            tag_of(fake).mesh = tag_of(like).mesh

        def build(part: Any) -> Variable:
            if isinstance(part, tuple):
                return part[0](list(map(build, part[1])), mutation_type=variables.base.ValueMutationNew())
            if isinstance(part, int):
                return made[part]
            return replaced.get(part.as_proxy().node, part) if part.is_tensor() else part

        return build(self.result)


class Recorder:
    """Made just before a call is traced."""

    def __init__(self, tx: Any) -> None:
        self.tx, self.ledger = tx, ledger_of(tx.output)
        self.last_node, self.first_mutation = tx.output.graph._root.prev, len(self.ledger.mutated)
        self.counts, self.attributes = self._counts(), _attributes(tx)

    def _counts(self) -> list[Any]:
        output, effects = self.tx.output, self.tx.output.side_effects
        lists = output.random_calls, output.backward_state, effects.tensor_hooks, output.root_tx.debug_locals
        return [_global_state(self.tx), self.ledger.unrepeatable, *map(len, lists)]

    def finish(self, given: Any, result: Variable, own: Sequence[Variable] = (), fewest_ops: int = 1) -> Any:
        """A `Recording`, or None. Like the tensors among the `given` arguments, its `own` vary from call to call."""
        tx, effects, nodes = self.tx, self.tx.output.side_effects, self._nodes()
        if self._counts() != self.counts or len(nodes) < fewest_ops or not all(map(_is_repeatable, nodes)):
            return None
        arguments = Arguments(tx, given)
        after = _attributes(tx)
        state = changed_objects(tx)
        watched = {id(x) for x in _reachable(effects, [given, state])}
        if any(_is_visible(x, watched) for x in self.ledger.mutated[self.first_mutation :]):
            return None
        if any(_is_visible(x, watched) or x.is_tensor() for (x, _), _ in self.attributes.items() ^ after.items()):
            return None
        # If the call could also have found an argument elsewhere, it is not known which of the two it has used.
        elsewhere = {x.as_proxy().node for x in _reachable(effects, [arguments.objects, state]) if x.is_tensor()}
        if not elsewhere.isdisjoint(x.as_proxy().node for x in (*arguments.tensors, *own)):
            return None
        results: list[fx.Node] = []
        if (tree := _tree(result, set(nodes), results)) is None:
            return None
        body, inputs = _extracted(tx, nodes, results)
        fakes = list(map(example, inputs))
        if not all(map(_can_be_passed, fakes)) or not any(map(origin_of, fakes)):
            return None
        if not (sketch := Sketch.of(tx.fake_mode, body, fakes, list(map(example, results)))):
            return None
        stack: dict = next((node.meta["nn_module_stack"] for node in nodes if "nn_module_stack" in node.meta), {})
        body.meta["path"] = next(itertools.islice(stack.values(), len(tx.nn_module_stack), None), ("",))[0]
        name = tx.output.install_subgraph("repeated", body)
        forms = {node: form_of(example(node)) for node in inputs}
        return Recording(
            arguments, name, forms, sketch, tree, watched, _visible(after, watched), len(self.ledger.mutated)
        )

    def _nodes(self) -> list[fx.Node]:
        nodes, node = [], self.tx.output.graph._root.prev
        while node is not self.last_node and node.op != "root":
            if node.op.startswith("call") or (node.op == "get_attr" and not isinstance(example(node), Tensor)):
                nodes.append(node)
            node = node.prev
        return nodes[::-1]


def changed_objects(tx: Any) -> list[Variable]:
    """Those that were there before the trace, other than tensors."""
    changed = [*ledger_of(tx.output).mutated, *(x for x, _ in _attributes(tx))]
    return [x for x in dict.fromkeys(changed) if _is_visible(x, set())]


def _attributes(tx: Any) -> Attributes:
    """What the trace has set. Setting a constant and restoring it, as a scoped switch does, changes nothing."""
    found: Attributes = {}
    for owner, stores in tx.output.side_effects.store_attr_mutations.items():
        held = getattr(getattr(owner, "value", None), "__dict__", {}) if is_outside_the_trace(owner) else {}
        for name, x in stores.items():
            if not (name in held and _stands_for(x.unwrap(), held[name])):
                found[owner, name] = x
    return found


def _stands_for(x: Variable, value: Any) -> bool:
    if isinstance(x, variables.LazyVariableTracker):
        return x.peek_value() is value
    return isinstance(x, variables.ConstantVariable) and x.value is value


def _visible(attributes: Attributes, watched: set[int]) -> Attributes:
    return {key: value for key, value in attributes.items() if _is_visible(key[0], watched)}


def is_outside_the_trace(x: Variable) -> bool:
    return isinstance(x.mutation_type, AttributeMutationExisting | ValueMutationExisting)


def _is_visible(x: Variable, watched: set[int]) -> bool:
    """A repeatable call reads no attribute that can be set on a tensor."""
    return (is_outside_the_trace(x) or id(x) in watched) and not x.is_tensor()


def _reachable(effects: Any, roots: Any) -> list[Variable]:
    found: list[Variable] = []
    VariableTracker.visit(found.append, roots, side_effects=effects)
    return [x for x in found if not isinstance(x, variables.LazyVariableTracker)]


def _is_repeatable(node: fx.Node) -> bool:
    """Sizes that depend on data would need new symbols, and DTensor's own calls read placements."""
    namespace = getattr(node.target, "namespace", None) or str(getattr(node.target, "_qualified_op_name", ""))
    values = [x for x in pytree.tree_leaves(example(node)) if isinstance(x, Tensor | torch.SymInt | torch.SymBool)]
    is_special = namespace == "spmd" or "c10d" in namespace or node.target is torch.autograd.grad
    return not (is_special or isinstance(example(node), torch.SymFloat) or free_unbacked_symbols(values))


def _can_be_passed(fake: Any) -> bool:
    is_tensor = type(fake) is torch._subclasses.FakeTensor and fake.layout is torch.strided
    is_known = (is_tensor or isinstance(fake, torch.SymInt)) and not free_unbacked_symbols(fake)
    return is_known and not isinstance(tag_of(fake), LocalShard)


def _tree(x: Variable, own: set[fx.Node], results: list[fx.Node]) -> Any:
    x = x.realize()
    if type(x) in (variables.TupleVariable, variables.ListVariable) and not x.source:
        items = [_tree(item, own, results) for item in x.items]
        return None if any(item is None for item in items) else (type(x), items)
    if type(x) is variables.TensorVariable and (node := x.as_proxy().node) in own:
        results.append(node)
        return len(results) - 1 if origin_of(example(node)) else None
    return x if x.is_tensor() or isinstance(x, variables.ConstantVariable) else None


def _extracted(tx: Any, nodes: list[fx.Node], results: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    graph, own = fx.Graph(), set(nodes)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in inputs:
        copies[node].meta["example_value"] = example(node)
    graph.output(tuple(copies[node] for node in results))
    attributes = {node.target: tx.output.nn_modules[node.target] for node in nodes if node.op == "get_attr"}
    return fx.GraphModule(attributes, graph), inputs
