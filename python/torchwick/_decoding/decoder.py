"""Generates for one batch: its prompt in chunks, and then the C++ loop."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from torchwick._decoding.sampling import Sampler, Settings
from torchwick._decoding.sizes import SHORTEST_BATCH, round_up_coarsely
from torchwick._decoding.state import Batch, Name, Shape, State
from torchwick._decoding.step import Step
from torchwick._extension import native

# Over all rows. Longer chunks gain little, and hold up Ctrl-C and the display on a small GPU.
_CHUNK_TOKENS = 512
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


class Model(Protocol):
    device: torch.device
    vocabulary: int
    # A sequence that grows past this many slots is read again from its start.
    rereads_after: int | None
    # Whether its plans outlast a call.
    keeps_plans: bool

    def shapes(self) -> Mapping[Name, Shape]: ...

    def forward(self, step: Step, state: State) -> Tensor:
        """Returns the logits that follow each row's last token."""

    def plan(self, kind: Hashable, sizes: Hashable, function: Callable[[], Any], arguments: list[Tensor]) -> Any:
        """The recording of `function`. The first of each kind builds the shaders for all sizes, if it has any."""


class Decoder:
    """Call `prepare`, fill `state` with what is known, give the rest to `read_prompt`, and `run`."""

    def __init__(self, model: Model, request: Request, may_forget: bool) -> None:
        self.model, self._request, self._device = model, request, model.device
        self._rows = len(request.prompt)
        width = max(_CHUNK_TOKENS // self._rows // SHORTEST_BATCH, 1) * SHORTEST_BATCH
        self.state = State(model.shapes(), Batch(self._rows, self._device, width, may_forget))

        self._tokens = torch.empty(self._rows, 1, dtype=torch.long, device=self._device)
        self._ended = torch.tensor([[False]] * self._rows, device=self._device)
        # The padding, and then the end tokens, which only a state that cannot be cut back needs.
        ends = [] if self.state.can_be_cut_back else request.end_tokens + [-1] * (8 - len(request.end_tokens) % 8)
        self._special = torch.tensor([request.padding or 0, *ends], device=self._device)
        self._length = torch.empty(1, dtype=torch.long, device=self._device)
        self._capacity = torch.empty(1, dtype=torch.int32, device=self._device)
        self._starts, self._offsets = request.starts.to(self._device), request.offsets.to(self._device)
        self._logits = torch.empty(self._rows, model.vocabulary, dtype=torch.float32, device=self._device)
        self._sampler = Sampler(
            request.settings, request.prompt, request.length, request.end_tokens, model.vocabulary, self._device
        )

    def prepare(self, known: int) -> None:
        """For a prompt whose first `known` slots need no reading. A model that cannot be recorded fails here."""
        self._reserve_for(known, self._request.length)
        self._step()
        # So that a long reply never waits for a plan.
        may_grow = self.model.keeps_plans or self._request.max_length - 1 > self.state.capacity
        if self.state.is_smallest and self.state.planned_capacity and may_grow:
            self._step_for(self.state.planned_capacity)

    def _reserve_for(self, known: int, length: int) -> None:
        tail = (length - known) % self.state.batch.widest_step
        padded = length - tail + round_up_coarsely(tail, SHORTEST_BATCH)
        self._reserve(max(padded, min(self._request.max_length - 1, length + _SLOTS_AHEAD)))

    def _reserve(self, slots: int) -> None:
        self.state.reserve(slots)
        self._capacity.copy_(torch.tensor([self.state.capacity], dtype=torch.int32, device="cpu"))

    def read_prompt(self, tokens: Tensor) -> None:
        """`tokens` are those that the state lacks."""
        horizon = self.state.length + tokens.shape[1]
        self._length.copy_(torch.tensor([self.state.length], device="cpu"))
        for number, chunk in enumerate(tokens.split(self.state.batch.widest_step, dim=1)):
            # Queued chunks could not be interrupted.
            if number > 0:
                native.synchronize(self._device.index)
            self._prefill(chunk, horizon)

    def take_logits(self, logits: Tensor) -> None:
        """In place of `read_prompt`, where the state holds all of the prompt."""
        self._length.copy_(torch.tensor([self.state.length], device="cpu"))
        self._logits.copy_(logits)

    def _plan(self, kind: Hashable, sizes: Hashable, function: Callable[[], Any], arguments: list[Tensor]) -> Any:
        return self.model.plan((kind, self.state.batch, self._offsets.shape), sizes, function, arguments)

    def _forward(self, tokens: Tensor, **others: Any) -> Tensor:
        return self.model.forward(Step(tokens=tokens, **self._places, **others), self.state)

    @property
    def _places(self) -> dict[str, Any]:
        return {"length": self._length, "capacity": self._capacity, "starts": self._starts, "offsets": self._offsets}

    def _prefill(self, chunk: Tensor, horizon: int) -> None:
        count = chunk.shape[1]
        width = round_up_coarsely(count, SHORTEST_BATCH)
        tokens = torch.nn.functional.pad(chunk, (0, width - count)).to(self._device)
        counts = torch.tensor([count - 1, horizon], device=self._device)

        def prefill() -> None:
            self._logits.copy_(self._forward(tokens, last=counts[:1], horizon=counts[1:]))
            self._length += counts[:1] + 1

        arguments = [tokens, counts, *self._places.values(), self._logits, *self.state.tensors]
        self._plan("prefill", (width, self.state.capacity), prefill, arguments).run(arguments)
        self.state.length += count

    def _choose_after_prompt(self) -> None:
        def choose() -> None:
            self._tokens.copy_(self._sampler.choose(self._logits, self._length))

        arguments = [self._tokens, self._logits, self._length, *self._sampler.tensors]
        self._plan(("choose", self._sampler.structure), None, choose, arguments).run(arguments)

    def _step(self) -> tuple[Any, list[Tensor]]:
        """The fewest keys have a plan of their own, whose attention needs one dispatch less."""
        return self._step_for(None if self.state.is_smallest else self.state.planned_capacity)

    def _step_for(self, largest_capacity: int | None) -> tuple[Any, list[Tensor]]:
        def step() -> None:
            padding, ends = self._special[:1], self._special[1:]
            # The loop submits a step before it has seen the tokens that this step reads.
            is_over = ((self._tokens == ends) | self._ended).any(1).all().view(1, 1) if len(ends) else None
            logits = self._forward(
                torch.where(self._ended, padding, self._tokens),
                horizon=self._length + 1,
                largest_capacity=largest_capacity,
                is_wanted=None if is_over is None else ~is_over,
            )
            self._tokens.copy_(self._sampler.choose(logits, self._length + 1))
            self._length += 1

        # The loop needs the first two there.
        arguments = [self._tokens, self._ended, self._special, *self._places.values()]
        arguments += [*self._sampler.tensors, *self.state.tensors]
        kind = "step", self._sampler.structure, len(self._special), largest_capacity is None
        sizes = largest_capacity or (None if self.state.is_smallest else self.state.capacity)
        return self._plan(kind, sizes, step, arguments), arguments

    def run(self, observer: Observer | None, runs_ahead: bool) -> Tensor:
        """Returns the new tokens, on the CPU. Unless the loop `runs_ahead`, each step waits for the observer."""
        request = self._request
        loop = native.DecodeLoop(self._rows, request.end_tokens, request.padding, runs_ahead)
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

    def _decode(self, loop: Any, observer: Observer | None) -> None:
        """In stretches, each of which ends when the state is full or must be read again."""
        final_length, reread = self._request.max_length - 1, self.model.rereads_after
        step, arguments = self._step()
        while True:
            rereads = reread is not None and self.state.length <= reread
            end = min(final_length, self.state.capacity, reread if reread and rereads else final_length)
            steps = max(end - self.state.length, 0)
            step.repeat(arguments, loop, steps, observer)
            self.state.length += steps
            if loop.has_ended() or self.state.length >= final_length:
                return
            del arguments
            if self.state.length == reread:
                self._read_again(torch.cat([self._request.prompt, self._tokens_of(loop)], dim=1))
                step, arguments = self._step()
            else:
                self._reserve(self.state.length + 1)
                step, arguments = self._step()
                step.run(arguments)
                self.state.length += 1

    def _read_again(self, tokens: Tensor) -> None:
        self.state.clear()
        self._reserve_for(0, tokens.shape[1])
        self.read_prompt(tokens)
        self._choose_after_prompt()
