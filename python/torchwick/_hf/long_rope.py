"""LongRoPE has two sets of frequencies. transformers picks one on the host, by the longest position of a pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from torchwick._decoding.step import Step
from torchwick._hf.traits import prepares_its_own_inputs

_THRESHOLD = "original_max_position_embeddings"


def _modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def long_frequencies(model: Any) -> list[torch.Tensor]:
    return [
        ROPE_INIT_FUNCTIONS["longrope"](each.config, model.device, seq_len=each.config.rope_parameters[_THRESHOLD] + 1)[
            0
        ]
        for each in _modules(model)
    ]


def changes_at(model: Any, has_long_rope: bool) -> int | None:
    return int(_modules(model)[0].config.rope_parameters[_THRESHOLD]) if has_long_rope else None


def rereads_after(model: Any, has_long_rope: bool) -> int | None:
    """Phi's preparation of its inputs drops the cache at the threshold, so that all keys have the new frequencies."""
    return getattr(model.config, _THRESHOLD, None) if has_long_rope and prepares_its_own_inputs(model) else None


@contextlib.contextmanager
def chosen_on_device(model: Any, frequencies: list[torch.Tensor], step: Step) -> Iterator[None]:
    modules = _modules(model) if frequencies else []
    usual = [module.inv_freq for module in modules]
    try:
        for module, long in zip(modules, frequencies, strict=True):
            is_long = step.horizon + step.offsets.max() > module.config.rope_parameters[_THRESHOLD]
            module.rope_type, module.inv_freq = "default", torch.where(is_long, long, module.original_inv_freq)
        yield
    finally:
        for module, own in zip(modules, usual, strict=True):
            module.rope_type, module.inv_freq = "longrope", own
