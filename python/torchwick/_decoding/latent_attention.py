"""Attention over a cache that holds a latent in place of keys, and the part of a key that all heads share as values.

A few queries are *absorbed*: they are projected into the latent's space, and attend to it as it is. For many, it is
cheaper to expand the cache into one layer's keys and values for the time of the pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torchwick._decoding import sparse_attention
from torchwick._decoding.indexer import Choice
from torchwick._decoding.kv_cache import KVCache
from torchwick._decoding.step import Step
from torchwick._extension import native

_MOST_ABSORBED_QUERIES = 32
# The limit of csrc/ir/families.h.
_LARGEST_DEPTH = 512


class Expansion(NamedTuple):
    """How a layer makes its keys and values."""

    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    # (heads, outputs, latent), if it is only this matmul. A head's outputs are its key's own part, and then its value.
    weight: Tensor | None


def _for_each_head(inputs: Tensor, weight: Tensor) -> Tensor:
    """(rows, heads, width, inputs) times (heads, inputs, outputs)."""
    outputs: Tensor = inputs.transpose(0, 1).flatten(1, 2).bmm(weight).unflatten(1, (len(inputs), -1))
    return outputs.transpose(0, 1)


def _shared_products(cache: KVCache, step: Step, query: Tensor, choice: Choice | None) -> Tensor:
    """(rows, heads, width, keys): of the queries' last part with what all heads' keys share."""
    if choice is None or (pages := step.slots.pages(cache.layout)) is None:
        shared = cache.within_reach(step, 1)[:, 0].float()
        products: Tensor = query.float().flatten(1, 2).bmm(shared.mT).unflatten(1, query.shape[1:3])
        return products
    members = choice.members()
    places = pages.places(members.flatten(1)).view(members.shape)
    shared = native.read_slots(cache.tensors[1].flatten(0, -2), places).float()
    return (query.float().transpose(1, 2) @ shared.mT).transpose(1, 2)


def _attend_absorbed(
    cache: KVCache, step: Step, query: Tensor, weight: Tensor, choice: Choice | None, scoring: dict[str, Any]
) -> Tensor:
    own = query.shape[3] - cache.shape.value_depth
    scale = query.shape[3] ** -0.5 if scoring["scale"] is None else scoring["scale"]
    # The kernel takes keys as deep as its values, so the shared part's scores come as a bias.
    scoring = scoring | {"scale": scale, "bias": _shared_products(cache, step, query[..., own:], choice) * scale}
    absorbed = _for_each_head(query[..., :own], weight[:, :own])
    latent = KVCache(cache.shape, cache.layout, [cache.tensors[0]] * 2)
    if choice is None:
        mixed = latent.attend(step, absorbed, None, native.Scoring(**scoring))
    else:
        mixed = sparse_attention.attend(latent, step, absorbed, None, choice, **scoring)
    return _for_each_head(mixed, weight[:, own:].mT)


def attend(
    cache: KVCache, step: Step, query: Tensor, expansion: Expansion, choice: Choice | None, **scoring: Any
) -> Tensor:
    """Over a cache that has the step's latents already."""
    depth, reads_few = cache.shape.key_depth, choice is not None and step.slots.pages(cache.layout) is not None
    can_absorb = scoring["soft_cap"] is None and depth % 4 == 0 and depth <= _LARGEST_DEPTH
    if expansion.weight is not None and can_absorb and (reads_few or query.shape[2] <= _MOST_ABSORBED_QUERIES):
        return _attend_absorbed(cache, step, query, expansion.weight, choice, scoring)
    key, value = expansion.expand(cache.within_reach(step, 0), cache.within_reach(step, 1))
    if choice is not None:
        return sparse_attention.attend_masked(step, query, key, value, choice, **scoring)
    return native.attend_between(query, key, value, *step.slots.visible(None), native.Scoring(**scoring))
