"""Seeded random programs give the same results compiled, eagerly and on the CPU."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_same, moved, sample, stat


def rows(like, count=2):
    return torch.arange(count, device=like.device) * 3


# Each takes two square matrices and gives a third. Roundings start from `tame`, where no last digit can tip them.
def tame(x):
    return (torch.arange(x.numel(), device=x.device).view(x.shape) * 7) % 11 - 5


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
]


@pytest.mark.parametrize("seed", range(14))
def test_views_broadcasts_mutation_and_mixed_dtypes(seed):
    choices = random.Random(seed)
    program = [
        (choices.choice(STEPS), choices.randrange(n), choices.randrange(n), choices.random() < 0.3)
        for n in range(2, 16)
    ]

    def run(first, second):
        values = [first, second]
        for step, a, b, writes in program:
            values.append(step(values[a], values[b]))
            if writes:
                values[b % 2][a % 4 :].copy_(values[-1][a % 4 :] * 0.5)
        return first, second, *values[-4:]

    compiled = torch.compile(run, backend="webgpu", fullgraph=True)
    for size in (8, 6, 10) if seed % 4 == 0 else (8,):
        inputs = sample(size, size), sample(size, size)
        expected = run(*moved(inputs, "cpu"))
        for form in (run, compiled):
            torch.webgpu.reset_stats()
            assert_same(form(*moved(inputs, DEVICE)), expected, 1e-4)
            assert stat("dispatches") > 0
