"""Has the model read what the scheduler has chosen, which leaves a hidden state for each token."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchwick._decoding.plans import Plans
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.models.served import Served
from torchwick._vllm.runner.cache import Cache
from torchwick._vllm.runner.forward import Forward
from torchwick._vllm.runner.images import Images
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.requests import Requests, Spans


@dataclass
class Scheduled:
    """One step. Its arrays have a number for each span, but `tokens` has one for each row of hidden states."""

    names: list[str]
    spans: Spans
    turns: np.ndarray
    tokens: np.ndarray
    draft_counts: np.ndarray
    # Whether a span is read as a prompt, and whether a token is chosen after it.
    is_reading: np.ndarray
    is_answered: np.ndarray
    lacks_picture: np.ndarray
    # As `Passes.plan` takes them.
    stops: dict[int, dict[int, int | None]]

    @functools.cached_property
    def answers(self) -> Spans:
        """The positions of the tokens to choose, and the rows of the hidden states before them."""
        spans, drafts = self.spans, self.draft_counts
        counts = (drafts + 1) * self.is_answered
        return Spans(spans.seats, spans.ends - drafts, counts, spans.rows + spans.counts - drafts - 1)


class Reader:
    def __init__(
        self, config: Any, plans: Plans, seats: int, model: Served, cache: Cache, adapters: Adapters | None
    ) -> None:
        self.plans, self.requests = plans, Requests(config, plans, seats)
        self.latest = Latest(seats, config.num_speculative_tokens)
        self.images = Images(model.module, self.requests) if config.model_config.is_multimodal_model else None
        self.forward = Forward(config, plans, self.requests, self.latest, model, cache, self.images)
        self._states, self._adapters = cache.states, adapters
        if self._states is not None:
            self.requests.listeners.append(self._states.leave)

    def warm_up(self) -> None:
        self.requests.send_blocks([0])
        self.forward.warm_up()

    def _stops(self, step: Any, spans: Spans) -> dict[int, dict[int, int | None]]:
        seats, stops = self.requests.seats, dict[int, dict[int, int | None]]()
        if self.images is not None:
            self.images.update(step)
            stops = {seat: dict.fromkeys(edges) for seat, edges in self.images.edges(spans).items()}
        if self._states is not None:
            for name, snapshot in step.snapshots.restored.items():
                self._states.restore(seats[name], snapshot)
            for name, saved in step.snapshots.saved.items():
                stops.setdefault(seats[name], {}).update(saved)
        return stops

    def take(self, step: Any, proposed: Mapping[str, list[int]]) -> Scheduled:
        """The scheduler says how many of the `proposed` drafts are checked."""
        requests, spans = self.requests, self.requests.update(step)
        draft_counts, is_special = np.zeros((2, requests.spare_seat), np.int64)
        for name, drafts in step.scheduled_spec_decode_tokens.items():
            seat, own = requests.seats[name], proposed.get(name, [])[: len(drafts)]
            requests.tokens[seat, requests.known[seat] :][: len(own)] = own
            draft_counts[seat] = len(drafts)
        if self._adapters is not None and len(spans):
            requests.adapter_places[spans.seats] = self._adapters.places_of(requests.adapters[spans.seats])
        stops = self._stops(step, spans)
        # A request that has just joined may share cached blocks that another fills in this very step.
        is_special[[*stops, *(requests.seats[new.req_id] for new in step.scheduled_new_reqs)]] = True

        known, draft_counts = requests.known[spans.seats], draft_counts[spans.seats]
        ahead = spans[spans.starts >= known]
        requests.tokens[ahead.seats, ahead.starts] = self.latest.choice(ahead.seats, 0)
        owners, numbers = spans.each_token()
        tokens = requests.tokens[spans.seats[owners], spans.starts[owners] + numbers]
        is_reading = (spans.counts > draft_counts + 1) | (is_special[spans.seats] > 0)
        # A prompt's pass cannot take back wrong drafts, so it leaves out those that only pad a new request.
        spans.counts, draft_counts = spans.counts - draft_counts * is_reading, draft_counts * ~is_reading
        names, turns = list(step.num_scheduled_tokens), requests.turns[spans.seats]
        flags = is_reading, spans.ends >= known, requests.lacks_picture[spans.seats]
        return Scheduled(names, spans, turns, tokens, draft_counts, *flags, stops)

    def read(self, step: Scheduled, verify: Callable[[], np.ndarray] | None = None) -> None:
        self.forward.run(step.spans, step.tokens, step.is_reading, step.stops, verify)
