"""Runs functions as recorded plans. A plan has fixed shapes, so counts come in size classes."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchwick._extension import native
from torchwick._hf.cache import round_up_coarsely

# The rows that the mat-vec takes at once.
SHORTEST_BATCH = 8


def size_class(count: int) -> int:
    return 1 if count == 1 else round_up_coarsely(count, SHORTEST_BATCH)


def size_classes(most: int) -> list[int]:
    return sorted({size_class(count) for count in range(1, most + 1)})


class Plans:
    def __init__(self) -> None:
        self._recordings: dict[Hashable, Any] = {}
        self._runs = True

    def run(self, function: Callable[..., Any], *arguments: Tensor, **settings: Hashable) -> None:
        """`function` writes its results into tensors that exist. Arguments on the CPU are uploaded."""
        key = function, *settings.items(), *(argument.shape for argument in arguments)
        tensors = [argument.to("webgpu") for argument in arguments]
        if key not in self._recordings:
            # vLLM wraps a few helpers in torch.compile.
            with torch.compiler.set_stance("force_eager"):
                self._recordings[key] = native.Recording(lambda: function(*tensors, **settings), tensors, False)
        if self._runs:
            self._recordings[key].run(tensors)

    @contextlib.contextmanager
    def only_recording(self) -> Iterator[None]:
        self._runs = False
        try:
            yield
        finally:
            self._runs = True
