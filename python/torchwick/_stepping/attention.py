"""The attention function that a model uses while a step is recorded."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers

from torchwick._decoding.step import Step, current_step
from torchwick._extension import native
from torchwick._stepping.step_cache import StepCache

_NAME = "torchwick"
_WITHOUT_EFFECT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}

# Some models do not hand their keyword arguments down to attention.
_current: ContextVar[StepCache] = ContextVar("torchwick_cache")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    others.update(attention_mask=attention_mask, dropout=dropout or None)
    for name, argument in others.items():
        if name not in _WITHOUT_EFFECT and argument is not None and argument is not False:
            raise NotImplementedError(f"its attention takes `{name}`")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotImplementedError("its attention is not causal")
    scoring = native.Scoring(scale=scaling, soft_cap=softcap or None, sinks=s_aux)
    return _current.get().attend(query, key, value, scoring, sliding_window).transpose(1, 2), None


transformers.AttentionInterface.register(_NAME, _attend)


@contextlib.contextmanager
def running_as_step(model: Any, step: Step, cache: StepCache) -> Iterator[None]:
    """Meanwhile, the model attends through this cache, and its recurrences follow this step."""
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    usual = [
        (config, config._attn_implementation)
        for config in configs.values()
        if isinstance(config, transformers.PreTrainedConfig)
    ]
    entered_cache, entered_step = _current.set(cache), current_step.set(step)
    try:
        for config, _ in usual:
            config._attn_implementation_internal = _NAME
        yield
    finally:
        _current.reset(entered_cache)
        current_step.reset(entered_step)
        for config, implementation in usual:
            config._attn_implementation_internal = implementation
