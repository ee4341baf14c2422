"""Keeps a chat's cache between turns, so that nothing is read twice.

A template may rewrite the last reply, for instance to drop its thinking, and the cache must then go back. Keys can be
cut. A window or a recurrent state cannot, so it goes back to a snapshot.
"""

import collections
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.cache_utils import DynamicLayer

from torchwick._hf.cache import copy_of_layer

# One for this turn, and one for the turn before, in case this one is given up.
_MOST_SNAPSHOTS = 2


def shared_length(one: list[int], other: list[int]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (old, new) in enumerate(pairs) if old != new), len(pairs))


@dataclass
class _Snapshot:
    length: int
    # By their numbers, the layers that cannot be cut.
    layers: dict[int, Any]


class History:
    """`cache` holds `tokens`."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._snapshots: collections.deque[_Snapshot] = collections.deque(maxlen=_MOST_SNAPSHOTS)
        self.forget()

    def forget(self) -> None:
        self.cache: Any = transformers.DynamicCache(config=self._config)
        self.tokens: list[int] = []
        self._snapshots.clear()

    def _uncuttable(self) -> dict[int, Any]:
        return {number: layer for number, layer in enumerate(self.cache.layers) if type(layer) is not DynamicLayer}

    @property
    def needs_snapshots(self) -> bool:
        return bool(self._uncuttable())

    def is_whole(self) -> bool:
        lengths = {layer.get_seq_length() for layer in self.cache.layers if isinstance(layer, DynamicLayer)}
        return lengths <= {len(self.tokens)}

    def take_snapshot(self) -> None:
        if not self._snapshots or self._snapshots[-1].length < len(self.tokens):
            layers = {number: copy_of_layer(layer) for number, layer in self._uncuttable().items()}
            self._snapshots.append(_Snapshot(len(self.tokens), layers))

    def go_back(self, length: int) -> None:
        """To `length` tokens, or to the last snapshot that has no more."""
        if length >= len(self.tokens):
            return
        while self._snapshots and self._snapshots[-1].length > length:
            self._snapshots.pop()
        if length == 0 or (self.needs_snapshots and not self._snapshots):
            return self.forget()
        snapshot = self._snapshots[-1] if self.needs_snapshots else _Snapshot(length, {})
        for number, layer in enumerate(self.cache.layers):
            if number in snapshot.layers:
                self.cache.layers[number] = copy_of_layer(snapshot.layers[number])
            else:
                layer.crop(snapshot.length - len(self.tokens))
        self.tokens = self.tokens[: snapshot.length]
