"""Keeps the latest responses, so that a request can name one as its `previous_response_id`.

vLLM's own store never forgets, and is therefore off unless it is asked for.
"""

import os
from typing import Any

from cachetools import FIFOCache

MOST_KEPT = 256


class _Inputs(FIFOCache[str, Any]):
    """A request's messages are stored as it starts. All else that is kept of it goes when they do."""

    def __init__(self, serving: Any) -> None:
        super().__init__(MOST_KEPT)
        self._serving = serving

    def popitem(self) -> tuple[str, Any]:
        name, messages = super().popitem()
        self._serving.response_store.pop(name, None)
        self._serving.event_store.pop(name, None)
        return name, messages


class _Responses(dict[str, Any]):
    """One that outlasts its messages is not kept, since vLLM would go on from it without them."""

    def __init__(self, inputs: _Inputs) -> None:
        self._inputs = inputs

    def __setitem__(self, name: str, response: Any) -> None:
        if name in self._inputs:
            super().__setitem__(name, response)


def keep_the_latest(serving: Any) -> None:
    if "VLLM_ENABLE_RESPONSES_API_STORE" not in os.environ:
        serving.enable_store, serving.msg_store = True, _Inputs(serving)
        serving.response_store = _Responses(serving.msg_store)
