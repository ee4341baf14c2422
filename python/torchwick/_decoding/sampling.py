"""Chooses tokens on the device, for a batch whose rows share their settings, without leaving a step's plan."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchwick._decoding import scoring
from torchwick._extension import native

# More than any cache can hold.
_MOST_STEPS = 2**28


@dataclass
class Settings:
    draws: bool = False
    penalty: float = 1.0
    # How many first tokens the penalty ignores, such as padding: for each row, or one count for all.
    unpenalized: Sequence[int] = (0,)
    min_length: int = 0
    suppressed: Sequence[int] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def _seen_tokens(prompt: torch.Tensor, skipped: Sequence[int], vocabulary: int) -> torch.Tensor:
    seen = torch.zeros(len(prompt), vocabulary, dtype=torch.bool, device="cpu")
    for row, (tokens, start) in enumerate(zip(prompt, itertools.cycle(skipped), strict=False)):
        seen[row, tokens[start:].clamp(0, vocabulary - 1)] = True
    return seen


def mask_of(tokens: Sequence[int], vocabulary: int, device: torch.device | str) -> torch.Tensor:
    """Tokens outside the vocabulary are passed over, as in transformers."""
    mask = torch.zeros(vocabulary, dtype=torch.bool, device="cpu")
    mask[[token for token in tokens if 0 <= token < vocabulary]] = True
    return mask.to(device)


class Sampler:
    """`structure` is all that shapes a plan. The rest is in `tensors`, so that other values reuse that plan."""

    def __init__(
        self,
        settings: Settings,
        prompt: torch.Tensor,
        length: int,
        end_tokens: list[int],
        vocabulary: int,
        device: torch.device,
    ) -> None:
        self._settings = settings
        self._penalizes = settings.penalty != 1
        self._delays_end = settings.min_length > length
        self._device = device
        self._prompt_length = length
        self._numbers_a_step = len(prompt) * vocabulary
        self._top_k = settings.top_k if settings.top_k < vocabulary else 0
        self.structure = (
            *(settings.draws, self._penalizes, self._delays_end, bool(settings.suppressed)),
            *(self._top_k, settings.top_p < 1, settings.min_p > 0),
        )

        log_min_p = math.log(settings.min_p) if settings.min_p > 0 else -math.inf
        reals = [settings.penalty, settings.temperature, settings.top_p, log_min_p]
        self._reals = torch.tensor(reals, dtype=torch.float32, device=device)
        # The seed, and the generator's offset for a sequence of length 0.
        self._stream = torch.empty(2, dtype=torch.long, device=device)
        self.tensors = [self._reals, self._stream]
        if self._penalizes:
            self._seen = _seen_tokens(prompt, settings.unpenalized, vocabulary).to(device)
            self.tensors.append(self._seen)
        if self._delays_end:
            self._ends = mask_of(end_tokens, vocabulary, device)
            self._min_length = torch.tensor([settings.min_length], device=device)
            self.tensors += [self._ends, self._min_length]
        if settings.suppressed:
            self._suppressed = mask_of(settings.suppressed, vocabulary, device)
            self.tensors.append(self._suppressed)

    def choose(self, logits: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        """Returns a column of tokens, for sequences that have `length` so far."""
        scores = self._scores(logits, length, self._seen if self._penalizes else None)
        if self._settings.draws:
            scores = native.perturb(scores, self._stream, length)
        tokens = scores.argmax(-1, keepdim=True)
        self.remember(tokens)
        return tokens

    def choose_after_each(self, logits: torch.Tensor, length: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the row that `choose` would give in turn, if one sequence went on with this row of `tokens`.

        The first of those is the latest that was chosen, and `length` counts it. Each place in a sequence has its own
        random numbers, so that drafts change nothing of what is drawn.
        """
        places, seen = torch.arange(len(logits), device=self._device), None
        if self._penalizes:
            earlier = tokens.where(places <= places[:, None], tokens[:, :1])
            seen = self._seen.repeat(len(logits), 1).scatter_(1, earlier, True)
        scores = self._scores(logits, length + places[:, None], seen)
        if self._settings.draws:
            stream = self._stream + length * self._numbers_a_step * torch.arange(2, device=self._device)
            scores = native.perturb(scores, stream, torch.zeros_like(length))
        return scores.argmax(-1).unsqueeze(0)

    def remember(self, tokens: torch.Tensor) -> None:
        if self._penalizes:
            self._seen.scatter_(1, tokens, True)

    def scratch(self) -> "Sampler":
        """A twin whose choices this one does not remember. From similar logits, it mostly draws the same tokens."""
        twin = copy.copy(self)
        if self._penalizes:
            twin._seen = self._seen.clone()
        return twin

    def _scores(self, logits: torch.Tensor, length: torch.Tensor, seen: torch.Tensor | None) -> torch.Tensor:
        penalty, temperature, _, _ = self._reals
        scores = logits.float()
        if seen is not None:
            scores = torch.where(seen, scoring.penalized(scores, penalty), scores)
        if self._delays_end:
            scores = scores.masked_fill(self._ends & (length < self._min_length), -math.inf)
        if self._settings.suppressed:
            scores = scores.masked_fill(self._suppressed, -math.inf)
        return self._truncated(scores / temperature) if self._settings.draws else scores

    def _truncated(self, scores: torch.Tensor) -> torch.Tensor:
        _, _, top_p, log_min_p = self._reals
        has_top_p, has_min_p = self._settings.top_p < 1, self._settings.min_p > 0
        ranked = self._top_k or (scores.shape[1] if has_top_p else 0)
        return scoring.truncated(scores, ranked, None, top_p if has_top_p else None, log_min_p if has_min_p else None)

    def reserve_random_numbers(self, most_steps: int) -> None:
        """All at once, so that other threads draw other numbers."""
        if self._settings.draws:
            self._reserved_count = min(max(most_steps, 1), _MOST_STEPS) * self._numbers_a_step
            self._reserved = native.reserve_random(self._device, self._reserved_count)
            numbers = self._reserved.seed, self._reserved.offset - self._prompt_length * self._numbers_a_step
            self._stream.copy_(torch.tensor([(number + 2**63) % 2**64 - 2**63 for number in numbers], device="cpu"))

    def return_random_numbers(self, steps: int) -> None:
        """All but those of the steps that counted, whatever the device has run."""
        if self._settings.draws:
            native.return_unused_random(
                self._device, self._reserved, self._reserved_count, steps * self._numbers_a_step
            )
