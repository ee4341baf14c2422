"""Keeps a model's recorded plans for as long as the model is what it was when they were recorded."""

import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import transformers
from torch.nn.modules import module as torch_modules

from torchwick._decoding.plans import Plans
from torchwick._extension import native
from torchwick._hf.slow_loop import NeedsSlowLoopError

_MOST_RECORDINGS = 128
# Their forward passes read nothing but their modules. Any other code may read anything, such as a global.
_KNOWN_PACKAGES = sys.stdlib_module_names | {
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "huggingface_hub",
    "kernels",
    "torchwick",
}
# No forward pass depends on these.
_IGNORED = (transformers.GenerationMixin, transformers.GenerationConfig, logging.Logger)
# A vision model keeps this between calls, for when it is given no positions. Recordings always give them.
_IGNORED_NAMES = frozenset({"rope_deltas"})
# Recording changes the model's config for a moment.
_lock = threading.RLock()


def _global_hooks() -> list[Any]:
    return [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]


def _functions_beside(model: Any) -> list[Any]:
    """Libraries of faster kernels swap those of a model's file, such as its RoPE."""
    files = [sys.modules.get(name) for name in (type(model).__module__, "torch.nn.functional")]
    known = [file for file in files if file is not None and file.__name__.partition(".")[0] in _KNOWN_PACKAGES]
    return [value for file in known for value in vars(file).values() if type(value) is types.FunctionType]


def _describe(model: Any) -> Any:
    autocast = torch.is_autocast_enabled("webgpu") and torch.get_autocast_dtype("webgpu")
    settings = [autocast, torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision, len(_global_hooks())]
    # The model itself is a GenerationMixin, so its parts are named.
    roots = [type(model), vars(model), _functions_beside(model), settings]
    return native.Description(roots, _KNOWN_PACKAGES, _IGNORED, _IGNORED_NAMES)


def _check_hooks(model: Any) -> None:
    hooks = _global_hooks()
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers' own hooks act only when extra outputs or gradients are asked for. Ours only move tensors.
    if any(not str(getattr(hook, "__module__", "")).startswith(("transformers.", "torchwick.")) for hook in hooks):
        raise NotImplementedError("it has forward hooks")


def _tensor_ids(tables: list[dict[str, Any]]) -> list[int]:
    return [id(value) for table in tables for value in table.values() if isinstance(value, torch.Tensor)]


def _record_until_settled(model: Any, record: Callable[[], Any]) -> Any:
    """A first run may fill in a setting. A model whose state changes in every run needs every run."""
    before = _describe(model)
    for _ in range(2):
        recording = record()
        before, earlier = _describe(model), before
        if before == earlier:
            return recording
    raise NotImplementedError("its forward pass changes the model's Python state")


def _record(model: Any, record: Callable[[], Any]) -> Any:
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    saved = [dict(table) for table in tables]
    # Tensors made while recording have no contents, so none may stay behind: not in autocast's cache either.
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        _check_hooks(model)
        recording = _record_until_settled(model, record)
        if _tensor_ids(tables) != _tensor_ids(saved):
            raise NotImplementedError("its forward pass stores tensors in the model")
        return recording
    except BaseException:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        raise
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


class Recordings:
    """`kinds` are those whose shaders have been built for all sizes."""

    lock = _lock

    def __init__(self, description: Any, kinds: set[Hashable]) -> None:
        self.description = description
        self.kinds = kinds
        self.facts: Any = None
        self.refusal = ""
        self.draft_costs: dict[Hashable, dict[int, float]] = {}
        self._plans = Plans(_MOST_RECORDINGS)

    def record(self, model: Any, function: Callable[[], None], arguments: list[torch.Tensor], **options: bool) -> Any:
        with _lock:
            try:
                return _record(model, lambda: native.Recording(function, arguments, **options))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.refusal = str(error).partition("\n")[0] or repr(error)
                raise NeedsSlowLoopError(self.refusal) from error

    def find_or_record(
        self, model: Any, kind: Hashable, sizes: Hashable, function: Callable[[], None], arguments: list[torch.Tensor]
    ) -> Any:
        """The first recording of a kind builds the shaders for all sizes, unless `sizes` is None."""
        with _lock:
            options = {"sizes_vary": sizes is not None and kind not in self.kinds, "is_chunk": sizes is not None}
            recording = self._plans.find((kind, sizes), lambda: self.record(model, function, arguments, **options))
            self.kinds.add(kind)
            return recording


by_model: "weakref.WeakKeyDictionary[Any, Recordings]" = weakref.WeakKeyDictionary()


def recordings_of(model: Any) -> Recordings:
    """A model whose description is not complete is recorded again for each call."""
    with _lock:
        description, known = _describe(model), by_model.get(model)
        if known is None or known.description != description:
            known = by_model[model] = Recordings(description, set())
        elif not description.is_complete:
            known = by_model[model] = Recordings(description, known.kinds)
        if known.refusal:
            raise NeedsSlowLoopError(known.refusal)
        return known
