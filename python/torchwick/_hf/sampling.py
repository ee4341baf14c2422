"""Chooses tokens on the device, as transformers' logits processors would."""

import math
from dataclasses import dataclass

import torch

from torchwick._extension import native


@dataclass
class Settings:
    draws: bool = False
    penalty: float = 1.0
    min_length: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def top_p_floor(scores: torch.Tensor, top: torch.Tensor, floor: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The lowest score that top-p keeps of those from `floor` up. `top` has all of those, in order."""
    best = top[:, :1]
    total = (scores - best).exp().masked_fill(scores < floor, 0).sum(-1, keepdim=True)
    weights = (top - best).exp()
    return torch.where(weights.cumsum(-1) - weights < top_p * total, top, best).amin(-1, keepdim=True)


class Sampler:
    """`structure` is all that shapes a plan. The rest is in `tensors`, so that other values reuse that plan."""

    def __init__(
        self, settings: Settings, prompt: torch.Tensor, end_tokens: list[int], vocabulary: int, device: torch.device
    ) -> None:
        self._settings = settings
        self._penalizes = settings.penalty != 1
        self._delays_end = settings.min_length > prompt.shape[1]
        self._generator: torch.Generator = native.default_generator(device.index)
        self._numbers_a_step = len(prompt) * vocabulary
        self._top_k = settings.top_k if settings.top_k < vocabulary else 0
        self.structure = (
            *(settings.draws, self._penalizes, self._delays_end),
            *(self._top_k, settings.top_p < 1, settings.min_p > 0),
        )

        seed = self._generator.initial_seed()
        log_min_p = math.log(settings.min_p) if settings.min_p > 0 else -math.inf
        reals = [settings.penalty, settings.temperature, settings.top_p, log_min_p]
        offset = self._generator.get_offset() - prompt.shape[1] * self._numbers_a_step
        integers = [(number + 2**63) % 2**64 - 2**63 for number in (seed, offset, settings.min_length)]
        self._reals = torch.tensor(reals, dtype=torch.float32, device=device)
        self._integers = torch.tensor(integers, device=device)
        self.tensors = [self._reals, self._integers]
        if self._penalizes:
            seen = torch.zeros(len(prompt), vocabulary, dtype=torch.bool, device="cpu")
            self._seen = seen.scatter_(1, prompt.clamp(0, vocabulary - 1), True).to(device)
            self.tensors.append(self._seen)
        if self._delays_end:
            ends = torch.zeros(vocabulary, dtype=torch.bool, device="cpu")
            ends[[token for token in end_tokens if 0 <= token < vocabulary]] = True
            self._ends = ends.to(device)
            self.tensors.append(self._ends)

    def choose(self, logits: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        """Returns a column of tokens, for sequences that have `length` so far."""
        penalty, temperature, _, _ = self._reals
        scores = logits.float()
        if self._penalizes:
            scores = torch.where(self._seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if self._delays_end:
            scores = scores.masked_fill(self._ends & (length < self._integers[2]), -math.inf)
        if self._settings.draws:
            scores = native.perturb(self._truncated(scores / temperature), self._integers, length)
        tokens = scores.argmax(-1, keepdim=True)
        if self._penalizes:
            self._seen.scatter_(1, tokens, True)
        return tokens

    def _truncated(self, scores: torch.Tensor) -> torch.Tensor:
        """Each filter is a floor under the scores, so tokens that tie stay or go together."""
        _, _, top_p, log_min_p = self._reals
        has_top_p, has_min_p = self._settings.top_p < 1, self._settings.min_p > 0
        if not self._top_k and not has_top_p:
            return (
                scores.masked_fill(scores < scores.amax(-1, keepdim=True) + log_min_p, -math.inf)
                if has_min_p
                else scores
            )
        top = scores.topk(self._top_k or scores.shape[1]).values
        best, floor = top[:, :1], top[:, -1:]
        if has_top_p:
            floor = top_p_floor(scores, top, floor, top_p)
        if has_min_p:
            floor = floor.maximum(best + log_min_p)
        return scores.masked_fill(scores < floor, -math.inf)

    def advance_generator(self, steps: int) -> None:
        """By the steps that counted, whatever the device has run."""
        if self._settings.draws:
            self._generator.set_offset(self._generator.get_offset() + steps * self._numbers_a_step)
