"""Generates one row in rounds. A *round* checks some guessed tokens, its drafts, in one step of the target model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.decoder import Decoder, Observer, Request
from torchwick._decoding.drafters import Drafter
from torchwick._decoding.reader import Reader, Work
from torchwick._extension import native


@dataclass
class Drafts:
    most: int
    # Without one, drafts are looked up in the text.
    drafter: Drafter | None
    # What rounds have cost in earlier calls, by their counts of drafts. A call adds to it.
    costs: dict[int, float]
    # If not, every round has the most drafts.
    adapts: bool


def text_of(request: Request) -> Tensor:
    """A token for each slot of the prompt, even if it came as embeddings."""
    return torch.nn.functional.pad(request.prompt, (request.length - request.prompt.shape[1], 0))


class DraftingDecoder(Decoder):
    """Its tokens are those that it would choose without drafts."""

    def __init__(self, reader: Reader, request: Request, drafts: Drafts) -> None:
        super().__init__(reader, request)
        self._drafts, self._drafter = drafts, drafts.drafter
        self._most = min(drafts.most, native.MOST_DRAFTS)
        # A round's count of tokens, and then those.
        self._result = torch.zeros(native.MOST_DRAFTS + 2, dtype=torch.long, device=self._device)
        self._drafted = torch.zeros(1, native.MOST_DRAFTS, dtype=torch.long, device=self._device)
        # The state before the latest round, in case the host ends the reply in the middle of that.
        self._saved = [torch.empty_like(each) for each in self.state.uncuttable] if self._waits else []

    def prepare(self, known: int) -> None:
        super().prepare(known)
        self._round(1 if self._drafter and self._drafts.adapts else self._most)

    def read_prompt(self, tokens: Tensor) -> None:
        def keep_up() -> None:
            if self._drafter and self._drafter.is_behind(self.state.length):
                self._drafter.read(self._request.prompt[:, : self.state.length])

        self._reader.read(tokens, keep_up)

    def _check(self, count: int) -> Work:
        reader, largest_capacity = self._reader, self._reader.largest_capacity

        def check() -> None:
            for saved, tensor in zip(self._saved, self.state.uncuttable, strict=False):
                saved.copy_(tensor)
            tokens = torch.cat([self._tokens, self._drafted[:, :count]], dim=1)
            step = reader.step(tokens, horizon=reader.length + 1, largest_capacity=largest_capacity, is_tentative=True)
            chosen = self._sampler.choose_after_each(reader.forward(step), reader.length + 1, tokens)

            # A token is read if it is what was chosen after the one before, and nothing is read from an end token on.
            is_wrong = tokens != torch.cat([self._tokens, chosen[:, :-1]], dim=1)
            if len(ends := self._special[1:]):
                is_wrong |= (tokens[..., None] == ends).any(-1)
            places = torch.arange(count + 1, device=self._device)
            kept = places.where(is_wrong, count + 1).amin(1)

            step.commit(kept)
            self._sampler.remember(chosen.where(places < kept, self._tokens))
            self._result[: count + 2] = torch.cat([kept, chosen[0]])
            self._tokens.copy_(torch.cat([self._tokens, chosen], dim=1).index_select(1, kept))
            reader.length += kept

        kind = "check", count, self._sampler.structure, len(self._special), len(self._saved)
        # The loop needs the first two there.
        arguments = [self._result, self._drafted, self._tokens, self._special, *self._saved, *self._sampler.tensors]
        return reader.plan((kind, largest_capacity or self.state.capacity), None, check, arguments)

    def _round(self, count: int) -> list[Work]:
        if count == 0:
            return [self._step()]
        if self._drafter is None:
            return [self._check(count)]
        self._drafter.reserve(self.state.capacity)
        drafting = self._drafter.round(self._result, self._drafted, count, self._sampler, self._reader)
        return [drafting, self._check(count)]

    def _text(self, loop: Any) -> Tensor:
        return torch.cat([text_of(self._request), self._tokens_of(loop)], dim=1)

    def _decode(self, loop: Any, observer: Observer | None) -> None:
        """In stretches, each of which also ends when another count of drafts is better."""
        drafts, last_slot = self._drafts, self._drafter and self._drafter.last_slot
        prompt = None if self._drafter else self._request.prompt[0, int(self._request.starts) :].tolist()
        rounds = native.DraftLoop(loop, self._most, drafts.adapts, drafts.costs, prompt)
        loop.run(self._step(), 0, observer)
        while not self._is_over(loop):
            if self.state.length == self.model.rereads_after:
                self._read_again(loop)
                loop.run(self._step(), 0, observer)
            elif last_slot and self.state.length >= last_slot:
                self._grow_and_step()
                return super()._decode(loop, observer)
            else:
                self._run_stretch(loop, rounds, observer)
        drafts.costs.update(rounds.costs())
        taken, yielded = rounds.last_round()
        if taken < yielded and self._saved:
            self._go_back(self._text(loop)[:, -taken - 1 : -1])

    def _room_for_rounds(self) -> int:
        """A round has one set of RoPE's frequencies."""
        length, drafter, change = self.state.length, self._drafter, self.model.rope_changes_at
        self._reader.reserve(min(length + self._most + 1, self._request.max_length - 1))
        change = change and change - int(self._request.offsets.max())
        limits = (drafter.last_slot, drafter.furthest_from(length)) if drafter else ()
        return self._room(None if change == length else change, *limits)

    def _run_stretch(self, loop: Any, rounds: Any, observer: Observer | None) -> None:
        room, drafter = self._room_for_rounds(), self._drafter
        count = rounds.drafts(room)
        if drafter and (count or drafter.is_behind(self.state.length)):
            text = self._text(loop)
            drafter.read(text[:, :-1])
            # As if a round had just yielded the latest token.
            self._result[:2] = torch.tensor([1, int(text[0, -1])], device="cpu")
        self.state.length += rounds.run(self._round(count), count, room, observer)
        if drafter and count:
            drafter.end = self.state.length + 1 - rounds.last_round()[0]

    def _go_back(self, tokens: Tensor) -> None:
        """To the start of the latest round, of which only these tokens were to be read."""
        for saved, tensor in zip(self._saved, self.state.uncuttable, strict=True):
            tensor.copy_(saved)
        self.state.length -= tokens.shape[1]
        self._reader.read(tokens)
