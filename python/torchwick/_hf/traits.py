"""Questions about a transformers model that its structure answers."""

from typing import Any

import transformers


def has_tower(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def prepares_its_own_inputs(model: Any) -> bool:
    return type(model).prepare_inputs_for_generation is not transformers.GenerationMixin.prepare_inputs_for_generation
