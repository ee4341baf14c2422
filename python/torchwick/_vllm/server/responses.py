"""Keeps the latest responses, so that a request can name one as its `previous_response_id`.

vLLM's own store never forgets, and is therefore off unless it is asked for.
"""

import gc
import itertools
import os
import sys
from types import FunctionType, ModuleType
from typing import Any

MOST_KEPT, MOST_BYTES = 256, 128 * 2**20


def _bytes_of(*roots: Any) -> int:
    """In memory, where JSON may take twenty times the bytes of its text."""
    total, seen, waiting = 0, set[int](), list(roots)
    while waiting and total <= MOST_BYTES:
        if id(each := waiting.pop()) not in seen and not isinstance(each, (type, ModuleType, FunctionType)):
            seen.add(id(each))
            total += sys.getsizeof(each)
            # The collector does not visit keys that are strings.
            waiting += [*each, *each.values()] if isinstance(each, dict) else gc.get_referents(each)
    return total


class _Kept:
    """A request's messages are stored as it starts. All else that is kept of it goes when they do."""

    def __init__(self) -> None:
        self.messages, self.responses, self.events = _Messages(self), _Later(self), _Later(self)
        self._bytes: dict[str, int] = {}
        # A background stream's events grow after they are stored. This has how many have been counted, and their bytes.
        self._streamed: dict[str, tuple[int, int]] = {}

    def forget(self, name: str) -> None:
        for store in (self.messages, self.responses, self.events, self._bytes, self._streamed):
            store.pop(name, None)

    def _count_new_events(self) -> None:
        for name, (events, _) in self.events.items():
            count, size = self._streamed.get(name, (0, 0))
            if count < len(events):
                self._streamed[name] = len(events), size + _bytes_of(*itertools.islice(events, count, None))

    def make_room_for(self, name: str) -> None:
        """One that is too large by itself goes alone."""
        self._bytes[name] = _bytes_of(self.messages[name], self.responses.get(name))
        self._count_new_events()
        sizes = {each: size + self._streamed.get(each, (0, 0))[1] for each, size in self._bytes.items()}
        for each in [each for each, size in sizes.items() if size > MOST_BYTES]:
            self.forget(each)
        while len(self.messages) > MOST_KEPT or sum(map(sizes.__getitem__, self.messages)) > MOST_BYTES:
            self.forget(next(iter(self.messages)))


class _Messages(dict[str, Any]):
    def __init__(self, kept: _Kept) -> None:
        self._kept = kept

    def __setitem__(self, name: str, messages: Any) -> None:
        self._kept.forget(name)
        super().__setitem__(name, messages)
        self._kept.make_room_for(name)
        if name not in self:
            # vLLM answers this with status 400, and has not yet generated anything.
            raise ValueError(
                f"the conversation is more than the {MOST_BYTES // 2**20} MiB that are kept of responses. "
                "Start a new one, or set store to false"
            )


class _Later(dict[str, Any]):
    """What outlasts its messages is not kept, since vLLM would go on from a response without them."""

    def __init__(self, kept: _Kept) -> None:
        self._kept = kept

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._kept.messages:
            super().__setitem__(name, value)
            self._kept.make_room_for(name)


def keep_the_latest(serving: Any) -> None:
    if "VLLM_ENABLE_RESPONSES_API_STORE" not in os.environ:
        kept, serving.enable_store = _Kept(), True
        serving.msg_store, serving.response_store, serving.event_store = kept.messages, kept.responses, kept.events
