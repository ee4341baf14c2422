"""Generates for one batch: its prompt in chunks, and then the C++ loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.reader import Reader, Work
from torchwick._decoding.sampling import Sampler, Settings
from torchwick._extension import native

_SLOTS_AHEAD = 256

# Sees each step's tokens, and returns the rows that end with them.
Observer = Callable[[list[int]], list[int]]


@dataclass
class Request:
    """Its tensors are on the CPU. Lengths count slots."""

    # Empty if the prompt came as embeddings.
    prompt: Tensor
    length: int
    # As a Step has them.
    starts: Tensor
    offsets: Tensor
    settings: Settings
    max_length: int
    end_tokens: list[int]
    padding: int | None
    # Whether the state is kept, though the host may end the reply. The device knows only the end tokens.
    keeps_state_at_any_end: bool


class Decoder:
    """Call `prepare`, fill `state` with what is known, give the rest to `read_prompt`, and `run`."""

    def __init__(self, reader: Reader, request: Request) -> None:
        self.model, self.state = reader.model, reader.state
        self._reader, self._request, self._device = reader, request, reader.model.device
        self._rows = len(request.prompt)
        self._tokens = torch.empty(self._rows, 1, dtype=torch.long, device=self._device)
        self._ended = torch.tensor([[False]] * self._rows, device=self._device)
        # The padding, and then the end tokens, which only a state that cannot be cut back needs.
        ends = [] if self.state.can_be_cut_back else request.end_tokens + [-1] * (8 - len(request.end_tokens) % 8)
        self._special = torch.tensor([request.padding or 0, *ends], device=self._device)
        # If so, each step waits for the observer.
        self._waits = request.keeps_state_at_any_end and not self.state.can_be_cut_back
        self._sampler = Sampler(
            request.settings, request.prompt, request.length, request.end_tokens, self.model.vocabulary, self._device
        )

    def prepare(self, known: int) -> None:
        """For a prompt whose first `known` slots need no reading. A model that cannot be recorded fails here."""
        self._reserve_for(known, self._request.length)
        self._step()
        # So that a long reply never waits for a plan.
        may_grow = self.model.keeps_plans or self._request.max_length - 1 > self.state.capacity
        if self.state.is_smallest and self._reader.planned_capacity and may_grow:
            self._step_for(self._reader.planned_capacity)

    def _reserve_for(self, known: int, length: int) -> None:
        ahead = min(self._request.max_length - 1, length + _SLOTS_AHEAD)
        self._reader.reserve(max(self._reader.slots_to_read(known, length), ahead))

    def read_prompt(self, tokens: Tensor) -> None:
        """`tokens` are those that the state lacks."""
        self._reader.read(tokens)

    def take_logits(self, logits: Tensor) -> None:
        """In place of `read_prompt`, where the state holds all of the prompt."""
        self._reader.send_length()
        self._reader.logits.copy_(logits)

    def _choose_after_prompt(self) -> None:
        logits, length = self._reader.logits, self._reader.length

        def choose() -> None:
            self._tokens.copy_(self._sampler.choose(logits, length))

        arguments = [self._tokens, logits, length, *self._sampler.tensors]
        self.model.plan(("choose", self._sampler.structure, self._rows), None, choose, arguments).run(arguments)

    def _step(self) -> Work:
        return self._step_for(self._reader.largest_capacity)

    def _step_for(self, largest_capacity: int | None) -> Work:
        reader = self._reader

        def step() -> None:
            padding, ends = self._special[:1], self._special[1:]
            # The loop submits a step before it has seen the tokens that this step reads.
            is_over = ((self._tokens == ends) | self._ended).any(1).all().view(1, 1) if len(ends) else None
            step = reader.step(
                torch.where(self._ended, padding, self._tokens),
                horizon=reader.length + 1,
                largest_capacity=largest_capacity,
                is_wanted=None if is_over is None else ~is_over,
            )
            self._tokens.copy_(self._sampler.choose(reader.forward(step), reader.length + 1))
            reader.length += 1

        kind = "step", self._sampler.structure, len(self._special), largest_capacity is None
        sizes = largest_capacity or (None if self.state.is_smallest else self.state.capacity)
        # The loop needs the first two there.
        return reader.plan(kind, sizes, step, [self._tokens, self._ended, self._special, *self._sampler.tensors])

    def run(self, observer: Observer | None) -> Tensor:
        """Returns the new tokens, on the CPU."""
        request = self._request
        loop = native.DecodeLoop(self._rows, request.end_tokens, request.padding, not self._waits)
        self._sampler.reserve_random_numbers(request.max_length - request.length)
        try:
            self._choose_after_prompt()
            self._decode(loop, observer)
        finally:
            tokens = self._tokens_of(loop)
            self._sampler.return_random_numbers(tokens.shape[1])
        self.state.length = request.length + tokens.shape[1] - 1
        return tokens

    def _tokens_of(self, loop: Any) -> Tensor:
        return torch.tensor(loop.tokens(), dtype=torch.long, device="cpu").view(-1, self._rows).t()

    def _room(self, *limits: int | None) -> int:
        """The steps until the reply is over, the state is full or must be read again, or one of `limits` is reached."""
        ends = self._request.max_length - 1, self.state.capacity
        ahead = [end for end in (self.model.rereads_after, *limits) if end is not None and end >= self.state.length]
        return max(min(*ends, *ahead) - self.state.length, 0)

    def _is_over(self, loop: Any) -> bool:
        return bool(loop.has_ended() or self.state.length >= self._request.max_length - 1)

    def _decode(self, loop: Any, observer: Observer | None) -> None:
        """In stretches, each of which ends when it has no room left."""
        while True:
            steps = self._room()
            loop.run(self._step(), steps, observer)
            self.state.length += steps
            if self._is_over(loop):
                return
            if self.state.length == self.model.rereads_after:
                self._read_again(loop)
            else:
                self._grow_and_step()

    def _grow_and_step(self) -> None:
        self._reader.reserve(self.state.length + 1)
        step, arguments = self._step()
        step.run(arguments)
        self.state.length += 1

    def _read_again(self, loop: Any) -> None:
        tokens = torch.cat([self._request.prompt, self._tokens_of(loop)], dim=1)
        self.state.clear()
        self._reserve_for(0, tokens.shape[1])
        self._reader.read(tokens)
        self._choose_after_prompt()
