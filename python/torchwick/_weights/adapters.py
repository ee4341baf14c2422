"""Reopens a PEFT adapter over the model that it was trained on."""

import json
import warnings
from pathlib import Path
from typing import Any

from torchwick._weights.files import find_file, readable, refusing


def has_file(source: Path | str, name: str) -> bool:
    return find_file(source, name) is not None


def base_of(source: Path | str) -> str | None:
    """None unless the source is an adapter and nothing else."""
    config = None if has_file(source, "config.json") else find_file(source, "adapter_config.json")
    if config is None:
        return None
    with refusing(source, "its adapter_config.json is damaged"):
        base = json.loads(Path(config).read_bytes()).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ValueError("its adapter_config.json has no base_model_name_or_path")
        return base


def attach(model: Any, source: Path | str) -> Any:
    """Returns the model itself, or a PeftModel for a learned prompt, which only that can apply."""
    import peft

    with (
        refusing(source, "the adapter is damaged, or is for another model"),
        readable(source) as name,
        warnings.catch_warnings(),
    ):
        # PEFT would leave them at their initial values.
        warnings.filterwarnings("error", "Found missing adapter keys")
        wrapped = peft.PeftModel.from_pretrained(model, name)
    if wrapped.active_peft_config.is_prompt_learning:
        return wrapped
    # The adapter's layers are in the model now. This makes transformers save and switch them as its own.
    model._hf_peft_config_loaded = True
    return model
