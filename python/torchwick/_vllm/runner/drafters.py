"""Guess how each request goes on: with a head that reads the target's hidden states, or from the text so far."""

from typing import Any, Protocol

import numpy as np

from torchwick._vllm.runner.forward import Forward
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.requests import Requests, Spans
from torchwick._vllm.runner.sampler import Sampler


class Drafter(Protocol):
    def propose(self, spans: Spans, is_reading: np.ndarray, answered: np.ndarray) -> list[list[int]]:
        """Drafts for each of the spans that has just been `answered`. They may be references."""


class HeadDrafter:
    """A head reads a token together with the target's states for the one before. Its drafts stay on the device."""

    def __init__(self, config: Any, requests: Requests, latest: Latest, forward: Forward, sampler: Sampler) -> None:
        self._requests, self._latest, self._forward, self._sampler = requests, latest, forward, sampler
        self._block_size: int = config.cache_config.block_size
        self._context: int = min(
            config.model_config.max_model_len, config.speculative_config.draft_model_config.max_model_len
        )

    def propose(self, spans: Spans, is_reading: np.ndarray, answered: np.ndarray) -> list[list[int]]:
        """Follows the target through each span, up to a rejected draft, and goes on from the `answered` ones."""
        requests = self._requests
        owners, numbers = spans.each_token()
        tokens = np.zeros(len(self._forward.hidden), np.int32)
        tokens[spans.rows[owners] + numbers] = requests.tokens[spans.seats[owners], spans.starts[owners] + numbers + 1]
        last = requests.known[spans.seats] - 1
        ends = np.minimum(np.minimum(spans.ends, last), self._context)
        followed = Spans(spans.seats, spans.starts, ends - spans.starts, spans.rows)
        self._forward.run(followed[followed.counts > 0], tokens, is_reading[followed.counts > 0], {})

        room = np.minimum(requests.block_counts[spans.seats] * self._block_size, self._context) - ends
        counts = np.where(answered & (ends == last), np.minimum(room + 1, self._latest.drafts), 0)
        going_on = Spans(spans.seats, ends - 1, np.ones_like(ends), spans.rows + followed.counts - 1)
        for number in range(counts.max()):
            some = going_on[counts > number]
            if number:
                some.starts += number
                tokens[some.rows] = self._latest.draft(some.seats, number - 1)
                self._forward.run(some, tokens, np.zeros(len(some), bool), {})
            self._sampler.take_best(some.rows, self._latest.draft(some.seats, number))
        references = self._latest.draft(spans.seats[:, None], np.arange(self._latest.drafts)).tolist()
        return [each[:count] for each, count in zip(references, counts.tolist(), strict=True)]

    def warm_up(self) -> None:
        self._forward.warm_up()
        self._sampler.warm_up(edits=None)


class LookupDrafter:
    """Finds where the text's ending has occurred before, and proposes what followed there."""

    def __init__(self, config: Any, requests: Requests) -> None:
        self._requests, self._count = requests, config.num_speculative_tokens
        self._shortest: int = config.speculative_config.prompt_lookup_min
        self._longest: int = config.speculative_config.prompt_lookup_max

    def _drafts_after(self, text: np.ndarray) -> list[int]:
        """After the latest of the longest matches. Past the end of the text, the drafts repeat themselves."""
        ends, found = np.flatnonzero(text[:-1] == text[-1]), None
        for length in range(1, self._longest + 1):
            if not len(ends):
                break
            found = ends[-1] if length >= self._shortest else None
            ends = ends[ends >= length]
            ends = ends[text[ends - length] == text[-1 - length]]
        return [] if found is None else list(np.resize(text[found + 1 :][: self._count], self._count).tolist())

    def propose(self, spans: Spans, is_reading: np.ndarray, answered: np.ndarray) -> list[list[int]]:
        pairs = zip(spans.seats.tolist(), answered.tolist(), strict=True)
        return [self._drafts_after(self._requests.text(seat)) if goes_on else [] for seat, goes_on in pairs]
