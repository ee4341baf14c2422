"""Repetition, presence and frequency penalties. The device keeps their counts, so no step waits for a token."""

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.plans import Plans
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.requests import Requests

_LARGEST_TALLY = np.iinfo(np.int16).max


def _width(vocabulary: int) -> int:
    """A row of whole words is uploaded without a kernel."""
    return vocabulary + vocabulary % 2


def bytes_for(seats: int, vocabulary: int) -> int:
    return 2 * seats * _width(vocabulary)


class Penalties:
    """A seat has a *tally* for each token: 0 if its text lacks that token, or else 1 more than its count in the reply.

    Drafts may be wrong, so they are not tallied, but compared one by one.
    """

    def __init__(self, plans: Plans, requests: Requests, latest: Latest) -> None:
        self._plans, self._requests, self._latest = plans, requests, latest
        self._vocabulary = self._no_token = requests.vocabulary
        self._tallies = torch.zeros(requests.spare_seat, _width(self._vocabulary), dtype=torch.int16, device="webgpu")
        # How much of each seat's text has been tallied.
        self._lengths = np.zeros(requests.spare_seat, np.int64)
        requests.listeners.append(lambda seat: self._lengths.put(seat, 0))

    def _start(self, seat: int) -> None:
        text = self._requests.text(seat)
        tallies = np.bincount(text[self._requests.details[seat].prompt_len :], minlength=self._tallies.shape[1])
        tallies[text] += 1
        self._tallies[seat].copy_(torch.from_numpy(tallies.clip(max=_LARGEST_TALLY).astype(np.int16)))
        self._lengths[seat] = len(text)

    def _count(self, tokens: Tensor) -> None:
        """Takes a token or a reference for each seat."""
        places = self._latest.resolve(tokens)[:, None]
        is_token, places = places != self._no_token, places.clamp(max=self._vocabulary - 1)
        before = self._tallies.gather(1, places)
        self._tallies.scatter_(1, places, torch.where(is_token, before.clamp(1, _LARGEST_TALLY - 1) + 1, before))

    def _count_next(self, seats: np.ndarray) -> None:
        def move_on() -> None:
            self._lengths[seats] += 1

        tokens = np.full(len(self._lengths), self._no_token)
        tokens[seats] = self._requests.tokens[seats, self._lengths[seats]]
        self._plans.run(self._count, tokens)
        self._plans.on_repeat(move_on)
        move_on()

    def _catch_up(self, seats: np.ndarray, lengths: np.ndarray) -> None:
        for seat in set(seats[self._lengths[seats] == 0].tolist()):
            self._start(seat)
        while len(behind := seats[self._lengths[seats] < lengths]):
            self._count_next(behind)

    def _penalize(self, scores: Tensor, seats: Tensor, settings: Tensor, *drafts: Tensor) -> None:
        repetition, presence, frequency = settings
        tallies = self._tallies[seats, : self._vocabulary].int()
        tokens = torch.arange(self._vocabulary, dtype=torch.int32, device=scores.device)
        said = (tallies - 1).clamp(min=0)
        for draft in drafts:
            said = said + (self._latest.resolve(draft).int()[:, None] == tokens)
        repeated = torch.where(tallies + said > 0, scoring.penalized(scores, repetition), scores)
        scores.copy_(repeated - frequency * said - presence * (said > 0))

    def apply(self, scores: Tensor, seats: np.ndarray, positions: np.ndarray, draft_counts: np.ndarray) -> None:
        """Each row of `scores` is for the token at one of `positions`, which follows so many drafts."""
        requests, lengths = self._requests, positions - draft_counts
        penalized = requests.has_penalties[seats]
        self._catch_up(seats[penalized], lengths[penalized])
        drafts = [
            np.where(number < draft_counts, requests.tokens[seats, lengths + number], self._no_token)
            for number in range(self._latest.drafts)
        ]
        self._plans.run(self._penalize, scores, seats, requests.penalties.take(seats, 1)[..., None], *drafts)

    def warm_up(self, scores: Tensor) -> None:
        self._count_next(np.zeros(0, np.int64))
        self.apply(scores, *np.zeros((3, len(scores)), np.int64))
