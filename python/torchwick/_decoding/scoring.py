"""The arithmetic of sampling. Scores have a row for each choice, and a setting has a column, or one value for all."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._extension import native

# The most long rows that `topk` takes without sorting them.
ROWS_AT_ONCE = 64


def penalized(scores: Tensor, is_repeated: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(is_repeated, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def masked(scores: Tensor, words: Tensor) -> Tensor:
    """`words` has a bit for each token that is allowed."""
    bits = (words[..., None] >> torch.arange(32, dtype=torch.int32, device=words.device)) & 1
    return scores.masked_fill(bits.flatten(-2)[..., : scores.shape[1]] == 0, -math.inf)


def _filtered(
    scores: Tensor, ranked: int, log_min_p_first: Tensor, top_k: Tensor, top_p: Tensor, log_min_p_last: Tensor
) -> Tensor:
    """Applies the filters in this order. Top-k and top-p see only the `ranked` best scores, and 0 turns them off.

    Each filter is a floor under the scores, so tokens that tie stay or go together.
    """
    if not ranked:
        floor = scores.amax(-1, keepdim=True) + log_min_p_first.maximum(log_min_p_last)
        return scores.masked_fill(scores < floor, -math.inf)
    tops = [some.topk(ranked).values for some in scores.split(ROWS_AT_ONCE)]
    top = tops[0] if len(tops) == 1 else torch.cat(tops)
    best = top[:, :1]
    floor = top.gather(1, (top_k.long() - 1).clamp(min=0)).masked_fill(top_k == 0, -math.inf)
    floor = floor.maximum(best + log_min_p_first)
    floor = torch.where(top_p < 1, floor.maximum(_top_p_floor(scores, top, floor, top_p)), floor)
    return scores.masked_fill(scores < floor.maximum(best + log_min_p_last), -math.inf)


def _top_p_floor(scores: Tensor, top: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    """The lowest score that top-p keeps of those from `floor` up. `top` has the best of them, in order."""
    best = top[:, :1]
    total = (scores - best).exp().masked_fill(scores < floor, 0).sum(-1, keepdim=True)
    weights = (top - best).exp()
    return torch.where(weights.cumsum(-1) - weights < top_p * total, top, best).amin(-1, keepdim=True)


def as_int64(number: int) -> int:
    """Seeds and counters wrap around."""
    return (number + 2**63) % 2**64 - 2**63


def _with_noise(scores: Tensor, seeds: Tensor, counters: Tensor) -> Tensor:
    """The best of these is a draw from the scores' softmax. A row takes its seed's numbers from its counter on."""
    noise: Tensor = native.gumbel_noise(seeds, counters, scores.shape)
    return scores + noise


def best_of(scores: Tensor) -> Tensor:
    """A row whose best score is not finite gets -1. NaN counts as the best."""
    best = scores.argmax(-1, keepdim=True)
    return best.where(scores.gather(1, best).abs() < math.inf, -1)


class Draw(NamedTuple):
    """The settings of a draw. A temperature of 0 is greedy."""

    temperature: Tensor
    log_min_p_first: Tensor
    top_k: Tensor
    top_p: Tensor
    log_min_p_last: Tensor
    seed: Tensor
    counter: Tensor


def choose(scores: Tensor, ranked: int, draw: Draw | None) -> tuple[Tensor, Tensor]:
    """Each row's token, and the scores that it was chosen from. Without a `draw`, all rows are greedy."""
    if draw is None:
        return best_of(scores), scores
    filters = draw.log_min_p_first, draw.top_k, draw.top_p, draw.log_min_p_last
    kept = _filtered(scores / torch.where(draw.temperature > 0, draw.temperature, 1), ranked, *filters)
    return best_of(torch.where(draw.temperature > 0, _with_noise(kept, draw.seed, draw.counter), scores)), kept


def bits_for(tokens: list[int], vocabulary: int, are_allowed: bool) -> list[int]:
    """The words of a mask that allows only these tokens, or all others. Any outside the vocabulary is left out."""
    flags = torch.full((-(-vocabulary // 32), 32), not are_allowed, device="cpu")
    flags.view(-1)[[token for token in tokens if 0 <= token < vocabulary]] = are_allowed
    words: list[int] = (flags.long() << torch.arange(32, device="cpu")).sum(1).tolist()
    return words
