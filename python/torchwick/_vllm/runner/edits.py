"""What requests' biases, bans, budgets, penalties and masks make of the next tokens' scores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.plans import Plans
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.penalties import Penalties
from torchwick._vllm.runner.requests import Choices, Requests
from torchwick._vllm.runner.thinking import Thinking

# Finite, so that a ban gives way when a grammar allows nothing else.
_BAN = -1e30
# Far above any score, and still finite after the least temperature.
_FORCE = 1e9
_BIASES_AT_ONCE = 1024
_BITS = (1 << np.arange(32)).astype(np.int32)


def _biases_after(reply: np.ndarray, params: Any) -> dict[int, float]:
    """Only bad words need the reply's tokens, and not just their count."""
    banned = list(params.all_stop_token_ids) if len(reply) < params.min_tokens else []
    for *start, last in params.bad_words_token_ids or ():
        if not start or reply[-len(start) :].tolist() == start:
            banned.append(last)
    return (params.logit_bias or {}) | dict.fromkeys(banned, _BAN)


class Edits:
    def __init__(self, plans: Plans, requests: Requests, latest: Latest, thinking: Thinking) -> None:
        self._plans, self._requests, self._vocabulary = plans, requests, requests.vocabulary
        self._penalties, self._thinking = Penalties(plans, requests, latest), thinking

    def _copy_of(self, logits: Tensor) -> Tensor:
        self._plans.run(Tensor.copy_, scores := torch.empty_like(logits), logits)
        return scores

    def _biases(self, seats: np.ndarray, positions: np.ndarray) -> dict[int, float]:
        """By their places in all rows of scores."""
        requests, biases = self._requests, {}
        for row in np.flatnonzero(requests.has_biases[seats]).tolist():
            request = requests.details[seats[row]]
            reply = requests.tokens[seats[row], request.prompt_len : positions[row]]
            if len(reply) < request.sampling_params.min_tokens:
                self._plans.limit_repeats(request.sampling_params.min_tokens - len(reply) - 1)
            for token, bias in _biases_after(reply, request.sampling_params).items():
                # A tokenizer may have an end token or a word that the model lacks, and so never chooses.
                if token < self._vocabulary:
                    biases[row * self._vocabulary + token] = bias
        return biases

    def _ends_of_thoughts(self, seats: np.ndarray, positions: np.ndarray) -> dict[int, float]:
        """As biases."""
        forced = {}
        for row in np.flatnonzero(self._requests.has_budget[seats]).tolist():
            seat, position = int(seats[row]), int(positions[row])
            tokens_left = self._thinking.deadline(seat, position) - position
            self._plans.limit_repeats(tokens_left - 1)
            if tokens_left <= 0:
                forced[row * self._vocabulary + self._thinking.closing_token(seat, position)] = _FORCE
        return forced

    def _add(self, scores: Tensor, biases: dict[int, float]) -> None:
        places, values = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
        for first in range(0, len(places), _BIASES_AT_ONCE):
            piece = np.arange(first, first + _BIASES_AT_ONCE).clip(max=len(places) - 1)
            self._plans.run(scoring.add_biases, scores, places[piece], values[piece])

    def _allowed_bits(self, seat: int, grammar: np.ndarray | None) -> np.ndarray:
        bits = np.full(-(-self._vocabulary // 32), -1, np.int32)
        if self._requests.has_mask[seat]:
            flags = np.zeros(32 * len(bits), bool)
            flags[self._requests.details[seat].sampling_params.allowed_token_ids] = True
            bits = np.packbits(flags, bitorder="little").view("<i4")
        return bits if grammar is None else bits & grammar

    def scores(self, logits: Tensor, choices: Choices, some: np.ndarray) -> Tensor:
        """`logits` have a row for `some` of the choices, and stay as they are."""
        requests, seats, positions = self._requests, choices.seats[some], choices.positions[some]
        biases = self._biases(seats, positions) | self._ends_of_thoughts(seats, positions)
        penalizes = requests.has_penalties[seats].any()
        masks = requests.has_mask[seats].any() or not choices.grammars.keys().isdisjoint(some.tolist())
        if not (biases or penalizes or masks):
            return logits
        self._add(scores := self._copy_of(logits), biases)
        if penalizes:
            self._penalties.apply(scores, seats, positions, choices.numbers[some])
        if masks:
            words = [*map(self._allowed_bits, seats, map(choices.grammars.get, some.tolist()))]
            self._plans.run(scoring.mask, scores, np.stack(words), _BITS)
        return scores

    def warm_up(self, logits: Tensor) -> None:
        self._add(scores := self._copy_of(logits), {0: 0})
        self._penalties.warm_up(scores)
        self._plans.run(scoring.mask, scores, np.stack([self._allowed_bits(0, None)] * len(scores)), _BITS)
