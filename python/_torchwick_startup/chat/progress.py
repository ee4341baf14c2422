"""Shows on stderr what takes seconds."""

import threading
from collections.abc import Callable
from typing import Any

from _torchwick_startup.extension import core

_SECONDS_BETWEEN_UPDATES = 0.25


class Progress:
    """A context that shows nothing until `count` is more than 0. `looks` are tqdm's options."""

    def __init__(self, count: Callable[[], float], **looks: Any) -> None:
        self._count, self._looks, self._stopped = count, looks, threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._watcher.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        bar = None
        while not self._stopped.wait(_SECONDS_BETWEEN_UPDATES):
            if count := self._count():
                from tqdm import tqdm

                if bar is None:
                    bar = tqdm(**self._looks, leave=False, mininterval=0)
                bar.update(count - bar.n)
        if bar is not None:
            bar.close()


def shader_progress() -> Progress:
    before = core.stats()["shaders_compiled"]
    return Progress(lambda: core.stats()["shaders_compiled"] - before, bar_format="Compiling shaders: {n} [{elapsed}]")
