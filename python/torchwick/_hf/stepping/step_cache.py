"""The cache object that a model gets while a step is recorded. Through it, each layer names the state that it means."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from torchwick._decoding import indexer, latent_attention, sparse_attention
from torchwick._decoding.indexer import IndexShape, TailShape
from torchwick._decoding.kv_cache import KVCache, KVShape
from torchwick._decoding.latent_attention import Expansion
from torchwick._decoding.recurrent import ConvolutionShape, RecurrentShape, TokensShape
from torchwick._decoding.state import Name, Shape
from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._hf.stepping.known_caches import INDEXER, is_known_cache
from torchwick._hf.stepping.known_code import calling_module, calling_object, is_known_module
from torchwick._hf.stepping.placeholders import CachedKeys, Mask, TokenCounts

_MASK_BUILDER = "transformers.masking_utils"


def _is_latest_recurrence(step: Step, state: Tensor) -> bool:
    return any(state.data_ptr() == ours.final.data_ptr() for ours in step.recurrences[-1:])


class _Expanded(NamedTuple):
    """The keys and values that a layer has made of what it gave its cache."""

    cached: tuple[Tensor, Tensor]
    key: Tensor
    value: Tensor
    expansion: Expansion


class StepCache(transformers.DynamicCache):
    """Without the `parts` of a state, it only learns their shapes, from a chunk that starts a text.

    Unless it `follows_indexer`, attention reads all keys, which only the guesses of an MTP head can afford.
    """

    def __init__(
        self,
        config: Any,
        step: Step,
        parts: Mapping[Name, Any] | None,
        claimed_length: int | None,
        *,
        follows_indexer: bool = True,
    ) -> None:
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
        self._follows_indexer = follows_indexer
        self._announced: tuple[int, Tensor, Tensor] | None = None
        self._attended: list[tuple[Tensor, Tensor, Name]] = []
        self._expanded: _Expanded | None = None
        for name, part in (parts or {}).items():
            if not issubclass(name.kind, KVShape | TailShape):
                layer: Any = self.layers[name.layer]
                states = layer.recurrent_states if name.kind is RecurrentShape else layer.conv_states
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

    def note_expansion(
        self, layer: Any, expand: Callable[..., Any], cached: tuple[Tensor, Tensor], key: Tensor, value: Tensor
    ) -> None:
        """`expand`, the `expand_kv` of this layer, has made the key and the value."""
        if not self._announced or not cached[1].numel():
            return
        if cached[0] is self._announced[1] and cached[1] is self._announced[2]:
            linear = getattr(layer, "kv_b_proj", None)
            is_plain = type(linear) is torch.nn.Linear and linear.bias is None and "forward" not in vars(linear)
            weight = layer.kv_b_proj.weight.unflatten(0, (key.shape[1], -1)) if is_plain else None
            self._expanded = _Expanded(cached, key, value, Expansion(expand, weight))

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
        window, scoring, latent = mask.window, native.Scoring(**options), self._latent_of(query, key, value, mask)
        cached = latent.cached if latent else (key, value)
        name, is_new = self._name_of(*cached)
        if window != getattr(self.layers[name.layer], "sliding_window", None):
            raise native.NotRecordableError("its attention layers are not those of its cache")
        if torch.is_autocast_enabled("webgpu"):
            dtype = torch.get_autocast_dtype("webgpu")
            query, key, value = (each.to(dtype) for each in (query, key, value))
            cached = (cached[0].to(dtype), cached[1].to(dtype)) if latent else (key, value)
        sizes, has_bias = (cached[0].shape[1], cached[0].shape[3], cached[1].shape[3]), options["bias"] is not None
        self.shapes[name] = KVShape(*sizes, key.dtype, window, has_bias=has_bias, is_latent=latent is not None)
        step = self._step_for(name.layer, key)
        if self._parts is None:
            return native.attend_between(query, key, value, *step.slots.visible(window), scoring)
        keys: KVCache = self._parts[name]
        choice = None if mask.chosen is None or not self._follows_indexer else mask.chosen.choice
        choice = choice and choice.to(key.device)
        if latent:
            keys.append(step, cached)
            return latent_attention.attend(keys, step, query, latent.expansion, choice, **options)
        if choice:
            return sparse_attention.attend(keys, step, query, cached if is_new else None, choice, **options)
        return keys.attend(step, query, cached if is_new else None, scoring)

    def _latent_of(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> _Expanded | None:
        """None unless the layer attends to just what it has expanded. A window's ring cannot be expanded in order."""
        latent, self._expanded = self._expanded, None
        is_as_made = latent is not None and latent.key is key and latent.value is value
        return latent if is_as_made and key.shape[1] == query.shape[1] and mask.window is None else None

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
        steps, filler = options.get("conv_kernel_size"), getattr(calling_object(), "eos_token_id", None)
        if steps and conv_states.is_floating_point() and conv_states.dim() == 3:
            shape = ConvolutionShape(conv_states.shape[1], steps, conv_states.dtype)
        elif steps and conv_states.dtype == torch.long and conv_states.dim() == 2 and type(filler) is int:
            # N-grams start anew after an end token, so that stands for what lies before a text.
            shape = TokensShape(1, steps, conv_states.dtype, filler)
        else:
            raise native.NotRecordableError("its convolution does not keep its past in transformers' usual way")
        name = Name(layer_idx, type(shape), state_idx)
        self.shapes[name] = shape
        step = self._step_for(layer_idx, conv_states)
        return conv_states if self._parts is None else self._parts[name].extend(step, conv_states)

    def padding_of_chunk(self) -> Tensor | None:
        """The mask for recurrent layers. Our state leaves padding out by itself, but n-grams read a chunk's tokens."""
        has_ngrams = any(name.kind is TokensShape for name in self._parts or ())
        is_chunk = self._step.tokens.shape[1] > 1 and not self._step.has_drafts
        return self._step.is_real if has_ngrams and is_chunk else None

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Any:
        name, step = Name(layer_idx, RecurrentShape, state_idx), self._step_for(layer_idx, recurrent_states)
        if self._parts is not None:
            return self._parts[name].update(step, recurrent_states)
        if not _is_latest_recurrence(step, recurrent_states):
            raise native.NotRecordableError("its recurrent layers are neither the gated delta rule nor Mamba-2")
        self.shapes[name] = RecurrentShape(tuple(recurrent_states.shape[1:]), not recurrent_states.is_contiguous())
        return recurrent_states

    def get_compression_tail(self, layer_idx: int, name: str = INDEXER) -> Tensor | None:
        part = (self._parts or {}).get(Name(layer_idx, TailShape))
        return None if part is None else cast(Tensor, part.tensor)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = INDEXER,
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        TokenCounts.check(attention_mask)
        if not self._follows_indexer:
            return states
        own, step = Name(layer_idx, IndexShape), self._step_for(layer_idx, states)
        is_grouped = group_size == 1 if tail is None else _is_latest_recurrence(step, tail)
        has_place = name == INDEXER and own not in self.shapes and hasattr(self.layers[layer_idx], "compressed_states")
        if not is_grouped or not has_place:
            raise native.NotRecordableError(TokenCounts.refusal)
        self.shapes[own] = IndexShape.of(states.shape[2], group_size, states.dtype)
        if tail is not None:
            self.shapes[Name(layer_idx, TailShape)] = TailShape(tuple(tail.shape[1:]), False, tail.dtype)
        if self._parts is None:
            return states
        if tail is not None:
            self._parts[Name(layer_idx, TailShape)].update(step, tail)
        return indexer.extend(self._parts[own], step, states)

    def _check_attended(self) -> None:
        if self._announced is not None:
            raise native.NotRecordableError("its layers do not all use transformers' attention interface")

    def check_complete(self, elsewhere: Set[int] = frozenset()) -> None:
        """Another process runs the layers that are `elsewhere`."""
        self._check_attended()
        of_keys = {number for number, layer in enumerate(self.layers) if isinstance(layer, DynamicLayer)}
        if not of_keys or of_keys - elsewhere != {name.layer for name in self.shapes if name.kind is KVShape}:
            raise native.NotRecordableError("its layers do not all use transformers' attention interface")
