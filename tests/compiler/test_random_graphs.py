"""Seeded random programs give the same results compiled, eagerly and on the CPU."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, assert_same, moved, sample, stat


def rows(like, count=2):
    return torch.arange(count, device=like.device) * 3


# Each takes two square matrices and gives a third. Roundings start from `tame`, where no last digit can tip them.
def tame(x):
    return (torch.arange(x.numel(), device=x.device).view(x.shape) * 7) % 11 - 5


def shuffles(x):
    """Each row is a permutation, stored column by column."""
    steps = torch.arange(len(x), device=x.device)
    return ((steps[:, None] * (len(x) - 1) + steps) % len(x)).t()


STEPS = [
    lambda a, b: a + b,
    lambda a, b: (a * b.t()).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a.t().reshape(-1, 2).t().reshape(a.shape),
    lambda a, b: a - b.mean(0),
    lambda a, b: a.amax(1, keepdim=True) - b.t().logsumexp(0),
    lambda a, b: a.softmax(-1),
    lambda a, b: F.linear(a, b) / 4,
    lambda a, b: F.linear(F.rms_norm(a[:1], b[0].shape, b[0], 1e-3), b).expand_as(a) / 4,
    lambda a, b: torch.cat([a[:, 3:], b[:, :3]], 1),
    lambda a, b: a.flip(0).cumsum(1) / 4,
    lambda a, b: a.clone().index_copy_(0, rows(a), b[:2]),
    lambda a, b: a.index_add(1, rows(a, 4) % 2, b[:, :4]),
    lambda a, b: a.scatter_reduce(0, tame(a) % 3, b, "amax"),
    lambda a, b: torch.where(tame(a).t() > 0, a, b[:1]),
    lambda a, b: a * (tame(a).to(torch.bfloat16) / 3).t(),
    lambda a, b: a + (tame(a).half()[:, :1] * 0.3 + tame(a).to(torch.int8)[1] // 2),
    lambda a, b: a.gather(1, (tame(a) > 2).cumsum(1) % 4) - b,
    lambda a, b: F.avg_pool2d(F.pad(a[None], (1, 1, 2, 0), "reflect"), 3, 1)[0] + b,
    lambda a, b: F.conv2d(a[None], b[None, None, :3, :3].tanh(), padding=1)[0] / 4,
    lambda a, b: a.clone().scatter_(1, shuffles(b), b),
    lambda a, b: a.t().clone().scatter_(0, shuffles(a).t(), b.t()) + shuffles(a),
    lambda a, b: a.clone().index_put_((tame(a).t() > 1,), torch.tensor(0.5)) * (tame(a).t() > 1),
    lambda a, b: a.select_scatter(b[:, 1], 0, 2).slice_scatter(b[1:3].t(), 1, 4, 6),
    lambda a, b: (flipped := a.t().flip(1)).as_strided(a.shape, flipped.stride()) + b[1:].mean(),
]
# Ways in which an input may lie in its storage.
LAYOUTS = [lambda x: x[0], lambda x: x[1].t(), lambda x: x[1], lambda x: x.transpose(0, 1)[:, 1]]


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 200))])
@pytest.mark.slow_except("[0-3]")
def test_views_broadcasts_scatters_mutation_and_mixed_dtypes(seed):
    choices = random.Random(seed)
    program = [
        (choices.choice(STEPS), choices.randrange(n), choices.randrange(n), choices.random() < 0.3)
        for n in range(2, 16)
    ]

    layouts = choices.choices(LAYOUTS, k=2)

    def run(first, second, index):
        values = [first, second]
        for step, a, b, writes in program:
            values.append(step(values[a], values[b]))
            if writes and a % 2:
                values[b % 2][a % 4 :].copy_(values[-1][a % 4 :] * 0.5)
            elif writes:
                index = (index + a) % len(index)
                values[b % 2].scatter_(1, index, values[-1] * 0.5)
        return first, second, index, *values[-4:]

    def placed(storages, device):
        first, second = (layout(storage) for layout, storage in zip(layouts, moved(storages, device), strict=True))
        return first, second, shuffles(first)

    compiled = torch.compile(run, backend="webgpu", fullgraph=True)
    for size in (8, 6, 10) if seed % 4 == 0 else (24,):
        storages = sample(2, size, size), sample(2, size, size)
        expected = run(*placed(storages, "cpu"))
        for form in (run, compiled):
            inputs = placed(storages, DEVICE)
            torch.webgpu.reset_stats()
            assert_same(form(*inputs), expected, 1e-3)
            assert stat("dispatches") > 0
