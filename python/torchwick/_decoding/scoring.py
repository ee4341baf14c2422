"""The steps of sampling, on the device. Scores have a row for each choice, and a setting has that or one for all."""

import math

import torch
from torch import Tensor

from torchwick._extension import native


def penalized(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


def truncated(
    scores: Tensor, ranked: int, top_k: Tensor | None, top_p: Tensor | None, log_min_p: Tensor | None
) -> Tensor:
    """Keeps at most the `ranked` best scores of a row, or all if that is 0, and of those what the filters keep.

    Each filter is a floor under the scores, so tokens that tie stay or go together. A `top_k` of 0 keeps all, even
    past `ranked`.
    """
    if not ranked and log_min_p is None:
        return scores
    top = scores.topk(ranked).values if ranked else scores.amax(-1, keepdim=True)
    best = top[:, :1]
    floor = top[:, -1:] if ranked else torch.full_like(best, -math.inf)
    if ranked and top_k is not None:
        floor = top.gather(1, (top_k - 1).clamp(min=0)).masked_fill(top_k == 0, -math.inf)
    if ranked and top_p is not None:
        floor = torch.where(top_p < 1, floor.maximum(_top_p_floor(scores, top, floor, top_p)), floor)
    if log_min_p is not None:
        floor = floor.maximum(best + log_min_p)
    return scores.masked_fill(scores < floor, -math.inf)


def _top_p_floor(scores: Tensor, top: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    """The lowest score that top-p keeps of those from `floor` up. `top` has the best of them, in order."""
    best = top[:, :1]
    total = (scores - best).exp().masked_fill(scores < floor, 0).sum(-1, keepdim=True)
    weights = (top - best).exp()
    return torch.where(weights.cumsum(-1) - weights < top_p * total, top, best).amin(-1, keepdim=True)


def mask(scores: Tensor, words: Tensor, bits: Tensor) -> None:
    """`words` has a bit for each token, and `bits` the value of each of a word's."""
    allowed = (words[:, :, None] & bits).flatten(1)[:, : scores.shape[1]]
    scores.masked_fill_(allowed == 0, -math.inf)


def add_biases(scores: Tensor, places: Tensor, biases: Tensor) -> None:
    """A place may repeat, but only with the same bias, which it gets once."""
    scores.view(-1).index_copy_(0, places, scores.view(-1)[places] + biases)


def best_of(scores: Tensor) -> Tensor:
    """A row whose best score is not finite gets -1. NaN counts as the best."""
    best = scores.argmax(-1, keepdim=True)
    return best.where(scores.gather(1, best).abs() < math.inf, -1)


def drawn_from(scores: Tensor, reals: Tensor, integers: Tensor, ranked: int) -> Tensor:
    """A temperature of 0 is greedy. Filters other than min-p see only the `ranked` best scores of a row."""
    temperature, top_p, log_min_p = reals
    scaled = scores / torch.where(temperature > 0, temperature, 1)
    # vLLM applies min-p first, so top-p shares out only what that has left.
    kept = truncated(truncated(scaled, 0, None, None, log_min_p), ranked, integers[2], top_p, None)
    # Given the scores themselves, `perturb` would raise for the whole batch if one were NaN.
    noise = native.perturb(torch.zeros_like(scaled), integers, integers.new_zeros(1))
    return best_of(torch.where(temperature > 0, kept + noise, scores))


def rate(logits: Tensor, tokens: Tensor, ids: Tensor, logprobs: Tensor, ranks: Tensor) -> None:
    """The given token comes first, and then the likeliest."""
    every = logits.log_softmax(-1)
    own, top = every.gather(1, tokens), every.topk(ids.shape[1] - 1)
    ids.copy_(torch.cat([tokens, top.indices], dim=1))
    logprobs.copy_(torch.cat([own, top.values], dim=1))
    ranks.copy_((every >= own).sum(-1))
