"""Moves the products that only the optimizer waits for, the weights' gradients, behind the next collectives.

Those collectives hold up the rest of backward, and the products hide them. Tokens on their way to the experts also
hide behind later work that does not need them, such as the shared experts.
"""

import collections
import itertools

from torch import fx

from spmd_compiler.cost.collectives import cost_model
from spmd_compiler.cost.compute import node_time
from spmd_compiler.cost.memory import bucketed_bytes
from spmd_compiler.ir.nodes import is_backward, is_getitem, is_heavy, is_input_write, is_ordered
from spmd_compiler.ir.notes import Notes, step_of
from spmd_compiler.ir.program import Program
from spmd_compiler.ir.rewriting import ancestors
from spmd_compiler.ir.roles import Roles
from spmd_compiler.sharding import ops

LONGEST_DELAY = 12  # heavy ops. A product that is held back keeps its operands alive.
FARTHEST_AHEAD = 4  # heavy ops


def defer(program: Program) -> None:
    roles = Roles(program.graph)
    recent: collections.deque[fx.Node] = collections.deque(maxlen=LONGEST_DELAY)
    run: list[fx.Node] = []  # collectives with no heavy op between them
    for node in list(program.graph.nodes):
        is_barrier = _is_barrier(node)
        if node in roles.blocking:
            run.append(node)
        elif run and (is_heavy(node) or is_barrier):
            _cover(program, run, [each for each in recent if each not in roles.urgent])
            run.clear()
            recent.clear()
        if is_barrier:
            recent.clear()
        elif is_heavy(node):
            recent.append(node)
    for node in program.graph.find_nodes(op="call_function", target=ops.send_rows):
        if not Notes(node).is_covered:
            _bring_forward(node)


def _bring_forward(collective: fx.Node) -> None:
    """The next product that does not wait for the collective, with the light ops that lead to it."""
    waiting, free, node, passed = {collective}, list[fx.Node](), collective, 0
    while (
        passed < FARTHEST_AHEAD and not _is_barrier(node := node.next) and is_backward(node) == is_backward(collective)
    ):
        if not waiting.isdisjoint(node.all_input_nodes) or node.target is ops.send_rows:
            waiting.add(node)
            passed += is_heavy(node)
            continue
        free.append(node)
        if is_heavy(node):
            needed = ancestors([node], set(free).__contains__)
            for each in reversed([x for x in free if x in needed or (is_getitem(x) and x.args[0] in needed)]):
                collective.append(each)
            Notes(collective).is_covered = True
            return


def _is_barrier(node: fx.Node) -> bool:
    return is_ordered(node) or is_input_write(node) or node.target is ops.seam or node.op == "output"


def _cover(program: Program, run: list[fx.Node], products: list[fx.Node]) -> None:
    """Each large collective gets a share of the products. Small ones stay free to share a bucket."""
    cost = cost_model(program)
    large = [node for node in run if bucketed_bytes(program, node) >= cost.worth_a_latency(step_of(node).axis)]
    covered = large or run[-1:]
    done = [0.0, *itertools.accumulate(node_time(program, product) for product in products)]
    shares = collections.defaultdict(list)
    for product, before, after in zip(products, done, done[1:], strict=False):
        middle = (before + after) / 2 / (done[-1] or 1)
        shares[covered[min(int(middle * len(covered)), len(covered) - 1)]].append(product)
    for collective, share in shares.items():
        Notes(collective).is_covered = True
        _move_behind(collective, share)


def _move_behind(collective: fx.Node, products: list[fx.Node]) -> None:
    """They take along whatever reads them."""
    moved, node = dict.fromkeys(products[:1]), products[0]
    while (node := node.next) is not collective:
        if node in products or not moved.keys().isdisjoint(node.all_input_nodes):
            moved[node] = None
    for node in reversed(moved):
        collective.append(node)
