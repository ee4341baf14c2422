"""Steps of a few rows: small batches, and rounds that verify drafts."""

import copy

import pytest
import torch
import torchwick
from gguf_files import BLOCK_TYPES
from torch.nn.functional import linear, rms_norm, silu
from torchwick._decoding.plans import Plans
from torchwick._extension import native
from torchwick._hf import drafts
from torchwick._weights import quantized

from tests.support.experts import by_loop, by_op, mixture, problem
from tests.support.families import DELTA, text_model
from tests.support.few_rows import (
    in_a_step,
    in_bytes,
    relative_error,
    rounding,  # noqa: F401 - a fixture.
)
from tests.support.generation import generate
from tests.support.helpers import DEVICE, assert_same, fuses_whole_layers, moved, stat, traced
from tests.support.kernel_choice import gpu_profile, running
from tests.support.quantized import OFTEN_TESTED, pair


@pytest.mark.parametrize(
    "block_type", [pytest.param(each, marks=() if each in OFTEN_TESTED else pytest.mark.slow) for each in BLOCK_TYPES]
)
def test_every_type_meets_rows_that_are_rounded_to_bytes(rounding, block_type):
    weight, expected = pair(block_type, 37, 768, dtype=torch.float16)
    x = torch.randn(3, 768).half()
    actual = in_a_step(lambda x: linear(x, weight), x)
    assert relative_error(actual, linear(in_bytes(x), expected)) < 1e-3 < relative_error(actual, x.float() @ expected.T)
    assert stat("dispatches") == 2


@pytest.mark.parametrize(
    ("rows", "depth"),
    [(2, 2080), (5, 9248), (11, 96), *(pytest.param(n, 320, marks=pytest.mark.slow) for n in (*range(2, 21), 40))],
)
def test_a_norm_and_swiglu_stay_fused_and_rows_stay_apart(rounding, rows, depth):
    (gate, up), expected = zip(*(pair(kind, 21, depth, dtype=torch.bfloat16) for kind in ("Q4_0", "Q5_1")), strict=True)
    x = (torch.randn(rows, depth) * torch.logspace(-2, 6, rows)[:, None]).bfloat16()
    x[-1, 5] = torch.nan

    def layer(x, gate=gate, up=up):
        normed = (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return silu(linear(normed, gate)) * linear(normed, up)

    actual = in_a_step(layer, x)
    assert relative_error(actual[:-1], layer(x.float(), *expected)[:-1]) < 0.04
    assert actual[-1].isnan().all()
    assert rows > 20 or stat("dispatches") == (1 if rows == 2 else 2)


def test_exact_shapes_round_nothing_unless_that_is_allowed_too(rounding):
    weight, expected = pair("Q4_0", 37, 768, dtype=torch.float16)
    x = torch.randn(3, 768).half()
    actual = in_a_step(lambda x: linear(x, weight), x, options=native.CompileOptions(exact_shapes=True))
    assert relative_error(actual, x.float() @ expected.T) < 1e-3 < relative_error(actual, linear(in_bytes(x), expected))


def test_weights_that_take_different_counts_of_rows_do_not_share_a_kernel(rounding):
    """FP8 is never rounded, and so many weights take at most 16 rows of floats."""
    large, expected = pair("Q4_0", 8192, 1024, dtype=torch.bfloat16)
    blocks = torch.zeros(quantized.FORMATS["FP8/32"].bytes_for(8 * 1024), dtype=torch.uint8, device=DEVICE)
    zeros, x = native.as_quantized(blocks, "FP8/32", (8, 1024), torch.bfloat16), torch.randn(17, 1024).bfloat16()
    actual = in_a_step(lambda x: torch.cat([linear(x, large), linear(x, zeros) + 1], 1), x)
    assert relative_error(actual[:, :-8], linear(x.float(), expected)) < 0.02
    assert actual[:, -8:].eq(1).all()


def test_one_row_is_rounded_only_for_many_weights(rounding):
    x = torch.randn(1, 4096).half()
    for columns, rounds in ((40, False), (520, True)):
        weight, expected = pair("Q4_0", columns, 4096, dtype=torch.float16)
        actual = in_a_step(lambda x, weight=weight: linear(x, weight), x)
        assert relative_error(actual, linear(in_bytes(x) if rounds else x.float(), expected)) < 1e-3
        assert stat("dispatches") == 1


@pytest.mark.parametrize(
    ("depth", "columns", "kernel"),
    [
        (2560, 4229, "matvec_1x2_lanes32_bytes_norm_passes"),
        (3360, 2117, "matvec_1x1_lanes32_bytes_norm_passes"),
        (8224, 261, "matvec_1x1_lanes256_bytes_norm"),
    ],
)
def test_one_row_meets_very_many_columns_or_very_few(rounding, configure, depth, columns, kernel):
    """Many make a workgroup take several passes, of which the last is short. A small GPU needs fewer for that."""
    configure(PROFILE="integrated")
    native.force_candidate(0)
    (wide, narrow), expected = zip(*(pair("Q4_0", n, depth, dtype=torch.float16) for n in (columns, 19)), strict=True)
    x = torch.randn(1, depth).half()

    def layer(x):
        normed = (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return torch.cat([linear(normed, wide), linear(normed, narrow)], 1)

    with running(kernel):
        actual = in_a_step(layer, x)
    exact = linear(in_bytes(x), torch.cat(expected)) * x.float().square().mean().rsqrt()
    assert relative_error(actual, exact) < 1e-3
    for candidate in range(1, 5):
        native.force_candidate(candidate)
        assert in_a_step(layer, x).equal(actual)


def test_f32_models_eager_calls_and_the_safe_setting_are_not_rounded(configure):
    x = torch.randn(3, 256).half()
    configure(PROFILE=gpu_profile())
    weight, expected = pair("Q4_0", 37, 256)
    halves, exact = pair("Q4_0", 37, 256, dtype=torch.float16)[0], linear(x.float(), expected)
    assert_same(in_a_step(lambda x: linear(x, weight), x.float()), exact)
    assert relative_error(linear(x.to(DEVICE), halves).cpu().float(), exact) < 1e-3
    configure(SAFE="activations")
    assert relative_error(in_a_step(lambda x: linear(x, halves), x), exact) < 1e-3


@pytest.mark.parametrize(("tokens", "count"), [(12, 6), (17, 16)], ids=["grouped", "ungrouped"])
def test_the_experts_of_a_batch_are_rounded_too(rounding, tokens, count):
    stacks, expected = zip(*(pair("Q4_0", count, n, 64, dtype=torch.bfloat16) for n in (128, 64)), strict=True)
    hidden, chosen, shares = problem(tokens, count=count, width=64)[:3]
    hidden = hidden.bfloat16()
    actual = in_a_step(lambda *routing: by_op(*routing, *stacks), hidden, chosen, shares)
    assert relative_error(actual, by_loop(hidden.float(), chosen, shares, *expected)) < 0.04


@pytest.mark.parametrize(
    "rows", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4, 5, 6, 7, 9, 13, 17, 33))]
)
def test_float_rows_of_every_count(gpu_kernels, rows):
    x, weight = torch.randn(rows, 520), torch.randn(1030, 520) / 20
    actual = in_a_step(lambda x, weight: linear(rms_norm(x, (520,)), weight), x, weight)
    assert_same(actual, linear(rms_norm(x, (520,)), weight))


def model_of(kind, layers):
    if kind.startswith("hybrid"):
        dtype = torch.bfloat16 if kind.endswith("bf16") else torch.float32
        return text_model("qwen3.5-moe", dtype, num_hidden_layers=2 * layers, layer_types=DELTA["layer_types"] * layers)
    return mixture("qwen3", num_hidden_layers=layers)


# A check also joins a convolution's past with its inputs, and keeps those of the recurrence to run it again.
@pytest.mark.parametrize(("kind", "added_by_a_check"), [("experts", 0), ("hybrid", 4), ("hybrid-bf16", 3)])
def test_a_few_rows_keep_the_fusions_of_one(gpu_kernels, monkeypatch, kind, added_by_a_check):
    steps, prompt, trace = [], torch.randint(1, 200, (3, 6)), Plans.trace

    def counting_a_step(plans, key, size):
        trace(plans, key, size)
        if key.kind == "decode" and key.width == plans.config.most_drafts + 1 and key.reach == plans.config.few_keys:
            # No sequence has begun, so nothing is lost.
            torch.webgpu.reset_stats()
            plans.instances[0].run(key.name, [key.reach, *[0] * (size // 4 - 1)])
            plans.instances[0].resume()
            steps.append(stat("dispatches"))

    monkeypatch.setattr(Plans, "trace", counting_a_step)
    for layers in (1, 2):
        reference = model_of(kind, layers)
        model = torchwick.optimize(copy.deepcopy(reference))
        for rows, options in ((1, {}), (3, {}), (1, {"prompt_lookup_num_tokens": 2})):
            with drafts.always_the_most():
                tokens = generate(model, prompt[:rows], max_new_tokens=8, **options).cpu()
            # Rounding may decide between two tokens in 16 bits.
            if reference.dtype == torch.float32:
                assert tokens.equal(generate(reference, prompt[:rows], max_new_tokens=8))
    one, batch, check = (more - fewer for fewer, more in zip(steps[:3], steps[3:], strict=True))
    if fuses_whole_layers():
        assert batch == one
        assert check <= one + added_by_a_check


@pytest.mark.parametrize(
    "block_type",
    [pytest.param(each, marks=() if each in ("Q4_0", "Q4_K", "Q6_K") else pytest.mark.slow) for each in BLOCK_TYPES],
)
def test_without_tensor_cores_prompts_are_rounded_to_bytes(rounding, configure, block_type):
    configure(SAFE="matrices")
    depth = 256 if quantized.FORMATS[block_type].elements > 32 else 352
    weight, expected = pair(block_type, 137, depth, dtype=torch.float16)
    x = torch.randn(70, depth).half()
    with running("matmul_bytes"):
        actual = in_a_step(lambda x: linear(x, weight), x)
    # Over all rows, since a few ties round the other way.
    rounded, exact = (linear(each, expected).flatten() for each in (in_bytes(x, 32), x.float()))
    assert relative_error(actual.flatten(), rounded) < 1e-3 < relative_error(actual.flatten(), exact)


@pytest.mark.parametrize("changes_the_row", [False, True])
def test_a_small_map_runs_at_the_start_of_a_step_unless_it_must_wait(gpu_kernels, changes_the_row):
    x, weight = torch.randn(1, 64), torch.randn(8, 64)
    first, last, row, matrix = moved([torch.zeros(4), torch.zeros(4), x, weight], DEVICE)
    result = torch.empty(1, 8, device=DEVICE)

    def step():
        first.add_(1)
        result.copy_(linear(row, matrix))
        (row if changes_the_row else last).add_(2)

    run = traced(step, options=native.DECODE)
    torch.webgpu.reset_stats()
    run()
    assert stat("dispatches") == 2 + changes_the_row
    assert_same([result, first], [linear(x, weight), torch.ones(4)])
    assert_same([row, last], [x + 2, torch.zeros(4)] if changes_the_row else [x, torch.full((4,), 2.0)])
