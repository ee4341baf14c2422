"""LongRoPE has two sets of frequencies. transformers picks one on the host, by the longest position of a pass."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._hf.traits import prepares_its_own_inputs

_THRESHOLD = "original_max_position_embeddings"


def modules_of(model: Any) -> list[Any]:
    """The config is asked first, since each call of `generate()` comes here."""
    if (getattr(model.config.get_text_config(), "rope_parameters", None) or {}).get("rope_type") != "longrope":
        return []
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def long_frequencies(model: Any) -> list[torch.Tensor]:
    return [
        ROPE_INIT_FUNCTIONS["longrope"](each.config, model.device, seq_len=each.config.rope_parameters[_THRESHOLD] + 1)[
            0
        ]
        for each in modules_of(model)
    ]


def changes_at(model: Any, has_long_rope: bool) -> int | None:
    return int(modules_of(model)[0].config.rope_parameters[_THRESHOLD]) if has_long_rope else None


def restarts_after(model: Any, has_long_rope: bool) -> int | None:
    """Phi's preparation of its inputs drops the cache at the threshold, so that all keys have the new frequencies."""
    return getattr(model.config, _THRESHOLD, None) if has_long_rope and prepares_its_own_inputs(model) else None


@contextlib.contextmanager
def _with_frequencies(module: Any, frequencies: torch.Tensor) -> Iterator[None]:
    """Only this thread sees them, since others may be running the same module."""
    twin, thread, usual = copy.copy(module), threading.get_ident(), module.forward
    twin._buffers = dict(module._buffers)
    twin.rope_type, twin.inv_freq = "default", frequencies

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (twin.forward if threading.get_ident() == thread else usual)(*args, **kwargs)

    module.forward = forward
    try:
        yield
    finally:
        del module.forward


@contextlib.contextmanager
def chosen_on_device(model: Any, frequencies: list[torch.Tensor], step: Step) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, long in zip(modules_of(model) if frequencies else [], frequencies, strict=True):
            if "forward" in vars(module):
                raise native.NotRecordableError("the `forward` of its LongRoPE has been replaced")
            is_long = step.horizon > module.config.rope_parameters[_THRESHOLD]
            stack.enter_context(_with_frequencies(module, torch.where(is_long, long, module.original_inv_freq)))
        yield
