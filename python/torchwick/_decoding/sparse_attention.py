"""Attention that reads only the keys that an indexer has chosen. Each query is a row, whose pages are its groups."""

from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.indexer import Choice
from torchwick._decoding.kv_cache import KVCache
from torchwick._decoding.step import Step
from torchwick._extension import native


def attend_masked(step: Step, query: Tensor, key: Tensor, value: Tensor, choice: Choice, **scoring: Any) -> Tensor:
    """For keys that have no pages. It gives the same result, and reads them all."""
    hidden = torch.full((*choice.counts.shape, key.shape[2]), -torch.inf, dtype=torch.float32, device=key.device)
    mask = hidden.scatter(2, choice.members().long(), 0.0)[:, None]
    scoring["bias"] = mask if scoring.get("bias") is None else mask + scoring["bias"]
    first, end = step.slots.visible(None)
    end = end.where(choice.counts[:, None] > 0, 0)
    return native.attend_between(query, key, value, first, end, native.Scoring(**scoring))


def attend(
    cache: KVCache, step: Step, query: Tensor, new: tuple[Tensor, Tensor] | None, choice: Choice, **scoring: Any
) -> Tensor:
    """First stores any `new` keys and values. With pages, a bias is (rows, heads, width, chosen keys)."""
    if new:
        # Attention may take over a write of one key for each of its rows, and no row would then see another's key.
        for columns in (slice(None),) if query.shape[2] == 1 else (slice(1), slice(1, None)):
            cache.append(step, new, columns)
    if (pages := step.slots.pages(cache.layout)) is None:
        return attend_masked(step, query, cache.tensors[0], cache.tensors[1], choice, **scoring)

    def by_query(values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(0, 1)

    if scoring.get("bias") is not None:
        scoring["bias"] = by_query(scoring["bias"])[:, :, None]
    starts = by_query(pages.places(choice.firsts.flatten(1)).unflatten(2, choice.firsts.shape[1:]))
    (keys, values), ends = (each.flatten(0, -2) for each in cache.tensors), choice.counts.reshape(-1, 1, 1)
    arguments = keys, values, starts, choice.group, torch.zeros_like(ends), ends, native.Scoring(**scoring)
    outputs = native.attend_paged(by_query(query)[:, :, None], *arguments)[:, :, 0]
    return torch.unflatten(outputs, 0, choice.counts.shape).transpose(1, 2)
