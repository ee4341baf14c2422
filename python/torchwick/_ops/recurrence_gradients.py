"""The backward pass of `torchwick::recur`, mostly as matmuls within chunks of steps.

Once it is known what each step wrote, the state is a plain decayed sum, and so is its gradient. Only the erasure has to
go step by step: one run of the forward kernel finds what was written, and one run backwards finds that gradient.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 128
# Its exponential is 0 already. A lower one would take digits from the sums of those after it.
_LEAST_LOG_DECAY = -104.0


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _of_next_step(steps: Tensor) -> Tensor:
    return torch.cat([steps[:, 1:], torch.zeros_like(steps[:, :1])], dim=1)


def _recalled(key: Tensor, value: Tensor, log_decay: Tensor, erasure: Tensor, initial: Tensor | None) -> Tensor:
    """What the decayed state answers to each step's key, before that step changes it. `key` may have fewer heads."""
    sharing = value.shape[2] // key.shape[2]
    first = torch.zeros_like(value[:, :1])
    if initial is not None:
        first = _dot(initial, key[:, 0, :, None].repeat_interleave(sharing, dim=1)).squeeze(-1)[:, None]
    if value.shape[1] > 1:
        earlier = (each[:, :-1] for each in (key, value, log_decay, erasure))
        first = torch.cat([first, torch.ops.torchwick.recur(key[:, 1:], *earlier, initial, 1.0, None)[0]], dim=1)
    return first * log_decay.exp()[..., None]


class _Chunks:
    """Its tensors have the shape (batch, heads, chunks, steps, depth). A state lies at each edge of a chunk."""

    def __init__(self, log_decay: Tensor) -> None:
        self._steps, self._heads = log_decay.shape[1:]
        self._length = min(_CHUNK, -(-self._steps // 8) * 8)
        sums = self.cut(log_decay.clamp(min=_LEAST_LOG_DECAY)[..., None]).cumsum(3)
        self._sums, totals = sums, sums[..., -1, :]
        # From the chunk's start to each step, and from each step to the chunk's end.
        self.into, self.out_of = sums.exp(), (totals[..., None] - sums).exp()
        # From each edge to each later one. Differences of long sums would lose digits.
        edges = sums.shape[2] + 1
        crossed = functional.pad(totals, (0, 0, 1, 0)).expand(-1, -1, edges, edges)
        self._between = crossed.tril(-1).cumsum(2).exp().tril()

    def cut(self, steps: Tensor) -> Tensor:
        """Takes (batch, steps, heads, depth), and repeats shared heads."""
        if missing := -self._steps % self._length:
            steps = functional.pad(steps, (0, 0, 0, 0, 0, missing))
        each_head = steps.transpose(1, 2)[:, :, None].expand(-1, -1, self._heads // steps.shape[2], -1, -1)
        return each_head.contiguous().view(len(steps), self._heads, -1, self._length, steps.shape[3])

    def joined(self, chunks: Tensor) -> Tensor:
        return chunks.flatten(2, 3)[:, :, : self._steps].transpose(1, 2)

    def scores(self, later: Tensor, earlier: Tensor, least_gap: int) -> Tensor:
        """The products of each step with those at least so much earlier in its chunk, times the decay between them."""
        places = torch.arange(self._length, device=later.device, dtype=torch.int32)
        gaps = (self._sums - self._sums.mT).masked_fill(places[:, None] - places < least_gap, -math.inf)
        return (later @ earlier.mT) * gaps.exp()

    def _spread(self, shares: Tensor, parts: Tensor, other_shares: Tensor, other: Tensor | None) -> Tensor:
        total: Tensor = (shares @ parts.flatten(3)).unflatten(3, parts.shape[3:])
        return total if other is None else total + other_shares[..., None, None] * other[:, :, None]

    def states(self, written: Tensor, initial: Tensor | None) -> Tensor:
        """At each chunk's start, from what each chunk has added by its end."""
        return self._spread(self._between[..., :-1, 1:], written, self._between[..., :-1, 0], initial)

    def to_states(self, to_starts: Tensor, to_final: Tensor | None) -> Tensor:
        """At each chunk's end, from each chunk's own gradient for the state at its start."""
        return self._spread(self._between[..., :-1, 1:].mT, to_starts, self._between[..., -1, 1:], to_final)

    def to_initial(self, to_starts: Tensor, to_final: Tensor | None) -> Tensor:
        return self._spread(self._between[..., :-1, :1].mT, to_starts, self._between[..., -1, :1], to_final)[:, :, 0]


def _plain_gradients(
    inputs: list[Tensor], erasure: Tensor | None, initial: Tensor | None, to_outputs: Tensor, to_final: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """For the query and the key of each head, the value, the erasure and the initial state, where nothing is scaled."""
    query, key, value, log_decay = inputs
    chunks = _Chunks(log_decay)
    queries, keys, to_read = map(chunks.cut, (query, key, to_outputs))
    to_starts = (to_read * chunks.into).mT @ queries
    to_ends = chunks.to_states(to_starts, to_final)
    to_value = chunks.joined(chunks.scores(queries, keys, 0).mT @ to_read + chunks.out_of * (keys @ to_ends.mT))

    to_erasure = to_recalled = None
    if erasure is not None:
        # What later steps erase is part of the gradient too, and follows the same rule with time reversed.
        share = erasure[..., None]
        terms, decays = (-share * to_value).flip(1), _of_next_step(log_decay).flip(1)
        to_value = to_value + _recalled(key.flip(1), terms, decays, erasure.flip(1), None).flip(1)
        recalled = _recalled(key, value, log_decay, erasure, initial)
        value, to_erasure = value - share * recalled, -_dot(to_value, recalled).squeeze(-1)
        to_recalled = chunks.cut(-share * to_value)
        to_starts = to_starts + (to_recalled * chunks.into).mT @ keys
        to_ends = chunks.to_states(to_starts, to_final)

    written = chunks.cut(value)
    to_initial = None if initial is None else chunks.to_initial(to_starts, to_final)
    to_keys = chunks.out_of * (written @ to_ends)
    del to_starts, to_ends
    states = chunks.states((written * chunks.out_of).mT @ keys, initial)
    weights = chunks.scores(to_read, written, 0)
    to_queries = weights @ keys + chunks.into * (to_read @ states)
    to_keys = to_keys + weights.mT @ queries
    if to_recalled is not None:
        # A key is also the query of what its step recalls.
        weights = chunks.scores(to_recalled, written, 1)
        to_keys = to_keys + chunks.into * (to_recalled @ states)
        to_keys = to_keys + weights @ keys
        to_keys = to_keys + weights.mT @ keys
    return chunks.joined(to_queries), chunks.joined(to_keys), to_value, to_erasure, to_initial


def gradients(to_outputs: Tensor, to_final: Tensor | None, *others: Any) -> list[Tensor]:
    """Each tensor that `recur` was given gets a contiguous gradient."""
    *given, outputs, final, scale, norm_epsilon = others
    query, key, value, log_decay = (each.float() for each in given[:4])
    erasure, initial = (each if each is None else each.float() for each in given[4:])
    sharing = value.shape[2] // key.shape[2]

    def factor_of(vectors: Tensor) -> Tensor | float:
        return 1.0 if norm_epsilon is None else (_dot(vectors, vectors) + norm_epsilon).rsqrt()

    def before_scaling(gradient: Tensor, vectors: Tensor) -> Tensor:
        parts, factor = gradient.unflatten(2, (-1, sharing)), factor_of(vectors)
        # A reduction would take a dispatch of its own.
        gradient = parts[:, :, :, 0] + parts[:, :, :, 1] if sharing == 2 else parts.sum(3)
        if norm_epsilon is not None:
            gradient = gradient - vectors * (_dot(vectors, gradient) * factor * factor)
        return gradient * factor

    with torch.autocast("webgpu", enabled=False):
        inputs = [query * (factor_of(query) * scale), key * factor_of(key), value, log_decay]
        to_query, to_key, to_value, *rest = _plain_gradients(inputs, erasure, initial, to_outputs, to_final)
    # A step's decay scales all that is read from then on, but for what is written from then on.
    balance = (_dot(to_outputs, outputs) - _dot(to_value, value)).squeeze(-1)
    to_log_decay = balance.flip(1).cumsum(1).flip(1)
    if to_final is not None:
        to_log_decay = to_log_decay + (to_final * final).sum((2, 3))[:, None]

    found = before_scaling(to_query, query) * scale, before_scaling(to_key, key), to_value, to_log_decay, *rest
    pairs = zip(found, given, strict=True)
    return [each.new_empty(each.shape).copy_(ours) for ours, each in pairs if ours is not None and each is not None]
