"""The store of recordings. A recording is the plan of what a function did, which can run again on other tensors."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchwick._extension import native


class Plans:
    """With a `limit`, it forgets those that were used longest ago."""

    def __init__(self, limit: int | None = None) -> None:
        self._recordings: OrderedDict[Hashable, Any] = OrderedDict()
        self._limit = limit
        self._runs = True

    def find(self, key: Hashable, record: Callable[[], Any]) -> Any:
        if key not in self._recordings:
            self._recordings[key] = record()
            if self._limit is not None and len(self._recordings) > self._limit:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def run(self, function: Callable[..., Any], *arguments: Tensor, **settings: Hashable) -> None:
        """`function` writes its results into tensors that exist. Arguments on the CPU are uploaded."""
        tensors = [argument.to("webgpu") for argument in arguments]

        def record() -> Any:
            # vLLM wraps a few helpers in torch.compile.
            with torch.compiler.set_stance("force_eager"):
                return native.Recording(lambda: function(*tensors, **settings), tensors)

        recording = self.find((function, *settings.items(), *(argument.shape for argument in arguments)), record)
        if self._runs:
            recording.run(tensors)

    @contextlib.contextmanager
    def only_recording(self) -> Iterator[None]:
        self._runs = False
        try:
            yield
        finally:
            self._runs = True
