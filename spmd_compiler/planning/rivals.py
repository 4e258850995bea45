"""Says in words what else was tried, and why it lost."""

import math

from spmd_compiler.cost.memory import ACTIVATIONS, IN_FLIGHT
from spmd_compiler.planning.search import Outcome
from spmd_compiler.report.text import size_text, time_text

SHOWN = 3


def sketch(outcome: Outcome) -> str:
    trial = outcome.trial
    staging, thrift, (parameters, _, inputs) = trial.staging, trial.thrift, trial.layouts
    mesh, parts = staging.mesh if staging else trial.step.program.mesh, []
    largest = max(parameters, key=lambda name: trial.step.weights[name].meta["val"].numel() * ("embed" not in name))
    for axis, (name, ranks) in enumerate(zip(mesh.names, mesh.ranks, strict=True)):
        dims = {each[axis].dim for each in inputs.values() if each[axis].is_shard()}
        jobs = [{0: "rows", 1: "tokens"}.get(dim, f"dim {dim}") for dim in sorted(dims)]
        jobs += ["weights"] * parameters[largest][axis].is_shard() + ["stages"] * bool(staging and staging.axis == axis)
        parts.append(f"{name}={ranks} for {' and '.join(jobs) or 'nothing'}")
    parts += [f"{thrift.micro_batches} micro-batches"] * (thrift.micro_batches > 1)
    parts += ["a price on memory"] * bool(thrift.memory_price)
    exceptions = f" but for {len(thrift.recompute_except)} of their products" * bool(thrift.recompute_except)
    parts += [f"layers recomputed{exceptions}"] * bool(thrift.recompute)
    return ", ".join(parts)


def rivals(best: Outcome, outcomes: list[Outcome], budget: float) -> list[str]:
    """The fastest that fit, and the one that came nearest to fitting among those that would have won."""
    fitting = sorted((each for each in outcomes if each.peak_bytes <= budget), key=lambda each: each.seconds)
    faster = [each for each in outcomes if each.peak_bytes > budget and each.seconds < best.seconds]
    lines: dict[str, str] = {sketch(best): ""}
    for each in [*sorted(faster, key=lambda each: each.peak_bytes)[:1], *fitting]:
        lines.setdefault(sketch(each), f"{time_text(each.seconds)} with {sketch(each)}: {_reason(each, best, budget)}")
    return list(lines.values())[1 : 1 + SHOWN]


def _reason(loser: Outcome, best: Outcome, budget: float) -> str:
    if loser.peak_bytes > budget:
        return f"it needs {size_text(loser.peak_bytes)}"
    if math.isclose(loser.seconds, best.seconds, rel_tol=1e-3):
        return "it is no faster"
    waiting = loser.report.exposed_seconds - best.report.exposed_seconds
    if 2 * waiting < loser.seconds - best.seconds:
        return f"it computes for {time_text(loser.seconds - best.seconds - waiting)} more"
    return f"it waits {time_text(waiting)} more for {'other stages and ' * bool(loser.trial.staging)}collectives"


def remedy(kind: str) -> str:
    """For the kind of memory that takes the most."""
    if kind == ACTIVATIONS:
        return "Shorter rows would help, or more ranks to cut them over."
    return "A smaller `bucket_bytes` in the profile would help." if kind == IN_FLIGHT else "More ranks would help."
