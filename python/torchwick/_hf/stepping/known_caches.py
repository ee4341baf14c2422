"""Which of transformers' caches our state can stand in for."""

from typing import Any

import transformers
from transformers import cache_utils
from transformers.generation.utils import GenerateDecoderOnlyOutput

# What transformers calls the cache, in `generate()` and in its result.
CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

# What a layer calls its indexer's state.
INDEXER = "indexer"

# Not every version has all of these.
_KNOWN_LAYERS = tuple(
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        "DynamicCompressedLayer",
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    )
)


def is_known_cache(cache: Any) -> bool:
    """Whether it holds only the kinds of state that we have."""
    plain = type(cache) is transformers.DynamicCache and not cache.offloading
    return plain and all(type(each) in _KNOWN_LAYERS and not getattr(each, "record_past", 0) for each in cache.layers)
