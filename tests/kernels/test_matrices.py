"""The kernels on subgroup matrices: the adapter's own, which only Dawn offers, and other GPUs' shapes in emulation."""

import gguf
import pytest
import torch
import torch.nn.functional as F
from torchwick._extension import native
from torchwick._weights import quantized

from tests.support.experts import by_loop, by_op, problem
from tests.support.few_rows import in_a_step, relative_error
from tests.support.helpers import DEVICE, assert_same, check, moved, sample, stat
from tests.support.kernel_choice import gpu_profile, running
from tests.support.quantized import encoded

properties = torch.webgpu.get_device_properties()


@pytest.fixture
def matrices(gpu_kernels):
    if "subgroup-matrices" not in properties.features or properties.max_storage_buffers == 8:
        pytest.skip("no subgroup matrices")
    assert native.describe_kernels(0)["matrices"], "the probe has refused them"


def assert_rows_match(actual, expected):
    """Each row and each column by its own size, so that small ones count."""
    for dim in (-1, -2):
        size = expected.abs().amax(dim, keepdim=True)
        assert_same(actual.cpu().float() / size, expected / size, 1e-2)


def has_tuned_matrices():
    return (native.describe_kernels(0)["matrices"] or "").startswith("16x16x16")


def attend(*qkv):
    return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("rows", [136, 520])
@pytest.mark.parametrize("transposed", [False, True])
def test_f16_needs_no_second_kernel(matrices, rows, transposed):
    a, b = sample(rows, 72, dtype=torch.float16), sample(144, 72, dtype=torch.float16) / 8
    assert check(F.linear, a, b.t().contiguous().t() if transposed else b, b[:, 0].clone()) == 1


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("left_scale", "right_scale"), [(1, 1), (1e9, 1), (1e-9, 1), (1, 1e20), (1, 1e-20)])
def test_bf16_past_the_range_of_f16(matrices, transposed, left_scale, right_scale):
    a, b, total = sample(136, 72), sample(144, 72), torch.zeros(136, 144)
    a[131] *= left_scale
    b[2] *= right_scale
    total[5, 7] = total[133, 140] = 9
    a, b, total = (each.bfloat16() for each in (a, b, total))
    left, right = moved([a.t().contiguous().t(), b.t().contiguous()] if transposed else [a, b.t()], DEVICE)
    assert_rows_match(total.to(DEVICE).addmm_(left, right), total.float() + a.float() @ b.float().t())
    assert torch.webgpu.stats()["dispatches"] == 2


def test_an_outlier_leaves_its_row_exact(matrices):
    x, identity = sample(136, 72, dtype=torch.bfloat16), torch.eye(144, 72, dtype=torch.bfloat16)
    x[3, 5] = 1e30
    check(lambda x, weight: torch.addmm(x.new_zeros(136, 144), x, weight.t()), x, identity, tolerance=0)


def test_f32_is_rounded_only_when_allowed(matrices):
    a, b = sample(136, 72), sample(144, 72) / 8
    left, right = moved([a, b], DEVICE)
    assert_same(left @ right.t(), a @ b.t())
    torch.set_float32_matmul_precision("high")
    try:
        rounded = (left @ right.t()).cpu()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-4 < (rounded - a @ b.t()).abs().max() < 5e-3


@pytest.mark.parametrize("block_type", ["Q4_0", "Q4_K"])
def test_a_gradient_passes_back_through_quantised_weights(matrices, block_type):
    gradient, weight = sample(136, 72, dtype=torch.bfloat16), sample(72, 256, dtype=torch.bfloat16)
    gradient[131] *= 1e-9
    weight = quantized.quantize(weight.to(DEVICE), block_type)
    expected, gradient = gradient.float() @ weight.cpu().float(), gradient.to(DEVICE)
    with running("matmul_matrices"):
        assert_rows_match(gradient @ weight, expected)


@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1e20])
def test_gradients_of_any_size_stay_on_tensor_cores(matrices, scale):
    x, weight, gradient = sample(136, 72), sample(80, 72), scale * sample(136, 80)
    gradient[3] *= 1e-6
    gradient[5] = 0
    x, weight, gradient = (each.bfloat16() for each in (x, weight, gradient))
    inputs = [each.to(DEVICE).requires_grad_() for each in (x, weight)]
    to_x, to_weight = torch.autograd.grad(F.linear(*inputs), inputs, gradient.to(DEVICE))
    assert not to_x[5].any()
    rows = torch.arange(136) != 5
    assert_rows_match(to_x.cpu()[rows], (gradient.float() @ weight.float())[rows])
    assert_rows_match(to_weight, gradient.float().T @ x.float())
    # An entry so far below its row's largest is lost only in f16, so the tile was not done again in f32.
    gradient[0, 0], gradient[0, 1:] = scale * 2.0**-45, scale
    picks = torch.eye(80, 72, dtype=torch.bfloat16, device=DEVICE)
    assert torch.autograd.grad(F.linear(inputs[0], picks), inputs[0], gradient.to(DEVICE))[0][0, 0] == 0


def test_small_gradients_pass_back_through_convolutions_and_experts(matrices):
    def gradients(function, *tensors):
        inputs = [each.requires_grad_() for each in tensors if each.is_floating_point()]
        output = function(*tensors)
        found = torch.autograd.grad(output, inputs, 2.0**-30 * output.detach())
        return [each.cpu().float() / each.abs().max().item() for each in found], [x.abs().max().item() for x in found]

    def compare(ours, theirs, tensors):
        actual, sizes = gradients(ours, *moved(tensors, DEVICE))
        expected, expected_sizes = gradients(theirs, *(x.float() if x.is_floating_point() else x for x in tensors))
        assert_same(actual, expected, 3e-2)
        assert sizes == pytest.approx(expected_sizes, rel=3e-2, abs=0)

    compare(F.conv2d, F.conv2d, [sample(2, 8, 10, 10).bfloat16(), sample(16, 8, 3, 3).bfloat16()])
    *tensors, gate_up, down = problem(40, 4, width=64, inner=32, dtype=torch.bfloat16)
    compare(lambda *x: by_op(*x, gate_up.to(DEVICE), down.to(DEVICE)), lambda *x: by_loop(*x, gate_up, down), tensors)


def test_quantised_experts(matrices):
    hidden, weights = sample(40, 64, dtype=torch.bfloat16), torch.rand(40, 2)
    chosen = torch.rand(40, 4).argsort()[:, :2]
    stacks = [quantized.quantize(sample(4, 128 // n, 64, dtype=torch.bfloat16).to(DEVICE) / 8, "Q4_0") for n in (1, 2)]
    gate_up, down = (stack.cpu().float()[chosen] for stack in stacks)
    gate, up = torch.einsum("tenk,tk->ten", gate_up, hidden.float()).chunk(2, -1)
    expected = torch.einsum("tenk,tek,te->tn", down, F.silu(gate) * up, weights)
    assert_rows_match(torch.ops.torchwick.experts(*moved([hidden, chosen, weights], DEVICE), *stacks, 0, 4), expected)


@pytest.mark.parametrize("value_scale", [1, 1e9, 1e-9])
def test_attention(matrices, value_scale):
    query, key, value = (sample(1, heads, 75, 32, dtype=torch.bfloat16) for heads in (4, 2, 2))
    value[:, 1] *= value_scale
    expected = attend(query.float(), key.float(), value.float())
    assert_rows_match(attend(*moved([query, key, value], DEVICE)), expected)
    assert torch.webgpu.stats()["dispatches"] == 2


@pytest.mark.parametrize("depth", [32, pytest.param(256, marks=pytest.mark.slow)])
def test_attention_whose_scores_keep_growing(matrices, depth):
    """Each tile of keys moves the references of the rows whose queries are large, and no others."""
    query, key, value = (sample(1, 1, 100, depth, dtype=torch.float16) for _ in range(3))
    query[..., 0] = torch.tensor([0, 1, 30, -30]).repeat(25) * depth**0.5
    key[..., 0] = torch.arange(100) / 16
    actual = attend(*moved([query, key, value], DEVICE))
    assert torch.webgpu.stats()["dispatches"] == 1
    assert_same(actual.float(), attend(query.float(), key.float(), value.float()), 4e-3)


@pytest.mark.parametrize("shape", ["8x8x8-f32-32", "16x16x16-f16-32", "8x8x16-f16-8", "8x16x16-f16-16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow_except("False-*", "True-*-f16-*")
def test_the_shapes_of_apple_amd_and_intel(configure, shape, transposed):
    configure(PROFILE=gpu_profile(), EMULATE=f"matrices-{shape}")
    assert native.describe_kernels(0)["matrices"].startswith(shape.split("-")[0])
    a, b = sample(72, 72, dtype=torch.bfloat16), sample(80, 72, dtype=torch.bfloat16)
    a[70] *= 1e9
    left, right = moved([a.t().contiguous().t(), b.t().contiguous()] if transposed else [a, b.t()], DEVICE)
    assert_rows_match(left @ right, a.float() @ b.float().t())
    assert torch.webgpu.stats()["dispatches"] == (1 if "f32" in shape else 2)


def test_a_norm_is_taken_once_for_the_matmuls_of_a_prompt(matrices):
    gate, up = (sample(1024, 1024, dtype=torch.bfloat16) / 32 for _ in range(2))
    x = (sample(520, 1024) * torch.logspace(-12, 7, 520)[:, None]).bfloat16()

    def layer(x, gate, up):
        normed = (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return F.silu(F.linear(normed, gate)) * F.linear(normed, up)

    with running("halve_rows_norm") as names:
        assert relative_error(in_a_step(layer, x, gate, up), layer(x.float(), gate.float(), up.float())) < 0.02
    assert names.count("halve_rows_norm") <= 1
    assert not any(name.startswith("reduce") for name in names)


@pytest.mark.parametrize("transposed", [False, True])
def test_quantised_weights_past_the_range_of_f16(matrices, transposed):
    sizes = torch.tensor([1e-30, 1, 1e-6, 1e20]).repeat_interleave(32)
    weight, x = sample(128, 64) * sizes[:, None], sample(40, 64, dtype=torch.float16)
    shape = (64, 128) if transposed else (128, 64)
    blocks = gguf.quantize((weight.T if transposed else weight).contiguous().numpy(), gguf.GGMLQuantizationType.MXFP4)
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4))
    weight = quantized.from_blocks(torch.from_numpy(blocks), "MXFP4", shape, torch.bfloat16)
    actual = in_a_step(lambda x: x @ (weight if transposed else weight.T), x.bfloat16())
    assert stat("dispatches") == 2
    assert_rows_match(actual, x.bfloat16().float() @ (expected if transposed else expected.T))


def test_tiles_that_are_no_powers_of_two(configure):
    """A filter's gradient has a row for each channel."""
    configure(PROFILE="discrete", EMULATE="matrices-16x16x16-f16-32")
    x, weight, gradient = (sample(*shape).bfloat16() for shape in ((1, 8, 6, 6), (160, 8, 3, 3), (1, 160, 4, 4)))

    def to_weight(x, weight, gradient):
        return torch.nn.grad.conv2d_weight(x, weight.shape, gradient).flatten(1)

    with running("matmul_matrices_48x"):
        actual = to_weight(*moved([x, weight, gradient], DEVICE))
    assert_rows_match(actual, to_weight(x.float(), weight, gradient.float()))


@pytest.mark.parametrize(("block_type", "transposed", "depth"), [("Q4_K", False, 512), ("Q8_0", True, 576)])
@pytest.mark.parametrize("rounds", [True, False])
def test_many_rows_stream_past_their_weights(configure, block_type, transposed, depth, rounds):
    """The last matrix of rows is partly empty. Without rounding, a row's outlier sends its tile to a second kernel."""
    if has_tuned_matrices():
        columns, depth = 8160, 5 * depth
    elif properties.max_workgroup_bytes == 2**15:
        # A small matmul fills a small GPU.
        configure(PROFILE="integrated", EMULATE="matrices-16x16x16-f16-32")
        columns = 992
    else:
        pytest.skip("the sizes are for other limits")
    x = (sample(437, depth) * torch.logspace(-12, 7, 437)[:, None]).bfloat16()
    x[300, 5] *= 1e12
    weight = sample(*((depth, columns) if transposed else (columns, depth)), dtype=torch.bfloat16)
    weight = quantized.quantize(weight.to(DEVICE), block_type)
    options = native.CompileOptions(exact_shapes=True, rounds_activations=rounds, has_one_size=True)
    with running("halve_rows", "matmul_matrices_256x64", *([] if rounds else ["matmul_skipped"])):
        actual = in_a_step(lambda x: x @ (weight if transposed else weight.T), x, options=options)
    expected = weight.cpu().float()
    assert relative_error(actual, x.float() @ (expected if transposed else expected.T)) < 0.01


@pytest.fixture
def streaming(configure):
    if not has_tuned_matrices():
        configure(PROFILE="discrete", EMULATE="matrices-16x16x16-f16-32")
    if not native.describe_kernels(0)["rounds_activations"]:
        pytest.skip("no products of bytes")


def in_a_prompt(function, *inputs):
    """A step would give such small weights to the mat-vec."""
    return in_a_step(function, *inputs, options=native.PREFILL)


@pytest.mark.parametrize("block_type", ["Q4_0", "Q6_K"])
@pytest.mark.parametrize("rows", [13, 17, 33, 48, 49, 65, 81, 97, 129, 161, 193])
def test_a_batch_of_any_size_streams_past_large_weights(block_type, rows):
    if not has_tuned_matrices():
        pytest.skip("too large to emulate")
    weight = quantized.quantize(
        sample(36864 if rows == 13 else 7000, 4096, dtype=torch.bfloat16).to(DEVICE), block_type
    )
    x = sample(rows, 4096, dtype=torch.bfloat16)
    with running("matmul_matrices"):
        actual = in_a_step(lambda x: F.linear(x, weight), x)
    assert relative_error(actual, x.float() @ weight.cpu().float().T) < 0.01


@pytest.mark.parametrize(("rows", "depth"), [(30, 192), (50, 256)])
def test_weights_with_f16_factors_need_no_second_kernel(streaming, rows, depth):
    """Some of them are subnormal in f16, and the rows are far outside its range."""
    weight, expected = encoded(sample(72, depth) * torch.logspace(-6, 2, 72)[:, None], "Q4_0")
    x = (sample(rows, depth) * torch.logspace(-12, 12, rows)[:, None]).bfloat16()
    with running("halve_rows", "matmul_matrices") as names:
        actual = in_a_prompt(lambda x: F.linear(x, weight), x)
    assert not any(name.startswith("matmul_skipped") for name in names)
    sizes = x.float().abs().amax(-1, keepdim=True)
    assert_rows_match(actual / sizes, x.float() @ expected.T / sizes)


def test_a_weight_that_overflows_f16_leaves_no_finite_result(streaming):
    weight = sample(72, 192)
    weight[5, 7] = 1e5
    weight = quantized.quantize(weight.bfloat16().to(DEVICE), "Q4_0")
    actual = in_a_prompt(lambda x: F.linear(x, weight), sample(30, 192, dtype=torch.bfloat16))
    assert actual.isfinite().equal((torch.arange(72) != 5).expand(30, -1))


def test_weights_with_wider_factors_keep_their_range(streaming):
    (weight, expected), x = encoded(sample(72, 192) * 1e-12, "MXFP4"), sample(30, 192, dtype=torch.bfloat16)
    assert_rows_match(in_a_prompt(lambda x: F.linear(x, weight), x), x.float() @ expected.T)


def test_the_tiles_of_experts_stream_past_their_weights(streaming):
    hidden, chosen, shares, *stacks = problem(60, count=4, width=128, inner=64, dtype=torch.bfloat16)
    stacks = [quantized.quantize(each.to(DEVICE), "Q8_0") for each in stacks]
    with running("halve_rows", "matmul_matrices_32x"):
        actual = in_a_prompt(lambda *inputs: by_op(*inputs, *stacks), hidden, chosen, shares)
    assert relative_error(actual, by_loop(hidden, chosen, shares, *(each.cpu() for each in stacks)).float()) < 0.02


def test_a_long_epilogue_leaves_the_matmul_on_matrices(matrices):
    def layer(x, weight, *others):
        return sum(others, F.linear(x, weight))

    others = [sample(136, 144, dtype=torch.bfloat16) for _ in range(7)]
    inputs = sample(136, 72, dtype=torch.bfloat16), sample(144, 72, dtype=torch.bfloat16), *others
    with running("matmul_matrices", "map"):
        actual = in_a_prompt(layer, *inputs)
    assert relative_error(actual, layer(*(each.float() for each in inputs))) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halved_rows_of_a_batch(matrices, dtype):
    """The second matrix of the batch starts within a subgroup matrix of the halved rows."""
    x = (sample(2, 517, 528) * torch.logspace(-3, 3, 517)[:, None]).to(dtype)
    weight = (sample(2, 72, 528) / 32).to(dtype)
    with running("halve_rows", "matmul_matrices"):
        actual = in_a_step(lambda x, weight: x @ weight.mT, x, weight)
    assert relative_error(actual, x.float() @ weight.float().mT) < 0.01
