"""The store of recordings. A recording is the plan of what a function did, which can run again on other tensors."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding.replay import Replay
from torchwick._extension import native


class _Room:
    """An array goes into the same memory each time, so that the runtime finds the commands of the last run."""

    def __init__(self, like: np.ndarray) -> None:
        self.tensor, self._held = torch.empty_like(torch.from_numpy(like), device="webgpu"), b""

    def fill(self, array: np.ndarray) -> None:
        if (data := array.tobytes()) != self._held:
            self.tensor.copy_(torch.from_numpy(array))
            self._held = data


class Plans:
    """With a `limit`, it forgets those that were used longest ago."""

    def __init__(self, limit: int | None = None) -> None:
        self._recordings: OrderedDict[Hashable, Any] = OrderedDict()
        self._limit = limit
        self._runs = True
        # Of the runs since `start_replay`, if one is being noted.
        self._replay: Replay | None = None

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
        """`function` writes its results into tensors that exist, but not into arrays, which are uploaded.

        A chunk keeps to kernels that serve many sizes.
        """

        def with_arrays_in(rooms: dict[int, _Room]) -> list[Any]:
            return [rooms[number].tensor if number in rooms else each for number, each in enumerate(arguments)]

        def record() -> tuple[Any, dict[int, _Room]]:
            rooms = {number: _Room(each) for number, each in enumerate(arguments) if type(each) is np.ndarray}
            tensors = with_arrays_in(rooms)
            # vLLM wraps a few helpers in torch.compile.
            with torch.compiler.set_stance("force_eager"):
                options = native.PREFILL if is_chunk else native.DECODE
                return native.Recording(lambda: function(*tensors, **settings), tensors, options=options), rooms

        recording, rooms = self.find((function, *settings.items(), *(each.shape for each in arguments)), record)
        tensors, arrays = with_arrays_in(rooms), cast(Sequence[np.ndarray], arguments)

        def run(when: Any) -> None:
            for number, room in rooms.items():
                room.fill(arrays[number])
            recording.run(tensors, when)

        if self._runs:
            run(native.Submit.EARLY)
        # While a step is repeated, the device still has the one before to work on.
        self.on_repeat(functools.partial(run, native.Submit.LATER))

    def on_repeat(self, action: Callable[[], object]) -> None:
        """Each repeat of the present step does this, before the runs that follow."""
        if self._replay is not None:
            self._replay.actions.append(action)

    def limit_repeats(self, times: int) -> None:
        if self._replay is not None:
            self._replay.limit(times)

    def start_replay(self) -> None:
        self._replay = Replay()

    def finish_replay(self) -> Replay | None:
        replay, self._replay = self._replay, None
        return replay

    @contextlib.contextmanager
    def only_recording(self) -> Iterator[None]:
        self._runs = False
        try:
            yield
        finally:
            self._runs = True
