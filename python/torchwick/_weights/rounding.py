"""Rounds weights to GGUF's blocks. Each function takes a row of floats for each block, and gives a row of its bytes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# The K types try grids that are this many levels wider than a run of weights needs, and keep the best fit.
_STRETCHES = (0.0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9)


def _inverse(values: Tensor) -> Tensor:
    return values.reciprocal().masked_fill(values == 0, 0)


def _extreme(values: Tensor) -> Tensor:
    """The one furthest from zero, with its sign."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))


def _bytes(*fields: Tensor) -> Tensor:
    """Floats become f16, and integers a byte each."""
    parts = [each.half().view(torch.uint8) if each.is_floating_point() else each.to(torch.uint8) for each in fields]
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _paired(levels: Tensor) -> Tensor:
    """The first half of the last dimension goes into the low four bits, and the second into the high ones."""
    low, high = (levels & 15).chunk(2, dim=-1)
    return low + 16 * high


def _centred(values: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """There is one more level below zero than above, and the largest weight gets it."""
    scale = _extreme(values) / -half
    return scale, (values * _inverse(scale) + (half + 0.5)).clamp(0, 2 * half - 1).int()


def _q8_0(values: Tensor) -> Tensor:
    scale = values.abs().amax(1, keepdim=True) / 127
    steps = values * _inverse(scale)
    return _bytes(scale, (steps + 0.5 * steps.sign()).to(torch.int8).view(torch.uint8))


def _q4_0(values: Tensor) -> Tensor:
    scale, levels = _centred(values, 8)
    return _bytes(scale, _paired(levels))


def _q5_0(values: Tensor) -> Tensor:
    scale, levels = _centred(values, 16)
    fifth_bits = ((levels >> 4).view(-1, 4, 8) << torch.arange(8, dtype=torch.int32, device=values.device)).sum(-1)
    return _bytes(scale, fifth_bits, _paired(levels))


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _best(fits: Iterable[Tensor]) -> Tensor:
    """Each fit has its error in the first column, and then its results."""
    stacked = torch.stack(list(fits))
    return stacked.gather(0, stacked[..., :1].argmin(0, keepdim=True).expand(1, *stacked.shape[1:]))[0, ..., 1:]


def _q4_k(values: Tensor) -> Tensor:
    """Each run of 32 is `step * level - depth`. Those two are 6-bit multiples of the block's own."""
    runs = values.view(-1, 8, 32)
    lowest = runs.amin(-1, keepdim=True).clamp(max=0)
    shares = (runs - lowest) * _inverse(runs.amax(-1, keepdim=True) - lowest)
    # Large weights matter more.
    weights = runs.abs() + runs.square().mean(-1, keepdim=True).sqrt()
    weights = weights * _inverse(_sum(weights))
    mean = _sum(weights * runs)

    def fit(stretch: float) -> Tensor:
        levels = (shares * (15 + stretch)).round().clamp(max=15)
        first, second, mixed = _sum(weights * levels), _sum(weights * levels * levels), _sum(weights * levels * runs)
        step = (mixed - first * mean) * _inverse(second - first * first)
        depth = (step * first - mean).clamp(min=0)
        step = ((mixed + depth * first) * _inverse(second)).clamp(min=0)
        return torch.cat([_sum(weights * (step * levels - depth - runs).square()), step, depth], dim=-1)

    wanted = _best(map(fit, _STRETCHES))
    units = (wanted.amax(1, keepdim=True) / 63).half().float()
    counts = (wanted * _inverse(units)).round().clamp(max=63)
    step, depth = (counts * units).split(1, dim=-1)
    levels = ((runs + depth) * _inverse(step)).round().clamp(0, 15).int()
    early, late = counts.int().mT.chunk(2, dim=-1)
    return _bytes(units, early + 64 * (late >> 4), _paired(late.flatten(1)), _paired(levels.view(-1, 4, 64)))


def _q6_k(values: Tensor) -> Tensor:
    """Each run of 16 is `step * (level - 32)`, and that step is an 8-bit multiple of the block's own."""
    runs = values.view(-1, 16, 16)
    shares, weights = runs * _inverse(_extreme(runs)), runs.square()

    def fit(stretch: float) -> Tensor:
        levels = (shares * -(32 + stretch)).round().clamp(-32, 31)
        mixed = _sum(weights * levels * runs)
        step = mixed * _inverse(_sum(weights * levels * levels))
        return torch.cat([-step * mixed, step], dim=-1)

    wanted = _best(map(fit, _STRETCHES))[..., 0]
    unit = (_extreme(wanted) / -128).half().float()
    counts = (wanted * _inverse(unit)).round().clamp(-128, 127)
    levels = ((runs * _inverse(counts * unit)[..., None]).round().clamp(-32, 31).int() + 32).view(-1, 2, 128)
    places = torch.arange(0, 8, 2, dtype=torch.int32, device=values.device)[:, None]
    return _bytes(_paired(levels), ((levels >> 4).unflatten(2, (4, 32)) << places).sum(2), counts.int() & 255, unit)


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_0": _q4_0,
}
