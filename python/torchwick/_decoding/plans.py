"""The store of recordings. A recording is the plan of what a function did, which can run again on other tensors."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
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

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Tensor | np.ndarray,
        is_chunk: bool = False,
        **settings: Hashable,
    ) -> None:
        """`function` writes its results into tensors that exist. A chunk keeps to kernels that serve many sizes.

        Arrays are uploaded, each time into the same memory, so that the runtime finds the commands of the last run.
        """

        def with_arrays_in(rooms: dict[int, Tensor]) -> list[Any]:
            return [rooms.get(number, argument) for number, argument in enumerate(arguments)]

        def record() -> tuple[Any, dict[int, Tensor]]:
            rooms = {number: torch.empty_like(array, device="webgpu") for number, array in arrays.items()}
            tensors = with_arrays_in(rooms)
            # vLLM wraps a few helpers in torch.compile.
            with torch.compiler.set_stance("force_eager"):
                return native.Recording(lambda: function(*tensors, **settings), tensors, is_chunk=is_chunk), rooms

        arrays = {number: torch.from_numpy(each) for number, each in enumerate(arguments) if type(each) is np.ndarray}
        recording, rooms = self.find((function, *settings.items(), *(each.shape for each in arguments)), record)
        if self._runs:
            for number, array in arrays.items():
                rooms[number].copy_(array)
            recording.run(with_arrays_in(rooms))

    @contextlib.contextmanager
    def only_recording(self) -> Iterator[None]:
        self._runs = False
        try:
            yield
        finally:
            self._runs = True
