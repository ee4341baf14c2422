"""Runs a model's own `forward` with our attention and our cache in place of its own."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchwick._extension import native
from torchwick._hf.cache import LayerShape

_NAME = "torchwick"
_WITHOUT_EFFECT = {"position_ids", "cache_position", "use_cache"}


def is_plain_cache(cache: Any) -> bool:
    """Whether it holds keys and values, and nothing else."""
    layers = (DynamicLayer, DynamicSlidingWindowLayer)
    plain = type(cache) is transformers.DynamicCache and not cache.offloading
    return plain and all(type(layer) in layers for layer in cache.layers)


def _windows(config: Any) -> list[int | None]:
    """Models show what their masks would hide, and any other state that they keep, in the cache that they ask for."""
    cache = transformers.DynamicCache(config=config)
    if not is_plain_cache(cache):
        raise NotImplementedError("it keeps more state than keys and values")
    return [getattr(layer, "sliding_window", None) for layer in cache.layers]


class _Pass:
    """One forward pass. Without a cache, it only learns the layers' shapes."""

    def __init__(self, config: Any, slots: torch.Tensor, starts: torch.Tensor, cache: Sequence[torch.Tensor]) -> None:
        self.shapes: list[LayerShape] = []
        self.windows = _windows(config)
        self._slots = slots
        self._cache = cache
        ends = slots.int() + 1
        first = starts.int().unsqueeze(1)
        self._bounds = {size: (first.maximum(ends - size) if size else first, ends) for size in set(self.windows)}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        layer = len(self.shapes)
        if layer >= len(self.windows) or window != self.windows[layer]:
            raise NotImplementedError("its attention layers are not those of its cache")
        if torch.is_autocast_enabled("webgpu"):
            query, key, value = (each.to(torch.get_autocast_dtype("webgpu")) for each in (query, key, value))
        self.shapes.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], key.dtype, window))
        if self._cache:
            key = self._cache[2 * layer].index_copy_(2, self._slots, key)
            value = self._cache[2 * layer + 1].index_copy_(2, self._slots, value)
        output: torch.Tensor = native.attend_between(query, key, value, *self._bounds[window], native.Scoring(scale))
        return output.transpose(1, 2)


# Some models do not hand their keyword arguments down to attention.
_current: ContextVar[_Pass] = ContextVar("torchwick_pass")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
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
    return _current.get().attend(query, key, value, scaling, sliding_window), None


transformers.AttentionInterface.register(_NAME, _attend)


def forward(
    model: Any,
    tokens: torch.Tensor,
    position: torch.Tensor,
    starts: torch.Tensor,
    cache: Sequence[torch.Tensor],
    last: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[LayerShape]]:
    """Puts `tokens` in the cache from slot `position` on, and returns the logits that follow column `last`.

    `starts` is each row's first slot that is not padding. Columns after `last` only fill the chunk.
    """
    slots = position + torch.arange(tokens.shape[1], device=tokens.device)
    real_slots = slots if last is None else slots.minimum(position + last)
    current = _Pass(model.config, slots, starts, cache)
    configs = {
        id(each.config): each.config for each in model.modules() if isinstance(each, transformers.PreTrainedModel)
    }
    usual = [(config, config._attn_implementation) for config in configs.values()]
    entered = _current.set(current)
    try:
        model.config._attn_implementation = _NAME
        outputs = model(
            input_ids=tokens,
            position_ids=(real_slots - starts).clamp(min=0),
            use_cache=False,
            return_dict=True,
            logits_to_keep=1 if last is None else last,
        )
    finally:
        _current.reset(entered)
        for config, implementation in usual:
            config._attn_implementation = implementation
    if len(current.shapes) != len(current.windows):
        raise NotImplementedError("its layers do not all use transformers' attention interface")
    return outputs.logits[:, -1], current.shapes
