"""Whisper's rules for timestamps. They go by the latest tokens, so on the host, each step would wait for them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Timestamps(NamedTuple):
    # Each token from this one on is a time. The one before it asks for none.
    first: int
    # Words come before this token.
    end: int
    # The latest time at which a text may start.
    latest_start: int

    def records(self, rows: int, device: torch.device) -> Tensor:
        """For each row: these settings, its last token and the one before, and its latest time. -1 is no token."""
        return torch.tensor([[*self, -1, -1, self.first - 1]] * rows, dtype=torch.int32, device=device)


def constrained(scores: Tensor, records: Tensor) -> Tensor:
    """A time opens a segment, and one that is not earlier closes it. The next may open at that same time."""
    first, end, latest_start, last, before, latest = records.split(1, 1)
    tokens = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    is_time = tokens >= first
    has_closed = (last >= first) & (before >= 0) & (before < first)
    # Each row's range of times that may come next, and its first other token that may.
    least = torch.where(has_closed, latest, latest + 1)
    most = torch.where(last < 0, latest_start, torch.where((last >= first) & ~has_closed, 0, len(tokens)))
    least_word = torch.where(last < 0, first, end.where(has_closed, 0))
    times = scores.where(is_time & (tokens >= least) & (tokens <= most), -math.inf)
    words = scores.where((tokens >= least_word) & (tokens < first - 1), -math.inf)
    # A time is due once all of them together are likelier than any word.
    is_due = times.logsumexp(-1, keepdim=True) > words.amax(-1, keepdim=True)
    return torch.where(is_time | is_due, times, words)


def note(records: Tensor, chosen: Tensor) -> None:
    """A row that has ended goes on with its end token."""
    _, end, _, last, _, latest = records.split(1, 1)
    token = chosen.where(last != end, end)
    records[:, 3:] = torch.cat([token, last, latest.maximum(token)], 1)
