"""The cache object of an encoder-decoder model's step."""

from collections.abc import Mapping, Set
from typing import Any

import transformers
from torch import Tensor

from torchwick._decoding.cross_cache import CrossCache
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.state import Name
from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._hf.stepping.placeholders import Mask
from torchwick._hf.stepping.step_cache import StepCache


class DecoderStepCache(StepCache):
    """`layers` are the empty ones of the decoder's own cache."""

    def __init__(
        self,
        config: Any,
        step: Step,
        parts: Mapping[Name, Any] | None,
        layers: list[Any],
        cross: Mapping[int, CrossCache],
    ) -> None:
        super().__init__(config, step, parts, claimed_length=None)
        self.layers, self._cross = layers, cross
        # For each attention to the source: whether the source's padding is hidden.
        self.hides_padding: set[bool] = set()
        self._stretched: list[Tensor] = []

    def with_cross_attention(self) -> Any:
        """What the model gets. Its layers find their keys of the source made already."""
        of_source = transformers.DynamicCache()
        for own in self._cross.values():
            layer = transformers.cache_utils.DynamicLayer()
            layer.keys, layer.values, layer.is_initialized = own.keys, own.values, True
            of_source.layers.append(layer)
        both: Any = transformers.EncoderDecoderCache(self, of_source)
        # These go by who calls them.
        both.get_mask_sizes, both.get_query_offset = self.get_mask_sizes, self.get_query_offset
        return both

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        added = self._step.tokens.shape[1] if Name(layer_idx, KVShape) in self.shapes else 0
        return self._step.slots.own[0, 0].long() + added

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """A model that adds a bias to its scores sizes that by the keys, so these look as long as the cache."""
        latest = super().update(key_states, value_states, layer_idx)
        if self._parts is None or not self._parts[Name(layer_idx, KVShape)].shape.has_bias:
            return latest
        self._stretched = [each.expand(-1, -1, self._step.slots.reach, -1) for each in latest]
        return tuple(self._stretched)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, **scoring: Any
    ) -> Tensor:
        if own := next((each for each in self._cross.values() if each.keys is key and each.values is value), None):
            if mask is not None and not (isinstance(mask, Mask) and mask.hides_only_padding):
                raise native.NotRecordableError("its cross-attention's mask hides more than the source's padding")
            self.hides_padding.add(mask is not None)
            return own.attend(query, native.Scoring(**scoring))
        if self._announced and self._stretched and key is self._stretched[0] and value is self._stretched[1]:
            _, key, value = self._announced
        return self._causal_attention(query, key, value, mask, is_causal, scoring)

    def check_complete(self, elsewhere: Set[int] = frozenset()) -> None:
        super().check_complete(elsewhere)
        if not self.holds_what_is_attended or len(self.hides_padding) != 1:
            raise native.NotRecordableError("its decoder does not attend to its cache and its source in the usual way")
