"""Tells which adapters a model applies, without importing PEFT or transformers."""

from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchwick._weights.structure import without_peft


def source_of(model: Any) -> str:
    """What `load` was given, which may be an adapter with a tokenizer of its own. Empty if there is none."""
    inner = without_peft(model)
    return str(getattr(inner, "_torchwick_source", None) or getattr(getattr(inner, "config", None), "name_or_path", ""))


def is_adapter_layer(module: nn.Module) -> bool:
    """One of PEFT's, which adds to its `base_layer`."""
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def adapters_applied_by(layer: Any) -> list[str]:
    """Those that it applies as it runs. Once any is merged into its weights, it applies no other."""
    if layer.disable_adapters or layer.merged:
        return []
    tables = [getattr(layer, name) for name in layer.adapter_layer_names]
    return [name for name in layer.active_adapters if any(name in table for table in tables)]


def settle_adapters(model: nn.Module) -> None:
    """A disabled layer takes a merged adapter out of its weights when it next runs. A writer needs that done first."""
    layer: Any
    for layer in filter(is_adapter_layer, model.modules()):
        if layer.disable_adapters and layer.merged:
            layer.unmerge()


def tensors_held_by(model: nn.Module) -> list[Tensor]:
    """Also those in plain attributes, lists and dicts. The adapter of a tied output keeps views of the embedding's."""
    return [each for module in model.modules() for each in pytree.tree_leaves(vars(module)) if isinstance(each, Tensor)]
