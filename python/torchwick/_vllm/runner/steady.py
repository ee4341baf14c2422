"""The quick way through steps in which the same requests each decode one more token."""

import dataclasses
from typing import Any

from torchwick._decoding.replay import Replay
from torchwick._vllm.runner.reader import Scheduled
from torchwick._vllm.runner.requests import Requests


class Steady:
    """Repeats a `first` step whose tokens were all references, so that nothing in it depends on what the host reads."""

    def __init__(self, requests: Requests, first: Scheduled, replay: Replay) -> None:
        self._requests, self._first, self._replay = requests, first, replay
        self.repeats = 0

    def repeat(self, step: Any) -> bool:
        """Queues the scheduler's step, if it is one of these."""
        names, cached = self._first.names, step.scheduled_cached_reqs
        has_news = step.finished_req_ids or step.preempted_req_ids or step.free_encoder_mm_hashes
        is_same = cached.req_ids == names and step.total_num_scheduled_tokens == len(names)
        if has_news or not is_same or self._replay.times_left <= 0:
            return False
        self._requests.add_new_blocks(self._first.spans.seats, cached)
        self._replay.play()
        self.repeats += 1
        return True

    def step_after(self, repeats: int) -> Scheduled:
        spans = self._first.spans
        return dataclasses.replace(self._first, spans=dataclasses.replace(spans, starts=spans.starts + repeats))

    def accept(self, repeats: int, latest: Any) -> list[list[int]] | None:
        """Takes a repeat's tokens, unless one of its requests has failed or left."""
        requests, answers = self._requests, self._first.answers
        chosen = latest[answers.seats]
        if chosen.min() < 0 or (requests.turns[answers.seats] != self._first.turns).any():
            return None
        requests.tokens[answers.seats, answers.starts + repeats] = chosen[:, 0]
        requests.known[answers.seats] = answers.starts + (repeats + 1)
        tokens: list[list[int]] = chosen.tolist()
        return tokens
