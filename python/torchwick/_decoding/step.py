"""One forward pass, as a model's layers see it. Prefill, decoding and verifying drafts differ only in its shape."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchwick._decoding.paging import Slots


class Recurrence(NamedTuple):
    """A recurrent state that was computed with a step's `is_real` in mind. Any other would be corrupted."""

    final: Tensor
    # Gives the state after only some of the step's tokens, from a column of counts.
    stopped_after: Callable[[Tensor], Tensor]


@dataclass
class Step:
    """All its tensors are on the device, so one plan serves any of their values."""

    # (rows, width)
    tokens: Tensor
    # (..., rows, width). Some models have several for each token.
    positions: Tensor
    # (rows, width): whether a token may change recurrent state. Padding does not, nor a step past the end of the reply.
    is_real: Tensor
    # Where the tokens go in the KV cache, and what they attend to.
    slots: Slots
    # (1,): one more than the highest position, once the prompt or else this step has been read.
    horizon: Tensor
    # (rows, 1): each row's count of tokens. Later columns only fill its bucket.
    counts: Tensor
    # Drafts may be wrong, so recurrent state stays as it is until `commit`.
    has_drafts: bool = False

    # Recurrent layers leave these.
    commits: list[Callable[[Tensor], object]] = field(default_factory=list, init=False)
    recurrences: list[Recurrence] = field(default_factory=list, init=False)
    _twins: dict[torch.device, "Step"] = field(default_factory=dict, init=False)

    @staticmethod
    def starting(tokens: Tensor, positions: Tensor) -> "Step":
        """A chunk that starts a text, and has no cache. A model shows its shapes in one."""
        rows, width = tokens.shape
        columns = torch.arange(width, dtype=torch.int32, device=tokens.device).expand(rows, width)
        zeros = columns[:, :1]
        slots = Slots(zeros, columns, zeros, columns + 1, zeros[0], reach=width)
        return Step(tokens, positions, columns >= 0, slots, zeros[0] + width, zeros + width)

    def on(self, device: torch.device) -> "Step":
        """The step as the layers on that device see it."""
        if device == self.tokens.device:
            return self
        if device not in self._twins:
            self._twins[device] = dataclasses.replace(_moved(self, device), slots=_moved(self.slots, device))
        return self._twins[device]

    def commit(self, counts: Tensor) -> None:
        """Lets the first `counts` tokens of each row change the recurrent state."""
        for commit in self.commits:
            commit(counts)
        for device, twin in self._twins.items():
            if twin.commits:
                twin.commit(counts.to(device))

    def has_commits(self) -> bool:
        return any(each.commits for each in (self, *self._twins.values()))


def _moved(record: Any, device: torch.device) -> Any:
    tensors = {name: each.to(device) for name, each in vars(record).items() if isinstance(each, Tensor)}
    return dataclasses.replace(record, **tensors)


# For the functions deep inside a model, to which it hands nothing down.
current_step: ContextVar[Step | None] = ContextVar("torchwick_step", default=None)


def recorded_step() -> Step | None:
    """The step that this thread is running. Dynamo cannot read a context variable, and never traces a step."""
    return None if torch.compiler.is_dynamo_compiling() else current_step.get()
