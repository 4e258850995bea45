"""Finds the optimizers that hold a module's parameters, and says where their state belongs."""

import functools
import gc
from collections.abc import Sequence

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from spmd_compiler.api.tensors import from_first_rank
from spmd_compiler.base.errors import SpmdError
from spmd_compiler.sharding.mesh import Placed

_COUNTERS = ("step", "mu_product", "eta", "mu")  # plain scalars in torch.optim, even beside a scalar parameter


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def place_of_state(name: str, shape: Sequence[int], parameter: Tensor) -> Placed | None:
    """As the optimizer would have made the entry `name` itself. None stands for a plain tensor."""
    if not isinstance(parameter, DTensor) or (not shape and (parameter.ndim or name in _COUNTERS)):
        return None
    return Placed.of(parameter) if tuple(shape) == parameter.shape else Placed.replicated(parameter.device_mesh)


def optimizers_of(module: nn.Module) -> list[Optimizer]:
    """Those that have state for the module's parameters, in an order on which the ranks agree."""
    parameters = set(module.parameters())

    def search() -> list[Optimizer]:
        alive = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
        return [each for each in alive if not parameters.isdisjoint(vars(each).get("state", ()))]

    if not search():
        return []
    gc.collect()  # one rank may still have an optimizer that is garbage, and that another has freed
    return sorted(search(), key=lambda optimizer: repr(state_facts([optimizer], module)))


def state_facts(optimizers: Sequence[Optimizer], module: nn.Module) -> dict[str, str]:
    facts = {}
    for index, optimizer in enumerate(optimizers):
        kind = type(optimizer).__name__
        for name, parameter in module.named_parameters():
            tensors = [x for x in pytree.tree_leaves(optimizer.state.get(parameter)) if isinstance(x, Tensor)]
            if any(x.is_meta for x in tensors):
                raise SpmdError(f"{kind} has state for {name} on the meta device. Create it after distribute.")
            facts[f"the state of {name} in optimizer {index}"] = f"{kind} with {[list(x.shape) for x in tensors]}"
    return facts


def distribute_state(optimizer: Optimizer, old: Tensor, new: DTensor) -> None:
    """The state that `optimizer` has for `old` takes the first rank's values, placed to suit `new`."""

    def distributed(name: str, x: Tensor) -> Tensor:
        placed = place_of_state(name, x.shape, new)
        return x if placed is None or isinstance(x, DTensor) else from_first_rank(x, placed)

    state = optimizer.state.get(old, {})
    for name, value in state.items():
        state[name] = pytree.tree_map_only(Tensor, functools.partial(distributed, name), value)
