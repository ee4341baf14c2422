"""Ends vLLM's processes with the one that started them, which cannot do so itself if it is killed."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any


def _end_after(wait: Callable[[], object]) -> None:
    def wait_and_end() -> None:
        wait()
        # The main thread may be waiting for a peer that is gone, so an orderly exit could hang.
        os._exit(1)

    threading.Thread(target=wait_and_end, name="torchwick-lifetime", daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        _end_after(parent.join)


class Child:
    """A process's target. It ends with its parent, and has its environment, which a fork server's lags behind."""

    def __init__(self, target: Callable[..., object]) -> None:
        self._target, self._environment = target, dict[str, str]()

    def __getstate__(self) -> dict[str, Any]:
        """This is called as the process starts."""
        return vars(self) | {"_environment": dict(os.environ)}

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        os.environ.update(self._environment)
        _end_with_parent()
        self._target(*args, **kwargs)


def end_an_api_server_with_its_parent() -> None:
    """vLLM starts several of them in its own way. Any other process that loads the plugin may be a user's."""
    if multiprocessing.current_process().name.lower().startswith("apiserver"):
        _end_with_parent()


def end_with_the_first_node(store: Any) -> None:
    """Another machine's ranks have no parent there, but the first rank holds torch's store for as long as it lives."""
    connection = store.clone()

    def wait() -> None:
        with contextlib.suppress(RuntimeError):
            connection.wait(["a key that is never set"], timedelta(days=36500))

    _end_after(wait)
