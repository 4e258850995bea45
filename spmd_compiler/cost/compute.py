"""The predicted time of one op under a strategy."""

import functools
import math

from torch import fx

from spmd_compiler.cost.collectives import CostModel, cost_model
from spmd_compiler.ir.nodes import is_view
from spmd_compiler.ir.notes import Notes
from spmd_compiler.ir.program import Program
from spmd_compiler.rules.factoring import Factoring, Strategy
from spmd_compiler.sharding.layout import whole

FUSED_TRAFFIC = 0.5  # the share of an op's operands and results that still touches memory after fusion
SHORTEST_BALANCED = 1024  # positions. Fewer are a tile or two of a kernel, and not worth traffic to balance.


def node_time(program: Program, node: fx.Node) -> float:
    """The compute of a planned node, for one of the layers that it stands for."""
    if node.op != "call_function" or not (strategy := Notes(node).strategy) or is_view(node):
        return 0.0
    return program.memo(functools.cache, compute_time)(cost_model(program), strategy, False)


def op_time(cost: CostModel, strategy: Strategy, is_view: bool) -> float:
    exchanges = sum(cost.message_time(*each) for each in exchanged_bytes(cost, strategy).items())
    return exchanges + compute_time(cost, strategy, is_view)


def compute_time(cost: CostModel, strategy: Strategy, is_view: bool) -> float:
    if not (factoring := strategy.factoring) or is_view:
        return 0.0
    layouts = strategy.operands + strategy.results
    touched = sum(cost.local_bytes(x, layout) for x, layout in zip(factoring.tensors, layouts, strict=True) if x)
    time = cost.memory_time(FUSED_TRAFFIC * touched)
    if factoring.rule.contraction and (first := factoring.tensors[0]):
        flops = _flops(cost, factoring, strategy) * factoring.rule.density * cost.estimate(factoring.rule.passes)
        efficiency = cost.profile.attention_efficiency if factoring.rule.attends else 1
        time += cost.arithmetic_time(flops, first.dtype.itemsize) / efficiency
    return time


def exchanged_bytes(cost: CostModel, strategy: Strategy) -> dict[int, int]:
    """What an op that communicates by itself receives, by mesh axis."""
    sent, layouts = {}, strategy.operands + strategy.results
    for axis in strategy.exchanging_axes:
        factoring, cut = strategy.factoring, strategy.options[axis].cut
        assert factoring and cut
        index = next(i for i, spans in enumerate(factoring.spans) if cut.label in spans)
        tensor, dim = factoring.tensors[index], factoring.spans[index][cut.label].dim
        assert tensor
        if rows := cost.estimate(factoring.rule.exchanged[cut.label](cost.ranks[axis])):
            sent[axis] = rows * cost.row_bytes(tensor, layouts[index], dim)
    return sent


def _flops(cost: CostModel, factoring: Factoring, strategy: Strategy) -> float:
    """Unlabelled dims, such as a kernel's or a head's width, count through the operand that has the most."""
    sizes = {label: cost.estimate(span.size) for spans in factoring.spans for label, span in spans.items()}
    own = sizes.keys() - factoring.rule.spanning.keys()  # a spanning label only names others together
    first = next(filter(None, factoring.tensors))
    unlabelled = max(
        cost.local_bytes(x, whole(cost.ranks))
        / x.dtype.itemsize
        / max(math.prod(cost.estimate(span.size) for label, span in spans.items() if label in own), 1)
        for x, spans in zip(factoring.tensors, factoring.spans, strict=True)
        if x and x.dtype.is_floating_point == first.dtype.is_floating_point  # not the offsets of groups
    )
    share, latest = 1.0, 1.0  # the second: how far on the last rank's positions lie, against the mean
    for ranks, option in zip(cost.ranks, strategy.options, strict=True):
        if option.cut:
            size = max(cost.estimate(option.cut.size or sizes[option.cut.label]), 1)
            share *= math.ceil(size / ranks) / size
            if option.cut.label in factoring.rule.causal and sizes[option.cut.label] >= SHORTEST_BALANCED:
                latest += (ranks - 1) / (cost.estimate(option.cut.outer) * ranks)
    return 2 * math.prod(sizes[label] for label in own) * unlabelled * share * latest
