"""Keeps a model's recorded plans for as long as the model is what it was when they were recorded."""

import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import transformers
from torch.nn.modules import module as torch_modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torchwick._decoding.plans import Guard, new_module, serves_many_sizes
from torchwick._extension import native
from torchwick._hf import long_rope
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_code import KNOWN_PACKAGES, is_known_module
from torchwick._weights import tables

_MOST_MODULES = 16
_FILES_BESIDE = ("torch.nn.functional", "transformers.integrations.sdpa_attention")
# No recording depends on these. A table's rows are read as a step runs.
_IGNORED = (transformers.GenerationMixin, transformers.GenerationConfig, logging.Logger, tables.Rows)
# A vision model keeps the first between calls, for when it is given no positions. Recordings always give them. The
# second is a module's compiled form, which they pass by.
_IGNORED_NAMES = frozenset({"rope_deltas", "_compiled_call_impl"})
_lock = threading.RLock()

_Result = TypeVar("_Result")


def _global_hooks() -> list[Any]:
    return [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]


def _functions_beside(model: Any) -> list[Any]:
    """Libraries of faster kernels swap those of a model's file, such as its RoPE, or those in a registry."""
    names = {type(model).__module__, type(model.get_decoder()).__module__, *_FILES_BESIDE}
    files = [sys.modules[name] for name in sorted(names) if name in sys.modules and is_known_module(name)]
    config = model.config.get_text_config()
    registered = [
        ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation),
        ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation),
        ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation),
    ]
    # Dynamo leaves what it compiles among a file's globals, under names with two underscores.
    function = types.FunctionType
    return registered + [
        value for file in files for name, value in vars(file).items() if type(value) is function and name[:2] != "__"
    ]


def guard_of(model: Any) -> Any:
    autocast = torch.is_autocast_enabled("webgpu") and torch.get_autocast_dtype("webgpu")
    settings = [autocast, torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision, len(_global_hooks())]
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    # LongRoPE overwrites its frequencies in each forward pass, perhaps another thread's. A recording has its own.
    ropes = long_rope.modules_of(model)
    of_ropes = [(each.forward, each.config, each.original_inv_freq, each.attention_scaling) for each in ropes]
    # The model itself is a GenerationMixin, so its parts are named.
    roots = [type(model), vars(model), _functions_beside(model), settings, modes, of_ropes]
    return native.ModelGuard(roots, KNOWN_PACKAGES, (*_IGNORED, *map(type, ropes)), _IGNORED_NAMES)


def _check_hooks(model: Any) -> None:
    hooks = _global_hooks()
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers' own hooks act only when extra outputs or gradients are asked for. Ours only move tensors.
    if any(not str(getattr(hook, "__module__", "")).startswith(("transformers.", "torchwick.")) for hook in hooks):
        raise native.NotRecordableError("it has forward hooks")


def _changes(table: dict[str, Any], before: dict[str, Any]) -> list[str]:
    now = dict(table)
    names = (now.keys() | before.keys()) - _IGNORED_NAMES
    return [name for name in names if now.get(name, ...) is not before.get(name, ...)]


def _record_until_settled(model: Any, record: Callable[[], _Result]) -> _Result:
    """A first run may fill in a setting. A model whose state changes in every run needs every run."""
    before = guard_of(model)
    for _ in range(2):
        recording = record()
        before, earlier = guard_of(model), before
        if before == earlier:
            return recording
    raise native.NotRecordableError("its forward pass changes the model's Python state")


def traced_safely(model: Any, record: Callable[[], _Result]) -> _Result:
    """Has `record` trace the model. If that is refused or fails, the model is as it was."""
    modules = set(model.modules()).difference(long_rope.modules_of(model))
    tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]

    def record_and_check() -> _Result:
        """Before another run could read such a tensor."""
        recording = record()
        if any(torch.is_tensor(table.get(name)) for table, before in tables for name in _changes(table, before)):
            raise native.NotRecordableError("its forward pass stores tensors in the model")
        return recording

    # Tensors made while recording have no contents, so none may stay behind: not in autocast's cache either.
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        _check_hooks(model)
        # A recording fuses all that torch.compile would.
        with torch.compiler.set_stance("force_eager"):
            return _record_until_settled(model, record_and_check)
    except BaseException:
        # A name at a time, since other threads may be reading these.
        for table, before in tables:
            for name in _changes(table, before):
                if name in before:
                    table[name] = before[name]
                else:
                    del table[name]
        raise
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


class Recordings:
    """`kinds` are those whose shaders have been built for all sizes."""

    def __init__(self, guard: Any, kinds: set[Hashable]) -> None:
        self.guard = guard
        self.kinds = kinds
        self.facts: Any = None
        self.draft_costs: dict[Hashable, dict[int, float]] = {}
        # By the layout of their buffers, with the one that was used longest ago first.
        self.modules: dict[Hashable, Any] = {}
        self._refusals: dict[Hashable, str] = {}

    def unless_refused(self, key: Hashable, attempt: Callable[[], _Result]) -> _Result:
        """A refusal holds for this key alone, since a model may do at one shape what it does at no other."""
        with _lock:
            if key not in self._refusals:
                try:
                    return attempt()
                except native.NotRecordableError as refusal:
                    self._refusals[key] = str(refusal)
            raise NeedsSlowLoopError(self._refusals[key])

    def module_for(self, model: Any, layout: Hashable, saved: bytes) -> tuple[Any, Guard]:
        with _lock:
            module = self.modules[layout] = self.modules.pop(layout, None) or new_module(model, saved)
            if len(self.modules) > _MOST_MODULES:
                del self.modules[next(iter(self.modules))]

        def guard(key: Any, trace: Callable[[bool], None]) -> None:
            """The first plan of a kind builds the shaders for all its sizes."""
            kind = layout, key.kind, key.rows, key.has_one_capacity

            def record() -> None:
                # Another thread may have been first.
                if key.name not in module.programs():
                    traced_safely(model, lambda: trace(serves_many_sizes(key) and kind not in self.kinds))
                    self.kinds.add(kind)

            self.unless_refused((layout, key.name), record)

        return module, guard


by_model: "weakref.WeakKeyDictionary[Any, Recordings]" = weakref.WeakKeyDictionary()


def recordings_of(model: Any) -> Recordings:
    """A model whose guard is not complete is recorded again for each call."""
    with _lock:
        guard, known = guard_of(model), by_model.get(model)
        if known is None or known.guard != guard:
            known = by_model[model] = Recordings(guard, set())
        elif not guard.is_complete:
            known = by_model[model] = Recordings(guard, known.kinds)
        return known
