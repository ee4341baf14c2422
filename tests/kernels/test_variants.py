"""The variants for GPUs that do only what WGSL promises, and the profiles of GPUs other than this one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torchwick._cli.check_cases import all_cases
from torchwick._extension import native

from tests.support.attention import attend, heads
from tests.support.helpers import DEVICE, assert_same, check, sample, stat
from tests.support.kernel_choice import gpu_profile
from tests.support.quantized import pair

CASES = {case.name: case for case in all_cases()}


def passes(name):
    with torch.no_grad():
        error = CASES[name].run()
    assert stat("dispatches") > 0
    return error <= CASES[name].allowed


def found(name):
    return native.describe_kernels(0)[name]


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(("weights", "conversions", "vec, f16"))])
def test_a_gpu_that_flushes_subnormals_is_found_out(configure, name):
    configure(PROFILE=gpu_profile(), EMULATE="flushed-subnormals")
    assert not found("exact_halves")
    assert passes(name)


@pytest.mark.parametrize("name", ["Q4_0 weights", "f16 conversions"])
def test_flushing_would_spoil_the_fast_variant(configure, name):
    configure(PROFILE=gpu_profile(), EMULATE="flushed-subnormals,passing-probes")
    assert not passes(name)


@pytest.mark.parametrize("name", ["functions", "infinities and NaN", "reductions and norms", "prompt attention, f32"])
def test_safe_math(configure, name):
    configure(PROFILE=gpu_profile(), SAFE="math")
    assert not found("ieee_math")
    assert passes(name)


def test_safe_division_rounds_as_the_cpu_does(configure):
    configure(SAFE="math")
    x, y = (sample(50000) * 2.0 ** torch.randint(-55, 55, (50000,)) for _ in range(2))
    x[:6], y[:6] = torch.tensor([[3e38, 6, 1e-30, 0, math.inf, -1], [1e-5, 3, 1e30, -2, 5, math.inf]])
    check(torch.div, x, y, tolerance=0)


@pytest.mark.parametrize("settings", [{"SAFE": "subgroups"}, {"LIMITS": "core"}, {"PROFILE": "narrow"}], ids=str)
@pytest.mark.parametrize("depth", [128, 256])
def test_large_heads_keep_their_decode_kernel(configure, settings, depth):
    configure(**{"PROFILE": gpu_profile()} | settings)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]) as profiler:
        check(attend, *heads(1, 150, depth))
    if torch.__version__ >= "2.14" and torch.webgpu.get_device_properties().max_storage_buffers > 8:
        assert any(row.key.startswith("attention_decode") for row in profiler.key_averages())


@pytest.mark.parametrize("kind", ["integrated", "narrow"])
@pytest.mark.parametrize(
    "name", ["mat-vec of 5 rows, bf16", "attention of 6 queries, f32", "experts, 1 token, f32", "Q4_K weights"]
)
def test_other_profiles(configure, kind, name):
    configure(PROFILE=kind)
    assert found("profile") == kind
    assert passes(name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"PROFILE": "amd"}, "discrete, integrated, narrow, software"), ({"SAFE": "math,all"}, 'names "all"')],
)
def test_a_wrong_setting_is_named(configure, settings, message):
    with pytest.raises(RuntimeError, match=message):
        configure(**settings)


@pytest.mark.parametrize("block_type", [None, "Q4_0", "Q6_K"])
def test_every_tiling_of_a_mat_vec_gives_the_same_bits(gpu_kernels, block_type):
    dense = sample(130, 4096) / 64
    weight, expected = pair(block_type, 130, 4096) if block_type else (dense.to(DEVICE), dense)
    x, products = sample(1, 4096), []
    native.forget_shaders()
    torch.webgpu.reset_stats()
    for entry in range(4):
        native.force_candidate(entry)
        products.append(F.linear(x.to(DEVICE), weight).cpu())
    assert stat("shaders_compiled") > 1
    assert_same(products[0], F.linear(x, expected), 1e-4)
    assert all(torch.equal(product, products[0]) for product in products)
