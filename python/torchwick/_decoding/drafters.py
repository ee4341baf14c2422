"""Models that guess how another's text goes on: a smaller one, or that model's own head."""

import math
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.reader import Model, Reader, Work
from torchwick._decoding.sampling import Sampler
from torchwick._decoding.step import Step

# Of the target's latest hidden states. It holds what a head has not read, and a chunk or a stretch beyond that.
_RING_SLOTS = 1024
_MOST_UNREAD = 256
_LONGEST_STRETCH = 512


def _number(value: int) -> Tensor:
    return torch.full((1, 1), value, device="cpu")


class Drafter:
    """It reads the target's text from slot `first`, and counts its own slots from there."""

    # Whether it must read each token while the target still has something of it.
    follows_closely = False

    def __init__(self, model: Model, first: int) -> None:
        self.first, self._reader = first, self._new_reader(model, first)
        # What it has read, with any tokens before `first`.
        self._text = torch.zeros(1, 0, dtype=torch.long, device="cpu")

    def _new_reader(self, model: Model, first: int) -> Reader:
        return Reader(model, _number(0), _number(0), may_forget=True)

    def reader_for(self, target: Model, starts: Tensor, offsets: Tensor, may_forget: bool) -> Reader:
        return Reader(target, starts, offsets, may_forget)

    @property
    def end(self) -> int:
        """The target's first slot that it has not read."""
        return self.first + self._reader.state.length

    @end.setter
    def end(self, slot: int) -> None:
        self._reader.state.length = slot - self.first

    @property
    def last_slot(self) -> int | None:
        """Where its own context is full."""
        return self._reader.model.context and self.first + self._reader.model.context

    def furthest_from(self, slot: int) -> int | None:
        """How far the target may go before `is_behind` is asked again."""
        return slot + _LONGEST_STRETCH if self.follows_closely else None

    def is_behind(self, slot: int) -> bool:
        return self.follows_closely and slot - self.end > _MOST_UNREAD

    def reserve(self, slot: int) -> None:
        self._reader.reserve(max(slot - self.first, 1))

    def read(self, text: Tensor) -> None:
        """`text` has a token for each of the target's slots, up to where this one is to be."""
        reader, unread = self._reader, self._known(text[:, self.end :])
        if unread.shape[1]:
            reader.read(unread)
        else:
            reader.send_length()

    def _known(self, tokens: Tensor) -> Tensor:
        """Relatives pad one vocabulary to different sizes."""
        return tokens.clamp(max=self._reader.model.vocabulary - 1)

    def pause(self, text: Tensor) -> bool:
        """Returns whether it is worth keeping for a later call."""
        if self.follows_closely and text.shape[1] > self.end:
            self.read(text)
        self._text = text[:, : self.end]
        return self._reader.state.can_be_cut_back

    def resume(self, model: Model, text: Tensor, known: int) -> bool:
        """Goes back to what it shares with this text, if that is of use. The target has `known` slots of it."""
        count = min(self._text.shape[1], text.shape[1] - 1, known if self.follows_closely else text.shape[1])
        shared = int((self._text[0, :count] == text[0, :count]).cumprod(0).sum())
        old = self._reader.model
        fits = (model.shapes(), model.device, model.layer_devices) == (old.shapes(), old.device, old.layer_devices)
        if not fits or shared < max(self.first, known if self.follows_closely else 0):
            return False
        self._reader.model, self.end = model, shared
        return True

    def round(self, result: Tensor, drafts: Tensor, count: int, sampler: Sampler, target: Reader) -> Work:
        """Reads the tokens of the last round's `result`, and writes `count` drafts."""
        reader, largest_capacity = self._reader, self._reader.largest_capacity

        def draft() -> None:
            hidden: list[Tensor] = []
            shared: dict[str, Any] = {"horizon": target.length + 1, "largest_capacity": largest_capacity}
            shared["take_hidden"] = hidden.append if self.follows_closely else None
            last = result[:1] - 1
            logits = reader.forward(reader.step(self._known(result[None, 1 : count + 2]), last=last, **shared))
            reader.length += result[:1]
            hidden[:] = [each.index_select(1, last) for each in hidden]

            state, chooser = reader.state.scratch(), sampler.scratch()
            for number in range(count):
                token = chooser.choose(_as_scores(logits, target.model.vocabulary), target.length + (number + 1))
                drafts[:, number : number + 1] = token
                if number + 1 < count:
                    step = reader.step(self._known(token), length=reader.length + number, **shared)
                    step.is_wanted, step.earlier_hidden = token >= 0, hidden[-1] if hidden else None
                    logits = reader.model.forward(step, state)

        kind = "draft", count, sampler.structure, target.model.vocabulary, largest_capacity or reader.state.capacity
        return reader.plan(kind, None, draft, [result, drafts, target.length, *sampler.tensors])


def _as_scores(logits: Tensor, vocabulary: int) -> Tensor:
    """A drafter's faults may cost drafts, and never the reply."""
    finite = logits.float().nan_to_num(0.0, 0.0, -math.inf)
    return torch.nn.functional.pad(finite, (0, vocabulary - logits.shape[1]), value=-math.inf)


class _RingReader(Reader):
    ring: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.ring, *super().tensors]


class _TargetReader(_RingReader):
    def forward(self, step: Step) -> Tensor:
        step.take_hidden = lambda hidden: self.ring.index_copy_(1, step.slots % _RING_SLOTS, hidden.float())
        return super().forward(step)


class _HeadReader(_RingReader):
    def forward(self, step: Step) -> Tensor:
        step.earlier_hidden = self.ring.index_select(1, step.positions[0] % _RING_SLOTS)
        return super().forward(step)


class HeadDrafter(Drafter):
    """A head reads each token with the target's hidden state of the slot before, which is also its position."""

    follows_closely = True

    def __init__(self, model: Model, first: int, features: int) -> None:
        self._ring = torch.zeros(1, _RING_SLOTS, features, dtype=torch.float32, device=model.device)
        super().__init__(model, first)

    def _new_reader(self, model: Model, first: int) -> Reader:
        reader = _HeadReader(model, _number(0), _number(first - 1), may_forget=True)
        reader.ring = self._ring
        return reader

    def reader_for(self, target: Model, starts: Tensor, offsets: Tensor, may_forget: bool) -> Reader:
        reader = _TargetReader(target, starts, offsets, may_forget)
        reader.ring = self._ring
        return reader
