"""Keeps a model's recorded plans for as long as the model is what it was when they were recorded."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from torchwick._extension import native
from torchwick._hf.cache import LayerShape

_MOST_RECORDINGS = 128
# Recording changes the model's config for a moment.
_lock = threading.RLock()


class NotRecordableError(Exception):
    """The model cannot take the fast path, for the reason given."""


def _describe(model: Any) -> list[Any]:
    return [*map(native.describe_attributes, (model, model.config)), torch.backends.cuda.matmul.fp32_precision]


def _check_hooks(model: Any) -> None:
    for module in model.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers' own hooks act only when extra outputs are asked for.
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            raise NotRecordableError("it has forward hooks")


def _tensor_ids(tables: list[dict[str, Any]]) -> list[int]:
    return [id(value) for table in tables for value in table.values() if isinstance(value, torch.Tensor)]


def record(model: Any, function: Callable[[], None], arguments: list[torch.Tensor], sizes_vary: bool) -> Any:
    with _lock:
        _check_hooks(model)
        tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
        saved = [dict(table) for table in tables]
        try:
            recording = native.Recording(function, arguments, sizes_vary)
            if _tensor_ids(tables) != _tensor_ids(saved):
                raise NotImplementedError("its forward pass stores tensors in the model")
        except BaseException as error:
            # Tensors made while recording have no contents, so none may stay behind.
            for table, before in zip(tables, saved, strict=True):
                table.clear()
                table.update(before)
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                raise
            raise NotRecordableError(str(error).partition("\n")[0]) from error
        return recording


class Recordings:
    def __init__(self, description: list[Any]) -> None:
        self.description = description
        self.shapes: list[LayerShape] = []
        self.refused = False
        self._recordings: OrderedDict[Hashable, Any] = OrderedDict()
        self._kinds: set[Hashable] = set()

    def find_or_record(
        self, model: Any, kind: Hashable, sizes: Hashable, function: Callable[[], None], arguments: list[torch.Tensor]
    ) -> Any:
        """The first recording of a kind builds the shaders for all sizes."""
        key = kind, sizes
        with _lock:
            if key not in self._recordings:
                self._recordings[key] = record(model, function, arguments, kind not in self._kinds)
                self._kinds.add(kind)
                if len(self._recordings) > _MOST_RECORDINGS:
                    self._recordings.popitem(last=False)
            self._recordings.move_to_end(key)
            return self._recordings[key]


by_model: "weakref.WeakKeyDictionary[Any, Recordings]" = weakref.WeakKeyDictionary()


def recordings_of(model: Any) -> Recordings:
    with _lock:
        description = _describe(model)
        if model not in by_model or by_model[model].description != description:
            by_model[model] = Recordings(description)
        return by_model[model]
