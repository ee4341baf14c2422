"""The sampler's steps on the device. Each is recorded, and has a row for each choice."""

import math

import torch
from torch import Tensor

from torchwick._extension import native
from torchwick._hf.sampling import top_p_floor


def mask(scores: Tensor, words: Tensor, bits: Tensor) -> None:
    """`words` has a bit for each token, and `bits` the value of each of a word's."""
    allowed = (words[:, :, None] & bits).flatten(1)[:, : scores.shape[1]]
    scores.masked_fill_(allowed == 0, -math.inf)


def edit(scores: Tensor, places: Tensor, values: Tensor) -> None:
    """A place may repeat only with the same values."""
    before, penalty, after = values
    biased = scores.view(-1)[places] + before
    scores.view(-1).index_copy_(0, places, torch.where(biased < 0, biased * penalty, biased / penalty) + after)


def take_best(scores: Tensor, tokens: Tensor) -> None:
    """A row whose best score is not finite gets -1. NaN counts as the best."""
    best = scores.argmax(-1, keepdim=True)
    tokens.copy_(best.where(scores.gather(1, best).abs() < math.inf, -1))


def draw(scores: Tensor, tokens: Tensor, reals: Tensor, integers: Tensor, ranked: int) -> None:
    """A temperature of 0 is greedy. Filters other than min-p see only the `ranked` best scores of a row."""
    temperature, top_p, log_min_p = reals
    scaled = scores / torch.where(temperature > 0, temperature, 1)
    floor = scaled.amax(-1, keepdim=True) + log_min_p
    if ranked:
        top, top_k = scaled.topk(ranked).values, integers[2]
        floor = torch.where(top_k > 0, floor.maximum(top.gather(1, (top_k - 1).clamp(min=0))), floor)
        floor = torch.where(top_p < 1, floor.maximum(top_p_floor(scaled, top, floor, top_p)), floor)
    # Given the scores themselves, `perturb` would raise for the whole batch if one were NaN.
    noise = native.perturb(torch.zeros_like(scaled), integers, integers.new_zeros(1))
    take_best(torch.where(temperature > 0, scaled.masked_fill(scaled < floor, -math.inf) + noise, scores), tokens)


def rate(logits: Tensor, tokens: Tensor, ids: Tensor, logprobs: Tensor, ranks: Tensor) -> None:
    """The given token comes first, and then the likeliest."""
    every = logits.log_softmax(-1)
    own, top = every.gather(1, tokens.clamp(min=0)), every.topk(ids.shape[1] - 1)
    ids.copy_(torch.cat([tokens, top.indices], dim=1))
    logprobs.copy_(torch.cat([own, top.values], dim=1))
    ranks.copy_((every >= own).sum(-1))
