"""Attention and its gradients on subgroup matrices: the adapter's own, or else emulated ones."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchwick._extension import native

from tests.support.attention import attend, heads
from tests.support.helpers import DEVICE, assert_same, moved, sample
from tests.support.kernel_choice import gpu_profile, running

pytestmark = pytest.mark.skipif(
    torch.webgpu.get_device_properties().max_storage_buffers < 16, reason="the gradients need more bindings"
)


@pytest.fixture
def matrices(configure):
    configure(PROFILE=gpu_profile())
    if "f16" not in (native.describe_kernels(0)["matrices"] or ""):
        configure(EMULATE="matrices-16x16x16-f16-32")


def compare(inputs, mask=None, slopes=None, function=attend, **options):
    """Each head by its own size. Returns the gradients, and the CPU's."""
    slopes = sample(*inputs[0].shape[:3], inputs[2].size(3)).to(inputs[0].dtype) if slopes is None else slopes

    def results(function, tensors, slopes, mask):
        output = function(*(each.requires_grad_() for each in tensors), mask, **options)
        return [each.detach().cpu().float() for each in (output, *torch.autograd.grad(output, tensors, slopes))]

    with running("attention_matrices", "attention_to_queries", "attention_to_keys"):
        actual = results(function, *moved([inputs, slopes, mask], DEVICE))
    with sdpa_kernel(SDPBackend.MATH):
        wide_mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        expected = results(attend, [each.float() for each in inputs], slopes.float(), wide_mask)
    for ours, theirs in zip(actual, expected, strict=True):
        size = theirs.abs().amax((2, 3), keepdim=True)
        assert_same(ours / size, theirs / size, 1e-2 if slopes.dtype == torch.bfloat16 else 2e-3)
    return actual[1:], expected[1:]


@pytest.mark.parametrize(("queries", "keys"), [(75, 75), (37, 90), (90, 37)])
@pytest.mark.parametrize("is_causal", [True, False])
def test_grouped_heads(matrices, queries, keys, is_causal):
    compare(heads(queries, keys, dtype=torch.bfloat16), is_causal=is_causal)


def test_operands_and_gradients_of_any_size(matrices):
    query, key, value = heads(75, 75, dtype=torch.bfloat16)
    query[0], key[0] = query[0] * 2.0**40, key[0] * 2.0**-40
    value[:, 1] *= 2.0**30
    slopes = sample(2, 6, 75, 16).bfloat16() * 2.0**-40
    slopes[:, :, 40] *= 2.0**-30
    slopes[:, :, 41] = 0
    (to_query, *_), (expected, *_) = compare((query, key, value), slopes=slopes, is_causal=True)
    size = expected[:, :, 40].abs().amax(-1, keepdim=True)
    assert_same(to_query[:, :, 40] / size, expected[:, :, 40] / size, 2e-2)
    assert not to_query[:, :, 41].any()


def test_windows_and_packed_sequences(matrices):
    place = torch.arange(110)
    behind, sequence = place[:, None] - place, torch.bucketize(place, torch.tensor([20, 21, 70]))
    window, packed = (behind >= 0) & (behind < 9), (behind >= 0) & (sequence[:, None] == sequence)
    compare(heads(110, 110, dtype=torch.bfloat16), torch.stack([window, packed])[:, None])


def test_rows_that_see_no_key_or_all_evenly(matrices):
    mask = sample(2, 1, 50, 50).bfloat16().masked_fill(sample(50, 50, dtype=torch.bool), float("-inf"))
    mask[:, :, 3], mask[:, :, 44] = float("-inf"), torch.finfo(torch.bfloat16).min
    compare(heads(50, 50, dtype=torch.bfloat16), mask)


@pytest.mark.parametrize("shape", [(2, 1, 1, 50), (6, 40, 50)])
@pytest.mark.slow_except("shape0")
def test_masks_that_queries_or_sequences_share(matrices, shape):
    compare(heads(40, 50, dtype=torch.float16), sample(*shape, dtype=torch.bool))


@pytest.mark.parametrize(("depth", "value_depth"), [(40, 24), (64, 64), (80, 80), (128, 128), (160, 128)])
@pytest.mark.slow_except("40-24")
def test_head_sizes(matrices, depth, value_depth):
    query, key, _ = heads(40, 40, depth, torch.bfloat16, query_heads=2, key_heads=1)
    compare((query, key, sample(2, 1, 40, value_depth, dtype=torch.bfloat16)), is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [100, 256, 512])
def test_heads_that_only_the_forward_pass_may_take(matrices, depth):
    if depth * 96 > torch.webgpu.get_device_properties().max_workgroup_bytes:
        pytest.skip("too little workgroup memory")
    inputs = heads(40, 40, depth, torch.bfloat16, query_heads=2, key_heads=1)
    inputs[2][1] *= 2.0**30
    with running("attention_matrices"):
        actual = attend(*moved(inputs, DEVICE)).cpu().float()
    expected = attend(*(each.float() for each in inputs))
    size = expected.abs().amax((2, 3), keepdim=True)
    assert_same(actual / size, expected / size, 1e-2)


def test_one_split_of_the_keys_escapes_f16(matrices):
    query, key, value = heads(40, 1100, dtype=torch.bfloat16)
    key[1, 1, -1], query[1, 3:, :, 0] = 0, 2.0**-16
    key[1, 1, -1, 0] = 2.0**19
    expected = attend(query.float(), key.float(), value.float())
    with running("attention_matrices", "attention_merge"):
        assert_same(attend(*moved([query, key, value], DEVICE)).float(), expected, 4e-3)


def test_compiled(matrices):
    compare(heads(75, 75, dtype=torch.bfloat16), function=torch.compile(attend, backend="webgpu"), is_causal=True)


@pytest.mark.parametrize("shape", ["8x16x16-f16-16", "8x8x16-f16-8", "8x8x8-f16-32"])
@pytest.mark.slow_except("8x16x16-*")
def test_the_shapes_of_intel_and_apple(configure, shape):
    """Narrow threads share a head in slices."""
    configure(PROFILE="narrow", EMULATE=f"matrices-{shape}")
    query, key, value = heads(40, 40, 48, torch.bfloat16, query_heads=2, key_heads=1)
    value[1] *= 2.0**30
    compare((query, key, value), is_causal=True)
