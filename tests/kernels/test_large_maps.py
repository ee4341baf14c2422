"""Maps and reductions that are large enough for a thread to take several elements."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import check, sample


def stacked_pairs(x):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x + torch.stack([-imaginary, real], -1).flatten(-2)


def complex_pairs(x):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * pairs[:1]).flatten(-2).to(x.dtype)


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (stacked_pairs, 72),
        (complex_pairs, 72),
        (lambda x: torch.cat([x[..., 36:], x[..., :36]], -1) * 2, 72),
        (lambda x: x[..., 4:68] + x[..., :1], 72),
        (lambda x: x.mT.contiguous(), 76),
        (lambda x: x.permute(2, 0, 1).contiguous() + x[0, :, 0], 76),
        (lambda x: F.interpolate(x, scale_factor=2), 76),
        (lambda x: x.amax((0, 2)), 76),
        (lambda x: (x.float() * x[0]).mean(-1), 72),
    ],
)
def test_in_runs(gpu_kernels, function, width):
    check(function, sample(45, 92, width, dtype=torch.bfloat16), compiled=True)


def test_writes_of_the_even_and_the_odd_elements_become_one(gpu_kernels):
    def rotated(x):
        out = torch.empty_like(x)
        out[..., 0::2] = x[..., 0::2] - x[..., 1::2]
        out[..., 1::2] = x[..., 0::2] + x[..., 1::2]
        return out * 2

    assert check(rotated, sample(45, 92, 72, dtype=torch.bfloat16), compiled=True) == 1


def test_a_matmul_stores_into_a_transposed_residual(gpu_kernels):
    inputs = [each.half() for each in (sample(2, 72, 136).mT, sample(2, 136, 40), sample(72, 40) / 8, sample(72))]
    assert check(lambda x, *others: x + F.linear(*others), *inputs, compiled=True, tolerance=5e-3) == 1
