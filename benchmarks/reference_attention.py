"""Attention for the reference model, where transformers' usual one does not serve."""

import functools
import sys

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

_QUERIES_AT_ONCE = 1024


def _rounded_to_q8_0(tensor: torch.Tensor) -> torch.Tensor:
    blocks = tensor.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks / scales).round() * scales.half()).flatten(-2).to(tensor.dtype)


def _attend(module, query, key, value, attention_mask, *, rounds_keys: bool, **options):
    """Only a model's own eager function knows its sinks. That keeps all scores, so it takes some queries at a time."""
    if rounds_keys:
        key, value = _rounded_to_q8_0(key), _rounded_to_q8_0(value)
    if options.get("s_aux") is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    pieces = zip(query.split(_QUERIES_AT_ONCE, 2), attention_mask.split(_QUERIES_AT_ONCE, 2), strict=True)
    return torch.cat([eager(module, some, key, value, mask, **options)[0] for some, mask in pieces], dim=1), None


def use_in(model: transformers.PreTrainedModel, rounds_keys: bool) -> None:
    """The model then always makes masks, with its windows. Without one, f32 attention would keep all scores too."""
    name = "rounded_reference" if rounds_keys else "reference"
    transformers.AttentionInterface.register(name, functools.partial(_attend, rounds_keys=rounds_keys))
    transformers.AttentionMaskInterface.register(name, eager_mask)
    model.config._attn_implementation = name
