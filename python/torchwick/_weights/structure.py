"""Finds the parts of a transformers model."""

from typing import Any


def without_peft(model: Any) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def has_tower(model: Any) -> bool:
    return model.config.get_text_config() is not model.config
