"""The keys and values of one call to `generate()`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from torchwick._decoding.sizes import round_up_coarsely
from torchwick._hf.slow_loop import NeedsSlowLoopError

# What transformers calls the cache, in `generate()` and in its result.
CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

_SMALLEST_CAPACITY = 512


@dataclass(frozen=True)
class LayerShape:
    heads: int
    key_depth: int
    value_depth: int
    dtype: torch.dtype
    # How many of the latest slots it attends to, if not all.
    window: int | None


def _serves(layer: Any, shape: LayerShape, rows: int, length: int) -> bool:
    """Whether a layer of a transformers cache holds, and will go on holding, every slot that the model attends to."""
    if getattr(layer, "sliding_window", math.inf) < (shape.window or math.inf) or layer.get_seq_length() != length:
        return False
    if length == 0:
        return True
    slots = layer.keys.shape[2]
    expected = [(rows, shape.heads, slots, depth) for depth in (shape.key_depth, shape.value_depth)]
    needed = min(length, shape.window - 1) if shape.window else length
    return needed <= slots <= length and [layer.keys.shape, layer.values.shape] == expected


def check_fit(source: Any, shapes: Sequence[LayerShape], rows: int) -> None:
    length = source.get_seq_length()
    # An empty cache may add its layers as it fills.
    has_all_layers = len(source.layers) == len(shapes) or not (length or source.layers)
    if not has_all_layers or not all(_serves(*pair, rows, length) for pair in zip(source.layers, shapes, strict=False)):
        raise NeedsSlowLoopError("its cache was made for another model, window or batch")


class Cache:
    """Two (rows, heads, capacity, depth) tensors a layer. Slots past `length` hold nothing of meaning."""

    def __init__(self, shapes: Sequence[LayerShape], rows: int, device: torch.device) -> None:
        self.length = 0
        self.capacity = 0
        self.tensors = [
            torch.empty(rows, shape.heads, 0, depth, dtype=shape.dtype, device=device)
            for shape in shapes
            for depth in (shape.key_depth, shape.value_depth)
        ]

    def reserve(self, slots: int) -> None:
        if slots <= self.capacity:
            return
        self.capacity = round_up_coarsely(slots, _SMALLEST_CAPACITY)
        for number, old in enumerate(self.tensors):
            self.tensors[number] = old.new_empty(*old.shape[:2], self.capacity, old.shape[3])
            if self.length:
                self.tensors[number][:, :, : self.length] = old[:, :, : self.length]

    def read_from(self, source: Any) -> None:
        """A sliding layer of a transformers cache holds only the latest slots, which are all that it attends to."""
        self.length = source.get_seq_length()
        if self.length:
            stored = (tensor for layer in source.layers for tensor in (layer.keys, layer.values))
            for own, theirs in zip(self.tensors, stored, strict=True):
                own[:, :, self.length - theirs.shape[2] : self.length] = theirs

    def move_into(self, target: Any) -> None:
        """Gives a transformers cache the slots that it lacks, freeing each layer on the way."""
        new = slice(target.get_seq_length(), self.length)
        for layer in range(len(self.tensors) // 2):
            target.update(self.tensors.pop(0)[:, :, new], self.tensors.pop(0)[:, :, new], layer)
