"""Convolutions and their gradients: in tiles, on subgroup matrices, directly, and cut into windows."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import check, sample, with_gradients

CASES = {
    "strided": (F.conv1d, (2, 8, 70), (12, 8, 3), {"stride": 2, "padding": 1}),
    "groups": (F.conv2d, (2, 6, 13, 11), (12, 3, 3, 2), {"groups": 2, "dilation": (1, 2), "padding": (3, 0)}),
    "depthwise": (F.conv2d, (1, 12, 9, 9), (12, 1, 3, 3), {"groups": 12, "stride": 2}),
    "volume": (F.conv3d, (1, 4, 5, 6, 7), (12, 4, 2, 3, 1), {"stride": (1, 2, 3)}),
    "deep": (F.conv2d, (3, 136, 20, 20), (12, 136, 3, 3), {"padding": 1}),
    "transposed": (
        F.conv_transpose2d,
        (2, 8, 5, 6),
        (8, 6, 3, 4),
        {"groups": 2, "stride": 2, "padding": 3, "output_padding": 1},
    ),
    "gaps": (F.conv_transpose1d, (2, 8, 9), (8, 12, 7), {"stride": 3, "dilation": 2, "padding": 4}),
}


def check_case(name, dtype=torch.float32, tolerance=5e-4):
    convolve, shape, weight, options = CASES[name]
    function = with_gradients(lambda x, w, b: convolve(x, w, b, **options))
    check(function, *(sample(*each, dtype=dtype) for each in (shape, weight, (12,))), tolerance=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_convolution(kernels, name):
    check_case(name)


@pytest.mark.parametrize("name", ["strided", "groups"])
def test_on_subgroup_matrices(gpu_kernels, configure, name):
    configure(EMULATE="matrices-16x16x16-f16-32")
    check_case(name, torch.bfloat16, 3e-2)


def test_padding_hides_no_infinity_and_spreads_none():
    image = sample(1, 3, 6, 6)
    image[0, 1, 0, 0], image[0, 2, 5, 2] = torch.inf, torch.nan
    check(lambda x, w: F.conv2d(x, w, padding=1), image, sample(8, 3, 3, 3))


def test_norms_and_activations_move_into_the_convolutions(gpu_kernels):
    def block(x, first, second, mean, variance):
        inner = F.batch_norm(F.conv2d(x, first, padding=1), mean, variance).relu()
        return (x + F.conv2d(inner, second)).relu()

    inputs = sample(2, 8, 6, 6), sample(16, 8, 3, 3), sample(8, 16, 1, 1), sample(16), 1 + torch.rand(16)
    # One map lays out the input and the filters, and another has the norm's tables.
    assert check(block, *inputs, compiled=True, tolerance=1e-4) <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_group_norm_turns_its_output_for_the_convolution(gpu_kernels, dtype):
    def block(x, scale, shift, weight):
        return F.conv2d(F.silu(F.group_norm(x, 4, scale, shift)), weight)

    inputs = sample(2, 24, 76, 74) + 3, sample(24), sample(24), sample(4, 24, 1, 1) / 16
    # Each sum takes up to two, the tables one, and the convolution a second for tiles that f16 cannot hold.
    assert check(block, *(each.to(dtype) for each in inputs), compiled=True) <= 7 + (dtype == torch.bfloat16)
