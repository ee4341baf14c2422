"""One forward pass of a model over its state. Decoding a token and reading a prompt's chunk differ only in width."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recurrence(NamedTuple):
    """A recurrent state that was computed with a step's `is_real` in mind. Any other would be corrupted."""

    final: Tensor
    # Gives the state after only a count of the step's tokens: one for all rows, or a column of them.
    stopped_after: Callable[[Tensor], Tensor]


@dataclass
class Step:
    """All its tensors are on the device, so one plan serves any of their values.

    A *slot* is a token's place in its row, counting the padding on the left.
    """

    # (rows, width)
    tokens: Tensor
    # (1,): the slots that are filled before the step.
    length: Tensor
    # (rows, 1): each row's first slot that is not padding.
    starts: Tensor
    # (..., rows, 1): a token's position is its slot plus this. Some models have several positions for each token.
    offsets: Tensor
    # (1,): the slots that are filled once the prompt, or else this step, has been read.
    horizon: Tensor
    # (1,), int32: the slots that the state has room for.
    capacity: Tensor
    # If the plan is to serve any capacity up to this one, and not only the present one.
    largest_capacity: int | None = None
    # (1,): in a chunk, the last column that has a token. Later ones only fill its size class.
    last: Tensor | None = None
    # (1, 1): in decoding, false for the step that runs past the end of all rows.
    is_wanted: Tensor | None = None
    # A tentative step reads drafts, which may be wrong. What cannot be cut back stays as it is until `commit`.
    is_tentative: bool = False
    commits: list[Callable[[Tensor], object]] = field(default_factory=list)
    recurrences: list[Recurrence] = field(default_factory=list)
    # Is given the model's last hidden states, as (rows, width, features).
    take_hidden: Callable[[Tensor], object] | None = None
    # For a model's head: the hidden state that came before each token.
    earlier_hidden: Tensor | None = None
    _bounds: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _twins: dict[torch.device, "Step"] = field(default_factory=dict)

    def on(self, device: torch.device) -> "Step":
        """The step as the layers on that device see it."""
        if device == self.tokens.device:
            return self
        if device not in self._twins:
            tensors = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
            moved: Any = {name: each.to(device) for name, each in tensors.items() if isinstance(each, Tensor)}
            self._twins[device] = Step(**moved, largest_capacity=self.largest_capacity, is_tentative=self.is_tentative)
        return self._twins[device]

    @functools.cached_property
    def slots(self) -> Tensor:
        return self.length + torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @property
    def positions(self) -> Tensor:
        """Columns without a token get positions that a model's tables are sure to have."""
        slots = self.slots if self.last is None else self.slots.minimum(self.length + self.last)
        return (slots + self.offsets).clamp(min=0)

    @functools.cached_property
    def is_real(self) -> Tensor:
        """For each token, whether it may change a state that cannot be cut back. It broadcasts to (rows, width)."""
        if self.is_wanted is not None:
            return self.is_wanted
        assert self.last is not None
        return (self.slots >= self.starts) & (self.slots <= self.length + self.last)

    def commit(self, count: Tensor) -> None:
        """Lets the first `count` tokens of a tentative step change the state."""
        for commit in self.commits:
            commit(count)
        for device, twin in self._twins.items():
            if twin.commits:
                twin.commit(count.to(device))

    def visible_slots(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Each query's first slot, and the one after its last."""
        if window not in self._bounds:
            first, ends = self.starts.int().unsqueeze(1), self.slots.int() + 1
            self._bounds[window] = first.maximum(ends - window) if window else first, ends
        return self._bounds[window]


# For the functions deep inside a model, to which it hands nothing down.
current_step: ContextVar[Step | None] = ContextVar("torchwick_step", default=None)


def recorded_step() -> Step | None:
    """The step that this thread is running. Dynamo cannot read a context variable, and never traces a step."""
    return None if torch.compiler.is_dynamo_compiling() else current_step.get()
