"""The attention and mask functions that a model finds in transformers' registries while it runs as a step.

`_patches/transformers.py` swaps them in, and only for the thread that runs the step.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, cast

import torch
from transformers import masking_utils

from torchwick._decoding.step import Step, current_step
from torchwick._extension import native
from torchwick._hf.stepping.known_code import is_known, is_transformers_own
from torchwick._hf.stepping.placeholders import ChosenKeys, Mask, PaddingMask, TokenCounts
from torchwick._hf.stepping.step_cache import StepCache

# transformers' own attention functions take the window from the mask.
_WITHOUT_EFFECT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "sliding_window"}

# Some models do not hand their keyword arguments down to attention.
_current: ContextVar[StepCache] = ContextVar("torchwick_cache")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if isinstance(attention_mask, Mask) and others.get("indices") is attention_mask.chosen:
        others.pop("indices", None)
    for name, argument in (others | {"dropout": dropout or None}).items():
        if name not in _WITHOUT_EFFECT and argument is not None and argument is not False:
            raise native.NotRecordableError(f"its attention takes `{name}`")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scoring = {"scale": scaling, "soft_cap": softcap or None, "sinks": s_aux, "bias": position_bias}
    return _current.get().attention(query, key, value, attention_mask, is_causal, **scoring).transpose(1, 2), None


def _is_same_rule(one: Any, other: Any) -> bool:
    """transformers builds a mask's rule from closures, anew for each forward pass. `...` matches any value."""
    if isinstance(other, tuple):
        return isinstance(one, tuple) and len(one) == len(other) and all(map(_is_same_rule, one, other))
    if not callable(other):
        return other is ... or (type(one) is type(other) and one == other)
    held = [tuple(cell.cell_contents for cell in getattr(each, "__closure__", None) or ()) for each in (one, other)]
    return getattr(one, "__code__", None) is other.__code__ and _is_same_rule(*held)


def _mask(mask_function: Any, attention_mask: Any = None, local_size: int | None = None, **_sizes: Any) -> Mask:
    causal = masking_utils.causal_mask_function
    usual = causal if local_size is None else masking_utils.sliding_window_causal_mask_function(local_size)
    # A picture's tokens may see each other. A step marks no token as one, so that rule adds nothing.
    with_pictures = masking_utils.or_masks(usual, masking_utils.blockwise_overlay(cast(torch.Tensor, ...)))
    # The models that need a claimed length make a padding mask of ones from it.
    hides_tokens = not isinstance(attention_mask, PaddingMask | None) and _current.get().claimed_length is None
    is_causal = any(_is_same_rule(mask_function, each) for each in (usual, with_pictures))
    sees_all = mask_function is masking_utils.bidirectional_mask_function
    return Mask.of(is_causal and not hides_tokens, local_size, sees_all and isinstance(attention_mask, PaddingMask))


def token_counts(config: Any, inputs_embeds: torch.Tensor, attention_mask: Any, *_: Any, **__: Any) -> TokenCounts:
    """Takes the arguments of `create_compression_mask`."""
    if not isinstance(attention_mask, PaddingMask | None):
        raise native.NotRecordableError("its indexer has a mask of the model's own")
    return TokenCounts.make()


def mask_of_chosen(config: Any, topk_indices: Any, *_: Any, **__: Any) -> Mask:
    """Takes the arguments of `build_attention_mask_from_topk`."""
    if not isinstance(topk_indices, ChosenKeys):
        raise native.NotRecordableError(TokenCounts.refusal)
    return topk_indices.as_mask()


def current_cache() -> StepCache:
    return _current.get()


def _in_place_of(usual: Callable[..., Any], ours: Callable[..., Any], kind: str) -> Callable[..., Any]:
    if usual is ours:
        return ours
    if not is_transformers_own(usual):
        name = getattr(usual, "__name__", type(usual).__name__)
        raise native.NotRecordableError(f"its {kind} function, `{name}`, is not one of transformers' own")
    # Such as `repeat_kv`, or `scaled_dot_product_attention`, which some libraries replace with an approximation.
    code = inspect.unwrap(usual)
    for name in code.__code__.co_names:
        called = code.__globals__.get(name, getattr(torch.nn.functional, name, None))
        if callable(called) and not is_known(called):
            raise native.NotRecordableError(f"its {kind} function calls `{name}`, which has been replaced")
    return ours


def attention_in_place_of(usual: Callable[..., Any]) -> Callable[..., Any]:
    return _in_place_of(usual, _attend, "attention")


def mask_in_place_of(usual: Callable[..., Any]) -> Callable[..., Any]:
    return _in_place_of(usual, _mask, "mask")


@contextlib.contextmanager
def running_as_step(step: Step, cache: StepCache) -> Iterator[None]:
    """Meanwhile, on this thread, models attend through this cache, and their recurrences follow this step."""
    entered_cache, entered_step = _current.set(cache), current_step.set(step)
    try:
        yield
    finally:
        _current.reset(entered_cache)
        current_step.reset(entered_step)
