"""Repetition, presence and frequency penalties. The device keeps their counts, so no step waits for a token."""

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.plans import Plans
from torchwick._vllm.latest import Latest
from torchwick._vllm.requests import Requests

_LARGEST_TALLY = np.iinfo(np.int16).max


def _width(vocabulary: int) -> int:
    """A row of whole words is uploaded without a kernel."""
    return vocabulary + vocabulary % 2


def bytes_for(seats: int, vocabulary: int) -> int:
    return 2 * seats * _width(vocabulary)


class Penalties:
    """A seat has a *tally* for each token: 0 if its text lacks that token, or else 1 more than its count in the reply.

    Tallies cover the tokens that the host knows. The few after those are compared one by one.
    """

    def __init__(self, plans: Plans, requests: Requests, latest: Latest) -> None:
        self._plans, self._requests, self._latest = plans, requests, latest
        self._vocabulary = requests.vocabulary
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
        """Takes a token or -1 for each seat."""
        places = tokens.clamp(min=0)[:, None]
        before = self._tallies.gather(1, places)
        after = before.clamp(1, _LARGEST_TALLY - 1) + 1
        self._tallies.scatter_(1, places, after.where(tokens[:, None] >= 0, before))

    def _catch_up(self, seats: np.ndarray) -> None:
        requests = self._requests
        for seat in set(seats[self._lengths[seats] == 0].tolist()):
            self._start(seat)
        while len(seats := seats[self._lengths[seats] < requests.known[seats]]):
            tokens = np.full(len(self._lengths), -1)
            tokens[seats] = requests.tokens[seats, self._lengths[seats]]
            self._plans.run(self._count, tokens)
            self._lengths[seats] += 1

    def _penalize(self, scores: Tensor, seats: Tensor, untallied: Tensor, settings: Tensor) -> None:
        repetition, presence, frequency = settings
        tallies = self._tallies[seats, : self._vocabulary].int()
        tokens = torch.arange(self._vocabulary, dtype=torch.int32, device=scores.device)
        said = (tallies - 1).clamp(min=0)
        for column in self._latest.resolve(untallied).int().split(1, dim=1):
            said = said + (column == tokens)
        repeated = torch.where(tallies + said > 0, scoring.penalized(scores, repetition), scores)
        scores.copy_(repeated - frequency * said - presence * (said > 0))

    def apply(self, scores: Tensor, seats: np.ndarray, positions: np.ndarray) -> None:
        """Each row of `scores` is for the token at one of `positions`."""
        requests = self._requests
        self._catch_up(seats[requests.has_penalties[seats]])
        later = requests.known[seats, None] + np.arange(max(self._latest.drafts, 1))
        # No token has the vocabulary's size as its number.
        untallied = np.where(later < positions[:, None], requests.tokens[seats[:, None], later], self._vocabulary)
        self._plans.run(self._penalize, scores, seats, untallied, requests.penalties.take(seats, 1)[..., None])

    def warm_up(self, scores: Tensor) -> None:
        self._plans.run(self._count, np.full(len(self._lengths), -1))
        self.apply(scores, *np.zeros((2, len(scores)), np.int64))
