"""Questions about a transformers model that its structure answers."""

from typing import Any

import transformers
from _torchwick_startup.chat.model import Sampling


def prepares_its_own_inputs(model: Any) -> bool:
    return type(model).prepare_inputs_for_generation is not transformers.GenerationMixin.prepare_inputs_for_generation


def context_length(model: Any) -> int | None:
    """Users who turn on RoPE scaling often leave `max_position_embeddings` as it was."""
    config = model.config.get_text_config()
    trained = getattr(config, "max_position_embeddings", None)
    # A model without a limit gives -1.
    if trained is None or trained <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    # Llama 3's scaling and LongRoPE come with `max_position_embeddings` already extended.
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn") or not rope.get("factor"):
        return int(trained)
    return int(max(trained, rope["factor"] * rope.get("original_max_position_embeddings", trained)))


def sampling_of(config: Any) -> Sampling:
    """A generation config's settings, with transformers' defaults for those that it lacks."""
    given = {name: value for name in Sampling._fields if (value := getattr(config, name)) is not None}
    return Sampling(**given)
