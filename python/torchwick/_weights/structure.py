"""Finds the parts of a model."""

from collections.abc import Mapping
from typing import Any

from torch import nn


class Pipeline(nn.ModuleDict):
    """The models of a diffusers pipeline, which share the GPU's memory."""


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not isinstance(components := getattr(model, "components", None), Mapping):
        raise TypeError(f"optimize takes a torch.nn.Module or a diffusers pipeline, not a {type(model).__name__}")
    models = [(name, each) for name, each in components.items() if isinstance(each, nn.Module)]
    # Weights leave the GPU in this order.
    return Pipeline(dict(sorted(models, key=lambda each: is_autoencoder(each[1]))))


def models_in(model: nn.Module) -> list[nn.Module]:
    return list(model.values()) if isinstance(model, Pipeline) else [model]


def is_autoencoder(model: nn.Module) -> bool:
    return hasattr(model, "decode")


def can_generate(model: Any) -> bool:
    """Asked without importing transformers, which other models do not need."""
    return any(each.__name__ == "GenerationMixin" for each in type(model).__mro__)


def encoders_in(model: nn.Module) -> list[nn.Module]:
    """Its outermost models from transformers, unless they generate or serve a pipeline, which calls them rarely."""
    if can_generate(model) or isinstance(model, Pipeline):
        return []
    if any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__):
        return [model]
    return [encoder for child in model.children() for encoder in encoders_in(child)]


def is_causal_lm(model: Any) -> bool:
    return can_generate(model) and not model.config.is_encoder_decoder


def without_peft(model: Any) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def has_tower(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def adapter_parameters(model: nn.Module) -> set[nn.Parameter]:
    """What PEFT has added beside the layers that it wraps."""
    return {
        parameter
        for wrapper in model.modules()
        if hasattr(wrapper, "adapter_layer_names")
        for name, parameter in wrapper.named_parameters()
        if not name.startswith(("base_layer.", "original_module."))
    }


def blocks_in(model: nn.Module) -> list[nn.Module]:
    """Its repeated blocks: the innermost members of its lists that have several matrices."""
    adapters = adapter_parameters(model)

    def find(module: nn.Module, is_listed: bool) -> list[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        inner = [block for child in module.children() for block in find(child, is_list)]
        if inner or not is_listed or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return inner
        return [module] if sum(each.dim() > 1 and each not in adapters for each in module.parameters()) > 1 else []

    return find(model, is_listed=False)


def blocks_to_compile(model: nn.Module) -> list[nn.Module]:
    """A decoder is left to `generate()`, which traces it itself. A model without blocks is compiled whole."""
    parts = [without_peft(each) for each in models_in(model)]
    parts = [each.get_encoder() if can_generate(each) else each for each in parts if not is_causal_lm(each)]
    return [block for part in parts for block in blocks_in(part) or [part]]
