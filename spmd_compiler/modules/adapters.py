"""What peft's adapters add to a model, and the model beneath them. peft itself is not needed for that."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from spmd_compiler.base.errors import SpmdError
from spmd_compiler.modules.names import names_by_tensor

# The levels at which peft keeps a layer of the model, or a trainable copy of one.
_WRAPPING = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")
_STARTS_WITHOUT_WEIGHTS = (True, False, "gaussian")


def base_model(module: Any) -> Any:
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def names_without_adapters(module: nn.Module) -> dict[Tensor, list[str]]:
    """The tensors that are no adapter's, under the names that they had before. A copy is named as its original."""
    added = {
        x
        for layer in filter(_is_adapted, module.modules())
        for x in names_by_tensor(layer).keys() - names_by_tensor(layer.get_base_layer())
    }
    tensors = {x: names for x, names in names_by_tensor(module).items() if x not in added}
    if not _configs(module):
        return tensors
    earlier = {x: list(dict.fromkeys(_WRAPPING.sub("", name) for name in names)) for x, names in tensors.items()}
    tied = {name: names for names in sorted(earlier.values(), key=len) for name in names}
    return {x: tied[names[0]] for x, names in earlier.items()}


def require_plain_start(module: nn.Module, blank: Collection[Tensor]) -> None:
    """`blank` are the tensors that are about to get the default initialisation."""
    for path, layer, _, config in _adapters(module):
        start = getattr(config, "init_lora_weights", None)
        is_plain = config.peft_type == "LORA" and start in _STARTS_WITHOUT_WEIGHTS and not layer.lora_variant
        added = (x for name, x in layer.named_parameters() if not name.startswith("base_layer."))
        if not is_plain and any(x in blank for x in added):
            raise SpmdError(
                f"the adapter of {path} is on the meta device, where only plain LoRA can be initialised. "
                "Add it to a model that has its weights, or pass distribute an `initialize` function."
            )


def reset(module: nn.Module) -> None:
    """As peft starts an adapter: so that it changes nothing."""
    for _, layer, name, config in _adapters(module):
        if config.peft_type == "LORA" and config.init_lora_weights in _STARTS_WITHOUT_WEIGHTS:
            layer.reset_lora_parameters(name, config.init_lora_weights)


def _adapters(module: nn.Module) -> Iterator[tuple[str, Any, str, Any]]:
    """Each adapted layer with its path, and the name and the configuration of each adapter."""
    configs = _configs(module)
    for path, layer in module.named_modules():
        names = layer._all_available_adapter_names() if _is_adapted(layer) else ()
        yield from ((path, layer, name, configs[name]) for name in names if name in configs)


def _configs(module: nn.Module) -> dict[str, Any]:
    return {name: config for each in module.modules() for name, config in vars(each).get("peft_config", {}).items()}


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer")
