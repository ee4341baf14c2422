"""Moves state between ours and a transformers cache that a caller passes in or gets back."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from torchwick._decoding.indexer import IndexShape, TailShape
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.recurrent import RecurrentShape, TokensShape
from torchwick._decoding.state import Name, Shape, State
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import INDEXER, is_known_cache


def _has_indexer(layer: Any) -> bool:
    return hasattr(layer, "compressed_states")


def holds_only_keys(cache: Any) -> bool:
    has_more = (isinstance(layer, LinearAttentionLayer) or _has_indexer(layer) for layer in cache.layers)
    return is_known_cache(cache) and not any(has_more)


def was_passed_in(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def length_of(cache: Any) -> int:
    """Layers of keys know it without asking the device."""
    return next((int(layer.get_seq_length()) for layer in cache.layers if isinstance(layer, DynamicLayer)), 0)


def _copy_of_layer(layer: Any) -> Any:
    """Layers replace their keys when they change, and overwrite any other state."""
    twin = copy.copy(layer)
    for name, value in vars(layer).items() if isinstance(layer, LinearAttentionLayer) else ():
        if name not in ("keys", "values"):
            setattr(twin, name, copy.deepcopy(value))
    # An indexer overwrites only the keys of incomplete groups, which are never read.
    if _has_indexer(layer):
        twin.compressed_states, twin.compression_tails = dict(layer.compressed_states), dict(layer.compression_tails)
    return twin


def copy_of(cache: Any) -> Any:
    twin = copy.copy(cache)
    twin.layers = [_copy_of_layer(layer) for layer in cache.layers]
    return twin


def _window_of(layer: Any) -> float:
    return getattr(layer, "sliding_window", math.inf)


@contextlib.contextmanager
def restored_on_failure(cache: Any) -> Iterator[None]:
    """Leaves the cache as it was after any exception, Ctrl-C too."""
    layers, length = list(cache.layers), length_of(cache)
    saved = [vars(_copy_of_layer(layer)) for layer in layers]
    # Keys that are only added to can be cut back. Holding on to the old ones would double their memory.
    only_add = [isinstance(each, DynamicLayer) and not each.is_sliding and each.get_seq_length() for each in layers]
    for before in itertools.compress(saved, only_add):
        del before["keys"], before["values"]
    try:
        yield
    except BaseException:
        for layer, before, is_cut in zip(layers, saved, only_add, strict=True):
            cut = {name: getattr(layer, name)[:, :, :length] for name in ("keys", "values")} if is_cut else {}
            layer.__dict__ = before | cut
        cache.layers = layers
        raise


def empty(cache: Any) -> None:
    """For layers of keys."""
    cache.layers = [
        type(layer)(sliding_window=layer.sliding_window) if layer.is_sliding else type(layer)()
        for layer in cache.layers
    ]


def keeps_only_windows(cache: Any, shapes: Mapping[Name, Shape]) -> bool:
    """Whether it wants no keys but those that the model attends to."""
    return all(
        name.layer < len(cache.layers) and _window_of(cache.layers[name.layer]) == shape.window
        for name, shape in shapes.items()
        if isinstance(shape, KVShape) and shape.window
    )


def _stored(layer: Any, name: Name) -> Any:
    if name.kind in (IndexShape, TailShape):
        return (layer.compressed_states if name.kind is IndexShape else layer.compression_tails).get(INDEXER)
    return (layer.recurrent_states if name.kind is RecurrentShape else layer.conv_states).get(name.number)


def _groups_in(length: int, shape: IndexShape) -> int:
    return -(-length // shape.group)


def _holds(layer: Any, name: Name, shape: Shape, rows: int, length: int) -> bool:
    """Whether the layer is of the state's kind, and has its shape unless it is empty."""
    kind: type = DynamicLayer if isinstance(shape, KVShape) else LinearAttentionLayer
    if not (_has_indexer(layer) if name.kind in (IndexShape, TailShape) else issubclass(type(layer), kind)):
        return False
    if isinstance(shape, IndexShape):
        keys, groups = _stored(layer, name), _groups_in(length, shape)
        return length == 0 if keys is None else keys[:, :groups].shape == (rows, groups, shape.depth)
    if isinstance(shape, KVShape):
        if length == 0 or layer.get_seq_length() != length:
            return bool(layer.get_seq_length() == length)
        expected = [(rows, shape.heads, layer.keys.shape[2], depth) for depth in (shape.key_depth, shape.value_depth)]
        return [layer.keys.shape, layer.values.shape] == expected
    sizes = shape.sizes if isinstance(shape, RecurrentShape) else (shape.channels, shape.steps)
    stored = _stored(layer, name)
    return (
        length == 0 if stored is None else stored.shape == (rows, *(sizes[1:] if name.kind is TokensShape else sizes))
    )


def check_fit(cache: Any, shapes: Mapping[Name, Shape], rows: int) -> None:
    length, layers = length_of(cache), cache.layers
    # A cache that was made without a config adds layers of keys as it fills.
    if not layers and all(name.kind is KVShape for name in shapes):
        return
    used = {name.layer for name in shapes}
    has_more = length and any(getattr(each, "keys", None) is not None for each in layers[max(used) + 1 :])
    if has_more or not all(
        name.layer < len(layers) and _holds(layers[name.layer], name, shape, rows, length)
        for name, shape in shapes.items()
    ):
        raise ValueError(
            "the cache was made for another model or batch; pass none, or a DynamicCache(config=model.config)"
        )
    for name, shape in shapes.items():
        if isinstance(shape, KVShape) and name.kind is KVShape:
            layer, window = layers[name.layer], shape.window or math.inf
            if _window_of(layer) < window or (length and layer.keys.shape[2] < min(length, window - 1)):
                raise NeedsSlowLoopError("its cache was made for a shorter window")


def _replace_keys(layer: Any, keys: Tensor, values: Tensor) -> None:
    layer.keys, layer.values = keys, values


def share_keys(cache: Any, state: State) -> None:
    """Spares a second copy of the layers that only ever add keys, which are most of a long text's cache."""
    for name, part in state.caches.items():
        layer = cache.layers[name.layer]
        only_adds = name.kind is KVShape and part.layout.ring is None and _window_of(layer) == math.inf
        if only_adds and part.can_share(layer.keys) and part.can_share(layer.values):
            part.share(layer.keys, layer.values, functools.partial(_replace_keys, layer))


def read_from(cache: Any, state: State, may_forget: bool) -> None:
    if not (length := length_of(cache)):
        return
    for name, part in state.recurrent.items():
        part.write(_stored(cache.layers[name.layer], name))
    for name, own in state.caches.items():
        if name.kind is IndexShape:
            keys = _stored(cache.layers[name.layer], name)[:, : _groups_in(length, own.shape)]
            own.write(keys.shape[1] * own.shape.group, keys.reshape(len(keys), 1, -1, own.shape.key_depth))
        elif own.shared_slots < length:
            layer, kept = cache.layers[name.layer], own.shape.window if own.shape.window and may_forget else length
            own.write(length, layer.keys[:, :, -kept:], layer.values[:, :, -kept:])


def _add_keys(cache: Any, layer: int, part: Any, known: int, length: int) -> None:
    window = _window_of(cache.layers[layer]) if layer < len(cache.layers) else math.inf
    if part.shape.is_quantized and window == math.inf:
        # An update would expand the blocks. An empty one only makes the layer, if the cache has none yet.
        if not known:
            cache.update(*part.read(0, 0), layer)
        return _replace_keys(cache.layers[layer], *part.read(0, length))
    first = int(max(known, length - window))
    cache.update(*part.read(first, length), layer)
    if first > known:
        cache.layers[layer].cumulative_length = length


def move_into(cache: Any, state: State, length: int) -> None:
    """Gives the cache what it lacks of `length` slots, and frees each part on the way."""
    known = length_of(cache)
    for name in sorted([*state.recurrent, *state.caches], key=lambda name: name.layer):
        if name.kind is KVShape:
            _add_keys(cache, name.layer, state.caches.pop(name), known, length)
        elif name.kind is IndexShape:
            index = state.caches.pop(name)
            (keys,) = index.read(0, _groups_in(length, index.shape) * index.shape.group)
            cache.layers[name.layer].compressed_states[INDEXER] = keys.reshape(len(keys), -1, index.shape.depth)
        elif isinstance((part := state.recurrent.pop(name)).shape, TailShape):
            cache.layers[name.layer].compression_tails[INDEXER] = part.tensor.to(part.shape.dtype, copy=True)
        elif isinstance(part.shape, RecurrentShape):
            cache.update_recurrent_state(part.tensor, name.layer, name.number)
        else:
            inputs = part.tensor.to(part.shape.dtype)
            cache.update_conv_state(inputs, name.layer, name.number, conv_kernel_size=part.shape.steps)
            # Newer versions count tokens by the inputs that they have seen.
            if (count := getattr(cache.layers[name.layer], "cumulative_length_linear", None)) is not None:
                count.fill_(length)
