"""Shows on stderr that shaders are compiling, which takes seconds the first time."""

import threading

from tqdm import tqdm

from torchwick import _device

_SECONDS_BETWEEN_UPDATES = 0.25


class ShaderProgress:
    """A context that shows nothing unless a shader is compiled."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._compiled_before = _device.stats()["shaders_compiled"]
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
            if count := _device.stats()["shaders_compiled"] - self._compiled_before:
                if bar is None:
                    bar = tqdm(bar_format="Compiling shaders: {n} [{elapsed}]", leave=False, mininterval=0)
                bar.update(count - bar.n)
        if bar is not None:
            bar.close()
