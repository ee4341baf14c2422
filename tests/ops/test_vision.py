import math

import pytest
import torch
from torch.nn import functional

from tests.support.helpers import DEVICE, assert_same, check, run_python, sample, with_gradients

ops = pytest.importorskip("torchvision.ops")


def boxes(count, extent=40.0):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * 14], 1)


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "dims"),
    [
        ("bilinear", "zeros", False, 2),
        ("bilinear", "reflection", True, 3),
        ("nearest", "border", False, 2),
        ("bicubic", "reflection", False, 2),
    ],
)
def test_grid_sample(mode, padding, corners, dims):
    image, grid = sample(2, 3, *(6, 5, 4)[:dims]), sample(2, *(3, 7, 2)[:dims], dims)
    check(with_gradients(lambda *x: functional.grid_sample(*x, mode, padding, corners)), image, grid, tolerance=1e-4)


@pytest.mark.parametrize(("count", "extent"), [(1, 1), (300, 40), (2200, 200)])
def test_nms(count, extent):
    check(lambda *x: ops.nms(*x, 0.3), boxes(count, extent), torch.rand(count))


def test_nms_along_a_chain_of_boxes_with_equal_scores_and_overlaps_at_the_threshold():
    chain = torch.arange(50.0)[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0.0, 0, 3, 1])
    check(lambda *x: [ops.nms(*x, threshold) for threshold in (0.2, 0.4, 0.5)], chain, torch.ones(50))
    assert ops.nms(chain[:0].to(DEVICE), torch.ones(0, device=DEVICE), 0.5).tolist() == []


@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_roi_align(samples, aligned):
    rois = torch.cat([torch.tensor([[1.0], [0], [1], [0], [1]]), boxes(5) - 6], 1)
    aligning = with_gradients(lambda x: ops.roi_align(x, rois.to(x.device), (3, 2), 0.5, samples, aligned))
    check(aligning, sample(2, 3, 14, 17).contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(masked):
    inputs = sample(2, 6, 7, 8), 2 * sample(2, 3 * 2 * 6, 4, 6), sample(4, 3, 3, 2), sample(4), torch.rand(2, 18, 4, 6)
    convolving = with_gradients(lambda *x: ops.deform_conv2d(*x[:4], (2, 1), (1, 0), (1, 2), *x[4:]))
    check(convolving, *inputs[: 4 + masked], tolerance=2e-4)


def test_autocast_computes_in_f32_and_keeps_the_dtype_of_the_images():
    image, corners, scores = sample(1, 2, 8, 8).bfloat16(), boxes(6, 4), torch.rand(6).bfloat16()
    offsets, weight = sample(1, 18, 6, 6).bfloat16(), sample(2, 2, 3, 3)

    def results(image, corners, scores, offsets, weight):
        return (
            ops.roi_align(image, [corners], 2),
            ops.deform_conv2d(image, offsets, weight),
            ops.nms(corners, scores, 0.5),
        )

    inputs = image, corners, scores, offsets, weight
    *expected, kept = results(*(each.float() for each in inputs))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(results(*(each.to(DEVICE) for each in inputs)), [*(each.bfloat16() for each in expected), kept])


def test_the_fallback_of_another_librarys_op_warns_through_python():
    result = run_python("""
        import torch, torchvision, torchwick, warnings
        with warnings.catch_warnings(record=True) as caught:
            torchvision.ops.roi_pool(torch.ones(1, 1, 4, 4, device="webgpu"), torch.zeros(1, 5, device="webgpu"), 1)
        print(*(each.message for each in caught))
    """)
    assert "torchvision::roi_pool has no kernel" in result.stdout
    assert "runs on the CPU" not in result.stderr


@pytest.mark.slow
def test_images_that_are_larger_than_a_binding():
    side = math.isqrt(min(torch.webgpu.get_device_properties().max_binding_bytes, 2**28) // 16)
    rois = torch.tensor([[2.0, 5, 9, 40, 30], [0, side - 20, side - 9, side, side]])
    check(
        with_gradients(lambda x: ops.roi_align(x, rois.to(x.device), 2, 1, 2)), sample(3, 2, side, side), tolerance=1e-3
    )
