"""`cache_dtype`: whether a model's keys and values are quantised as they are cached."""

from typing import Any

from torchwick._decoding import quantized_cache

# It is saved with the model, and is part of the guard that its recordings are kept by.
_MARK = "_torchwick_quantizes_keys"


def check(cache_dtype: str | None) -> None:
    if cache_dtype is not None and str(cache_dtype).upper() != quantized_cache.BLOCK_TYPE:
        raise ValueError(f"cache_dtype takes 'q8_0', or None for the model's own dtype, not {cache_dtype!r}")


def quantizes_cache(model: Any) -> bool:
    return _MARK in vars(model)


def set_quantizes_cache(model: Any, quantizes: bool) -> None:
    if quantizes:
        vars(model)[_MARK] = True
    else:
        vars(model).pop(_MARK, None)
