"""Finds where packed sequences start, for recurrent layers. Attention finds that in the position ids by itself."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer

_BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q")
KEYWORDS = ("seq_idx", *_BOUNDARIES)
# The rows and steps of the latest batch, if that is known to be packed.
_packed_shape: ContextVar[tuple[int, int] | None] = ContextVar("torchwick_packed_shape", default=None)


def mark(
    handed_down: Any,
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Any = None,
    position_ids: Any = None,
    **others: Any,
) -> None:
    """Takes the keywords that a model hands down to its layers, and then its mask builder's arguments."""
    _packed_shape.set(None)
    has_cache = any(isinstance(each, Cache) for each in others.values())
    if inputs_embeds.device.type != "webgpu" or position_ids is None or attention_mask is not None or has_cache:
        return
    if not any(isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=config).layers):
        return
    if (starts := position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).any():
        _packed_shape.set((len(inputs_embeds), inputs_embeds.shape[1]))
        if isinstance(handed_down, dict) and handed_down.get("seq_idx") is None:
            handed_down["seq_idx"] = starts.cumsum(1).int().expand(inputs_embeds.shape[:2])


def is_packed(keywords: dict[str, Any], hidden: Tensor) -> bool:
    """Whether a layer with these arguments may have to keep sequences apart in a recurrence."""
    return any(keywords.get(name) is not None for name in KEYWORDS) or _packed_shape.get() == hidden.shape[:2]


def sequences_in(keywords: dict[str, Any], rows: int, steps: int, device: torch.device) -> Tensor | None:
    """(rows, steps): each token's sequence, if a recurrent layer's keywords say that there are several."""
    boundaries = next((keywords[name] for name in _BOUNDARIES if keywords.get(name) is not None), None)
    if keywords.get("seq_idx") is not None:
        sequences: Tensor = keywords["seq_idx"].to(device).expand(rows, steps)
    elif boundaries is not None:
        places = torch.arange(rows * steps, device=device).view(rows, steps, 1)
        sequences = (places >= boundaries.to(device).flatten()).sum(-1)
    elif not torch.compiler.is_compiling() and _packed_shape.get() == (rows, steps):
        raise refusal("it does not tell all of its recurrent layers where they start")
    else:
        return None
    if not torch.compiler.is_compiling():
        _packed_shape.set((rows, steps))
    return sequences


def refusal(reason: str) -> ValueError:
    return ValueError(f"this model cannot keep packed sequences apart on webgpu: {reason}; pad the batch instead")
