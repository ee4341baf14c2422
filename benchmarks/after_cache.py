"""Decoding far into a text, after a cache of random keys. A reference could not prefill so much in good time."""

import statistics
from typing import Any

import torch
from fast_path import decode_with_logits, load
from models import random_tokens, scale_of
from setups import NEW_TOKENS, PROMPT, Figures, Setup

_LABEL = "after a cache"
# Gives each query a few hundred keys that matter, and not all alike.
_KEY_SCALE = 3


def _cache(model: Any, setup: Setup) -> Any:
    """Its recurrent state is that of a short prompt."""
    cache = model(random_tokens(PROMPT).to(setup.device), use_cache=True, logits_to_keep=1).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    _, heads, _, depth = layers[0].keys.shape
    values = torch.randn(1, heads, setup.depth, depth, generator=torch.Generator().manual_seed(0))
    values = values.bfloat16().to(setup.device, layers[0].keys.dtype)
    scale = min(scale_of(setup.shape, norm) for norm in ("input_layernorm", "attn_hyper_connection.hc_norm"))
    for layer in layers:
        layer.keys, layer.values = _KEY_SCALE * values.flip(2), scale * values
        for name, pooled in getattr(layer, "compressed_states", {}).items():
            groups = setup.depth // model.config.indexer_compress_ratio
            layer.compressed_states[name] = values[:, 0, :groups, : pooled.shape[2]].contiguous()
    # Newer versions of transformers take a text's length from these.
    for layer in cache.layers:
        if (count := getattr(layer, "cumulative_length_linear", None)) is not None:
            count.fill_(setup.depth)
    return cache


def write_cache_references(setup: Setup) -> None:
    logits = torch.load(setup.folder / "logits.pt")
    for dtype in ("float32", "bfloat16"):
        model = setup.reference(dtype)
        last = random_tokens(setup.depth + 2)[:, -2:].to(setup.device)
        logits[dtype, _LABEL] = model(last, past_key_values=_cache(model, setup)).logits[0, -1].float().cpu()
    torch.save(logits, setup.folder / "logits.pt")


def rate_after_cache(setup: Setup, model: Any, repeats: int = 3) -> Figures:
    tokens, rates = random_tokens(setup.depth + 2).to(setup.device), []
    for _ in range(repeats):
        # The GPU's clock drops while the cache is made.
        cache = _cache(model, setup)
        logits, rate = decode_with_logits(model, tokens, NEW_TOKENS, warm_up=NEW_TOKENS, past_key_values=cache)
        rates.append(rate)
    return setup.check(logits, _LABEL) | {"deep decode, tok/s": statistics.median(rates)}


def decode_after_cache(setup: Setup) -> Figures:
    return rate_after_cache(setup, load(setup)[0])
