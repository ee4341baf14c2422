"""Keeps a model's recorded plans for as long as the model is what it was when they were recorded."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from torchwick._extension import native
from torchwick._hf.cache import LayerShape

_MOST_RECORDINGS = 128
_PLAIN = (bool, int, float, str, type(None))


class NotRecordableError(Exception):
    """The model cannot take the fast path, for the reason given."""


def _summary(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return [*map(_summary, value.values())]
    return [*map(_summary, value)] if isinstance(value, (list, tuple)) else id(value)


def describe(model: Any) -> list[Any]:
    """What a recording could depend on, but for the contents of tensors: modules, their tensors and their settings."""
    # Most of a module's attributes are empty tables of hooks.
    described = [
        [_summary(value) for value in vars(module).values() if type(value) is not OrderedDict or value]
        for module in model.modules()
    ]
    return [*described, _summary(vars(model.config))]


def _check_recordable(model: Any) -> None:
    for module in model.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers' own hooks act only when extra outputs are asked for.
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            raise NotRecordableError("it has forward hooks")


class Recordings:
    def __init__(self, description: list[Any]) -> None:
        self.description = description
        self.shapes: list[LayerShape] = []
        self.refused = False
        self._recordings: OrderedDict[Hashable, Any] = OrderedDict()
        self._kinds: set[Hashable] = set()
        self._lock = threading.Lock()

    def record(self, model: Any, function: Callable[[], None], arguments: list[torch.Tensor], sizes_vary: bool) -> Any:
        _check_recordable(model)
        saved = [(each, dict(each)) for module in model.modules() for each in (vars(module), module._buffers)]
        tensors_before = _tensor_ids(saved)
        try:
            recording = native.Recording(function, arguments, sizes_vary)
            if _tensor_ids(saved) != tensors_before:
                raise NotImplementedError("its forward pass stores tensors in the model")
        except Exception as error:
            # Tensors made while recording have no contents, so none may stay behind.
            for attributes, before in saved:
                attributes.clear()
                attributes.update(before)
            raise NotRecordableError(str(error).splitlines()[0]) from error
        return recording

    def find_or_record(
        self, model: Any, kind: Hashable, sizes: Hashable, function: Callable[[], None], arguments: list[torch.Tensor]
    ) -> Any:
        """The first recording of a kind builds the shaders for all sizes."""
        key = kind, sizes
        with self._lock:
            if key not in self._recordings:
                self._recordings[key] = self.record(model, function, arguments, kind not in self._kinds)
                self._kinds.add(kind)
                if len(self._recordings) > _MOST_RECORDINGS:
                    self._recordings.popitem(last=False)
            self._recordings.move_to_end(key)
            return self._recordings[key]


def _tensor_ids(saved: list[tuple[Any, Any]]) -> list[int]:
    return [id(value) for attributes, _ in saved for value in attributes.values() if isinstance(value, torch.Tensor)]
