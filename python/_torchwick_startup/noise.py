"""Keeps what drivers and libraries write from the screen. TORCHWICK_DEBUG lets it through."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_STDERR = 2


def _show_ours(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
    """A warning of ours may be attributed to its caller."""
    is_from_our_file = "torchwick" in Path(filename).parts[-4:-1] and issubclass(category, UserWarning)
    if is_from_our_file or category.__module__.startswith("torchwick") or "webgpu" in str(message):
        print(f"torchwick: {message}", file=sys.stderr)


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """Python's own stream keeps the real one."""
    stream = sys.stderr
    with contextlib.ExitStack() as stack:
        real = stack.enter_context(open(os.dup(_STDERR), "w", 1, stream.encoding, "backslashreplace"))
        stack.callback(os.dup2, real.fileno(), _STDERR)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        stack.enter_context(contextlib.redirect_stderr(real if stream is sys.__stderr__ else stream))
        yield


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not os.environ.get("TORCHWICK_DEBUG") and sys.stderr is not None:
            stack.enter_context(_without_native_output())
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = _show_ours
            logging.disable(logging.WARNING)
            stack.callback(logging.disable, logging.NOTSET)
        yield
