"""A model with its state, and its place in the text."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchwick._decoding.sizes import SHORTEST_BATCH, round_up_coarsely
from torchwick._decoding.state import Batch, Name, Shape, State
from torchwick._decoding.step import Step
from torchwick._extension import native

# Over all rows. Longer chunks gain little, and hold up Ctrl-C and the display on a small GPU.
_CHUNK_TOKENS = 512

# A recording with its arguments.
Work = tuple[Any, list[Tensor]]


class Model(Protocol):
    device: torch.device
    # Of each layer that has state. The steps themselves are on `device`.
    layer_devices: Mapping[int, torch.device]
    vocabulary: int
    # The most positions that it is made for.
    context: int | None
    # From this position on, its RoPE has other frequencies.
    rope_changes_at: int | None
    # A sequence that grows past this many slots is read again from its start.
    rereads_after: int | None
    # Whether its plans outlast a call.
    keeps_plans: bool

    def shapes(self) -> Mapping[Name, Shape]: ...

    def forward(self, step: Step, state: State) -> Tensor:
        """Returns the logits that follow each row's last token, or each token of a tentative step."""

    def plan(self, kind: Hashable, sizes: Hashable, function: Callable[[], Any], arguments: list[Tensor]) -> Any:
        """The recording of `function`. The first of each kind builds the shaders for all sizes, if it has any."""


class Reader:
    """`starts` and `offsets` are as a Step has them, but on the CPU."""

    def __init__(self, model: Model, starts: Tensor, offsets: Tensor, may_forget: bool) -> None:
        self.model, device, rows = model, model.device, len(starts)
        width = max(_CHUNK_TOKENS // rows // SHORTEST_BATCH, 1) * SHORTEST_BATCH
        self.state = State(model.shapes(), Batch(rows, device, width, may_forget), model.layer_devices)
        # Plans count this up. Whoever runs them keeps `state.length` in step.
        self.length = torch.empty(1, dtype=torch.long, device=device)
        # Those that follow what `read` was given.
        self.logits = torch.empty(rows, model.vocabulary, dtype=torch.float32, device=device)
        self._capacity = torch.empty(1, dtype=torch.int32, device=device)
        self._starts, self._offsets = starts.to(device), offsets.to(device)

    @property
    def _places(self) -> dict[str, Any]:
        return {"length": self.length, "capacity": self._capacity, "starts": self._starts, "offsets": self._offsets}

    @property
    def tensors(self) -> list[Tensor]:
        """The arguments of any plan that calls `forward`."""
        return [*self._places.values(), *self.state.tensors]

    @property
    def planned_capacity(self) -> int | None:
        """One plan can serve all capacities up to this."""
        return self.state.planned_capacity(self.model.context)

    @property
    def largest_capacity(self) -> int | None:
        """For a Step. The fewest keys have a plan of their own, whose attention needs one dispatch less."""
        return None if self.state.is_smallest else self.planned_capacity

    def plan(self, kind: Hashable, sizes: Hashable, function: Callable[[], Any], arguments: list[Tensor]) -> Work:
        arguments = [*arguments, *self.tensors]
        whole_kind: Any = kind, type(self), self.state.batch, self._offsets.shape
        return self.model.plan(whole_kind, sizes, function, arguments), arguments

    def step(self, tokens: Tensor, **others: Any) -> Step:
        return Step(tokens=tokens, **self._places | others)

    def forward(self, step: Step) -> Tensor:
        return self.model.forward(step, self.state)

    def reserve(self, slots: int) -> None:
        if slots > self.state.capacity:
            self.state.reserve(slots)
            self._capacity.copy_(torch.tensor([self.state.capacity], dtype=torch.int32, device="cpu"))

    def _padded(self, count: int) -> int:
        """A chunk's padding writes keys too, and windows leave room for no more than the widest step."""
        return min(round_up_coarsely(count, SHORTEST_BATCH), self.state.batch.widest_step)

    def slots_to_read(self, known: int, length: int) -> int:
        """Only the last chunk is padded."""
        tail = (length - known) % self.state.batch.widest_step
        return length - tail + self._padded(tail)

    def send_length(self) -> None:
        self.length.copy_(torch.tensor([self.state.length], device="cpu"))

    def read(self, tokens: Tensor, after_chunk: Callable[[], None] = lambda: None) -> None:
        """`tokens` are those that the state lacks."""
        horizon = self.state.length + tokens.shape[1]
        self.reserve(self.slots_to_read(self.state.length, horizon))
        self.send_length()
        for number, chunk in enumerate(tokens.split(self.state.batch.widest_step, dim=1)):
            # Queued chunks could not be interrupted.
            if number > 0:
                native.synchronize(self.model.device.index)
            self._prefill(chunk, horizon)
            after_chunk()

    def _prefill(self, chunk: Tensor, horizon: int) -> None:
        count = chunk.shape[1]
        width = self._padded(count)
        tokens = torch.nn.functional.pad(chunk, (0, width - count)).to(self.model.device)
        counts = torch.tensor([count - 1, horizon], device=self.model.device)
        # The smallest cache is paged too, so that its shaders serve every later prompt.
        largest_capacity = self.planned_capacity and (self.largest_capacity or self.state.capacity)

        def prefill() -> None:
            step = self.step(tokens, last=counts[:1], horizon=counts[1:], largest_capacity=largest_capacity)
            self.logits.copy_(self.forward(step))
            self.length += counts[:1] + 1

        kind, sizes = ("prefill", largest_capacity is None), (width, largest_capacity or self.state.capacity)
        recording, arguments = self.plan(kind, sizes, prefill, [tokens, counts, self.logits])
        recording.run(arguments)
        self.state.length += count
