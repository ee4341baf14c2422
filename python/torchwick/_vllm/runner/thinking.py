"""Ends a thought that has used up its request's `thinking_token_budget`."""

from typing import Any

import numpy as np

from torchwick._vllm.runner.requests import Requests


def _end_of_last(text: np.ndarray, marker: list[int]) -> int:
    """Or 0, if the text lacks it."""
    ends = np.flatnonzero(text[len(marker) - 1 :] == marker[-1]) + len(marker)
    return next((int(end) for end in ends[::-1] if text[end - len(marker) : end].tolist() == marker), 0)


class Thinking:
    """A request's *deadline* is the first position at which a thought could be too long, by what the host has seen.

    Only a choice at or past it needs the latest tokens on the host.
    """

    def __init__(self, config: Any, requests: Requests) -> None:
        self._markers, self._requests = config.reasoning_config, requests

    def deadline(self, seat: int, position: int) -> int:
        text, markers = self._requests.tokens[seat, :position], self._markers
        seen = int(np.argmax(np.append(text, -1) < 0))
        start = _end_of_last(text[:seen], markers.reasoning_start_token_ids)
        endings = markers.natural_reasoning_end_token_ids, markers.reasoning_end_token_ids
        if start <= max(_end_of_last(text[:seen], each) for each in endings):
            # The next token may open one.
            start = seen + 1
        return start + int(self._requests.details[seat].sampling_params.thinking_token_budget)

    def is_due(self, seats: np.ndarray, positions: np.ndarray, drafts: int = 0) -> bool:
        """Whether a choice at one of `positions`, or after so many more drafts, may have to end a thought."""
        limited = self._requests.has_budget[seats]
        pairs = zip(seats[limited].tolist(), positions[limited].tolist(), strict=True)
        return any(position + drafts >= self.deadline(seat, position) for seat, position in pairs)

    def closing_token(self, seat: int, position: int) -> int:
        """The next one of those that end a thought."""
        text, ending = self._requests.tokens[seat, :position], self._markers.reasoning_end_token_ids
        written = max(count for count in range(len(ending)) if not count or text[-count:].tolist() == ending[:count])
        return int(ending[written])
