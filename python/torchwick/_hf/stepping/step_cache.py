"""The cache object that a model gets while a step is recorded. Through it, each layer names the state that it means."""

from collections.abc import Mapping, Set
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from torchwick._decoding.kv_cache import KVCache, KVShape
from torchwick._decoding.recurrent import ConvolutionShape, RecurrentShape
from torchwick._decoding.state import Name, Shape
from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._hf.stepping.known_caches import is_known_cache
from torchwick._hf.stepping.known_code import calling_module, is_known_module
from torchwick._hf.stepping.placeholders import CachedKeys, Mask

_MASK_BUILDER = "transformers.masking_utils"


class StepCache(transformers.DynamicCache):
    """Without the `parts` of a state, it only learns their shapes, from a chunk that starts a text."""

    def __init__(self, config: Any, step: Step, parts: Mapping[Name, Any] | None, claimed_length: int | None) -> None:
        # Models show what their masks would hide, and any other state that they keep, in the cache that they ask for.
        usual = transformers.DynamicCache(config=config)
        if not is_known_cache(usual):
            raise native.NotRecordableError(
                "it keeps a kind of state that is not keys, a convolution's or a recurrent one"
            )
        vars(self).update(vars(usual))
        self.shapes: dict[Name, Shape] = {}
        self.layer_devices: dict[int, torch.device] = {}
        # False if a model caches something smaller than its keys, such as a latent, where we keep the keys.
        self.holds_what_is_attended = True
        self.was_asked_its_length = False
        self._step, self._parts, self.claimed_length = step, parts, claimed_length
        self._announced: tuple[int, Tensor, Tensor] | None = None
        self._attended: list[tuple[Tensor, Tensor, Name]] = []
        for name, part in (parts or {}).items():
            if name.kind is not KVShape:
                layer: Any = self.layers[name.layer]
                states = layer.conv_states if name.kind is ConvolutionShape else layer.recurrent_states
                states[name.number], layer.has_previous_state[name.number] = part.tensor, True

    def __getattribute__(self, name: str) -> Any:
        """Its layers are empty, and its length is that before a chunk. Only known code can be trusted with those."""
        if name != "update" and not name.startswith("__") and not is_known_module(calling_module()):
            raise native.NotRecordableError(f"code from outside transformers uses its cache's `{name}`")
        return super().__getattribute__(name)

    def _step_for(self, layer: int, tensor: Tensor) -> Step:
        self.layer_devices[layer] = tensor.device
        return self._step.on(tensor.device)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        self.was_asked_its_length = True
        if Name(layer_idx, KVShape) in self.shapes or (self._announced and self._announced[0] == layer_idx):
            raise native.NotRecordableError("it reads its cache's length after adding to it")
        return self._step.slots.own[0, 0].long() if self.claimed_length is None else self.claimed_length

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """No mask is really built, so its builder needs no true sizes."""
        return 0 if calling_module() == _MASK_BUILDER else self.get_seq_length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if calling_module() != _MASK_BUILDER:
            raise native.NotRecordableError("it builds an attention mask of its own")
        return query_length, 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Attention stores them, which lets one kernel do both."""
        self._check_attended()
        self._announced = layer_idx, key_states, value_states
        if is_known_module(calling_module()):
            return key_states, value_states
        return CachedKeys.ending_in(key_states), CachedKeys.ending_in(value_states)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, **scoring: Any
    ) -> Tensor:
        """Takes what a model gives its attention function."""
        if scoring["bias"] is not None:
            raise native.NotRecordableError("its attention takes `position_bias`")
        return self._causal_attention(query, key, value, mask, is_causal, scoring)

    def _causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, options: dict[str, Any]
    ) -> Tensor:
        if not is_causal:
            raise native.NotRecordableError("its attention is not causal")
        if not isinstance(mask, Mask) or not mask.is_causal:
            raise native.NotRecordableError("its attention mask is not transformers' causal or sliding-window one")
        key, value = (each.latest if isinstance(each, CachedKeys) else each for each in (key, value))
        (name, is_new), window, scoring = self._name_of(key, value), mask.window, native.Scoring(**options)
        if window != getattr(self.layers[name.layer], "sliding_window", None):
            raise native.NotRecordableError("its attention layers are not those of its cache")
        if torch.is_autocast_enabled("webgpu"):
            query, key, value = (each.to(torch.get_autocast_dtype("webgpu")) for each in (query, key, value))
        self.shapes[name] = KVShape(
            key.shape[1], key.shape[3], value.shape[3], key.dtype, window, has_bias=options["bias"] is not None
        )
        step = self._step_for(name.layer, key)
        if self._parts is None:
            return native.attend_between(query, key, value, *step.slots.visible(window), scoring)
        keys: KVCache = self._parts[name]
        return keys.attend(step, query, (key, value) if is_new else None, scoring)

    def _name_of(self, key: Tensor, value: Tensor) -> tuple[Name, bool]:
        """A layer that shares an earlier one's keys attends to those very tensors."""
        if self._announced is None:
            if shared := [name for keys, values, name in self._attended if keys is key and values is value]:
                return shared[0], False
            raise native.NotRecordableError("it attends to keys that are not those of its cache")
        (layer, cached_key, cached_value), self._announced = self._announced, None
        if Name(layer, KVShape) in self.shapes:
            raise native.NotRecordableError("several of its layers write to one place in its cache")
        self.holds_what_is_attended &= cached_key is key and cached_value is value
        self._attended.append((key, value, Name(layer, KVShape)))
        return Name(layer, KVShape), True

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        name = Name(layer_idx, ConvolutionShape, state_idx)
        if options.get("conv_kernel_size") is None or self._step.tokens.shape[1] == 1:
            raise native.NotRecordableError("its convolution does not keep its past in transformers' usual way")
        self.shapes[name] = ConvolutionShape(conv_states.shape[1], options["conv_kernel_size"], conv_states.dtype)
        step = self._step_for(layer_idx, conv_states)
        return conv_states if self._parts is None else self._parts[name].extend(step, conv_states)

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Any:
        name, step = Name(layer_idx, RecurrentShape, state_idx), self._step_for(layer_idx, recurrent_states)
        if self._parts is not None:
            return self._parts[name].update(step, recurrent_states)
        if not any(recurrent_states.data_ptr() == ours.final.data_ptr() for ours in step.recurrences[-1:]):
            raise native.NotRecordableError("its recurrent layers are neither the gated delta rule nor Mamba-2")
        self.shapes[name] = RecurrentShape(tuple(recurrent_states.shape[1:]), not recurrent_states.is_contiguous())
        return recurrent_states

    def _check_attended(self) -> None:
        if self._announced is not None:
            raise native.NotRecordableError("its layers do not all use transformers' attention interface")

    def check_complete(self, elsewhere: Set[int] = frozenset()) -> None:
        """Another process runs the layers that are `elsewhere`."""
        self._check_attended()
        of_keys = {number for number, layer in enumerate(self.layers) if isinstance(layer, DynamicLayer)}
        if not of_keys or of_keys - elsewhere != {name.layer for name in self.shapes if name.kind is KVShape}:
            raise native.NotRecordableError("its layers do not all use transformers' attention interface")
