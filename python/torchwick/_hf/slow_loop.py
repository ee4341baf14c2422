"""Why a call leaves the fast path, and how its user is told."""

import warnings
import weakref
from typing import Any

from torchwick import SlowLoopWarning
from torchwick._hf.cache_dtype import quantizes_cache

_told: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


class NeedsSlowLoopError(Exception):
    """The model or the request cannot take the fast path, for the reason given."""


def warn(model: Any, reason: str) -> None:
    """Once for each model and reason. Where the warning is an error, it is raised every time."""
    if reason not in _told.setdefault(model, set()):
        message = f"{type(model).__name__} generates through transformers' slower loop: {reason}"
        if quantizes_cache(model):
            message += ". That loop does not quantise its cache"
        warnings.warn(message, SlowLoopWarning, stacklevel=2)
        _told[model].add(reason)


def reasons_given(model: Any) -> list[str]:
    return sorted(_told.get(model, ()))
