"""What the runner knows of the running requests. Each has a seat, its row in arrays that a step reads all at once."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding.plans import Plans

_BLOCKS_AT_ONCE = 512


@dataclass
class Spans:
    """For each of some seats: `counts` tokens from position `starts` on, whose hidden states go to `rows` and on."""

    seats: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.seats)

    def __getitem__(self, some: Any) -> "Spans":
        return Spans(self.seats[some], self.starts[some], self.counts[some], self.rows[some])

    @staticmethod
    def joined(parts: list["Spans"]) -> "Spans":
        return Spans(*np.concatenate([[each.seats, each.starts, each.counts, each.rows] for each in parts], axis=1))

    @property
    def ends(self) -> np.ndarray:
        ends: np.ndarray = self.starts + self.counts
        return ends

    def each_token(self) -> tuple[np.ndarray, np.ndarray]:
        """Its span's number, and its own number in that span."""
        spans = np.arange(len(self)).repeat(self.counts)
        return spans, np.arange(len(spans)) - (self.counts.cumsum() - self.counts)[spans]


NO_SPANS = Spans(*np.zeros((4, 0), np.int64))


@dataclass
class Choices:
    """Each is the token at one of `positions`, from the hidden state in one of `rows`, after `numbers` drafts."""

    seats: np.ndarray
    rows: np.ndarray
    positions: np.ndarray
    numbers: np.ndarray
    # By a choice's number: a bit for each token that the grammar allows.
    grammars: dict[int, np.ndarray] = field(default_factory=dict)


class Requests:
    """The last seat is for padding. Its blocks are all block 0, which vLLM keeps empty."""

    def __init__(self, config: Any, plans: Plans, count: int) -> None:
        self._plans = plans
        self.spare_seat, self.vocabulary = count, config.model_config.get_vocab_size()
        self._seeds = random.Random(f"{config.model_config.seed} {config.parallel_config.data_parallel_index}")
        self.seats: dict[str, int] = {}
        self._free = list(range(count))
        # Each is told of a seat that has become free.
        self.listeners: list[Callable[[int], object]] = []
        # As the scheduler first described each.
        self.details: list[Any] = [None] * (count + 1)

        def column(dtype: type = np.int64) -> np.ndarray:
            return np.zeros(count + 1, dtype)

        length = config.model_config.max_model_len + 2 * config.num_speculative_tokens + 2
        self.tokens = np.zeros((count + 1, length), np.int32)
        # The tokens that the host has. After them come drafts, or a reference to the one that the device is further.
        self.known, self._computed = column(), column()
        # Counts a seat's requests, so that a late token cannot go to the next of them.
        self.turns = column()
        self.blocks = np.zeros((count + 1, -(-length // config.cache_config.block_size)), np.int32)
        self.block_counts = column()
        self.device_blocks = torch.zeros(self.blocks.shape, dtype=torch.int32, device="webgpu")
        # The places in `blocks` that the device lacks. Requests that run in step all get a block at once.
        self._unsent: list[int] = []

        # The temperature, top-p and the logarithm of min-p.
        self.reals = np.zeros((3, count + 1), np.float32)
        self.seeds, self.top_k = column(), column()
        # How many of the likeliest tokens are reported, or -1 for no log probabilities.
        self.logprobs, self.prompt_logprobs = column(), column()
        # For repetition, presence and frequency.
        self.penalties = np.zeros((3, count + 1), np.float32)
        self.has_penalties, self.has_biases, self.has_bad_words = column(bool), column(bool), column(bool)
        self.has_mask, self.has_grammar, self.has_budget = column(bool), column(bool), column(bool)

        # An adapter's number and its place on the device, or 0.
        self.adapters, self.adapter_places = column(), column()
        # The end of the last picture, and how far the positions of later tokens are from their count.
        self.pictures_end, self.shifts = column(), column()
        self.lacks_picture = column(bool)
        # The start and the end of the second text of a pair.
        self.second_texts = np.zeros((2, count + 1), np.int64)

    def update(self, step: Any) -> Spans:
        """Returns what is scheduled. A preempted request comes back as a new one."""
        # Ranks must hand out the same seats, and each process has its own order for a set of strings.
        for name in sorted(step.finished_req_ids | (step.preempted_req_ids or set())):
            if name in self.seats:
                self._leave(name)
        for new in step.scheduled_new_reqs:
            self._join(new)
        cached = step.scheduled_cached_reqs
        seats = self.seats_of(cached.req_ids)
        self._computed[seats] = cached.num_computed_tokens
        self.add_new_blocks(seats, cached)
        # In a pipeline, only the last stage has seen the tokens that it chose.
        for seat, start, tokens in zip(seats, cached.num_computed_tokens, cached.new_token_ids, strict=False):
            self._put(seat, start, tokens)

        seats = self.seats_of(step.num_scheduled_tokens)
        counts = np.fromiter(step.num_scheduled_tokens.values(), np.int64, len(seats))
        return Spans(seats, self._computed[seats], counts, counts.cumsum() - counts)

    def add_new_blocks(self, seats: np.ndarray, cached: Any) -> None:
        for number in itertools.compress(itertools.count(), cached.new_block_ids):
            self._add_blocks(seats[number], cached.new_block_ids[number])
        while self._unsent:
            self.send_blocks(self._unsent[-_BLOCKS_AT_ONCE:])
            del self._unsent[-_BLOCKS_AT_ONCE:]

    def _store_blocks(self, places: Tensor, blocks: Tensor) -> None:
        self.device_blocks.view(-1).index_copy_(0, places, blocks)

    def send_blocks(self, places: list[int]) -> None:
        padded = np.resize(np.array(places, np.int64), _BLOCKS_AT_ONCE)
        self._plans.run(self._store_blocks, padded, self.blocks.take(padded))

    def seats_of(self, names: Any) -> np.ndarray:
        return np.fromiter(map(self.seats.__getitem__, names), np.int64, len(names))

    def _leave(self, name: str) -> None:
        self._free.append(seat := self.seats.pop(name))
        self.details[seat] = None
        self.turns[seat] += 1
        for listener in self.listeners:
            listener(seat)

    def _join(self, new: Any) -> None:
        if new.req_id in self.seats:
            self._leave(new.req_id)
        seat = self.seats[new.req_id] = self._free.pop()
        self.details[seat], self._computed[seat] = new, new.num_computed_tokens
        self.known[seat] = self.block_counts[seat] = 0
        self._put(seat, 0, new.prefill_token_ids)
        self._add_blocks(seat, new.block_ids)
        self.adapters[seat], self.shifts[seat] = new.lora_request.lora_int_id if new.lora_request else 0, 0
        places = (each.mm_position for each in new.mm_features or ())
        self.pictures_end[seat] = max((each.offset + each.length for each in places), default=0)
        self.lacks_picture[seat] = False
        if new.sampling_params is not None:
            self._note_settings(seat, new.sampling_params)
        else:
            self.second_texts[:, seat] = (new.pooling_params.extra_kwargs or {}).get("compressed_token_type_ids", 0)

    def _put(self, seat: int, start: int, tokens: list[int]) -> None:
        self.tokens[seat, start : start + len(tokens)] = tokens
        self.known[seat] = max(self.known[seat], start + len(tokens))

    def _add_blocks(self, seat: int, by_group: tuple[list[int], ...]) -> None:
        for blocks in filter(None, by_group):
            first = int(seat * self.blocks.shape[1] + self.block_counts[seat])
            self.blocks.reshape(-1)[first : first + len(blocks)] = blocks
            self._unsent += range(first, first + len(blocks))
            self.block_counts[seat] += len(blocks)

    def _note_settings(self, seat: int, params: Any) -> None:
        self.reals[:, seat] = params.temperature, params.top_p, math.log(params.min_p) if params.min_p else -math.inf
        self.seeds[seat] = self._seeds.getrandbits(63) if params.seed is None else (params.seed + 2**63) % 2**64 - 2**63
        self.top_k[seat] = params.top_k if 0 < params.top_k < self.vocabulary else 0
        for counts, asked in ((self.logprobs, params.logprobs), (self.prompt_logprobs, params.prompt_logprobs)):
            counts[seat] = -1 if asked is None else self.vocabulary if asked < 0 else asked
        penalties = min(max(params.repetition_penalty, 1e-20), 1e20), params.presence_penalty, params.frequency_penalty
        self.penalties[:, seat], self.has_penalties[seat] = penalties, penalties != (1, 0, 0)
        self.has_bad_words[seat] = bool(params.bad_words_token_ids)
        self.has_biases[seat] = bool(params.logit_bias or params.min_tokens or params.bad_words_token_ids)
        self.has_mask[seat] = bool(params.allowed_token_ids)
        self.has_grammar[seat] = params.structured_outputs is not None
        self.has_budget[seat] = params.thinking_token_budget is not None

    def text(self, seat: int) -> np.ndarray:
        return self.tokens[seat, : self.known[seat]]
