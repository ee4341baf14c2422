"""Routing, and norms that no matmul can take, run with their neighbours in one dispatch."""

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm

from tests.support.experts import by_loop, by_op, problem
from tests.support.few_rows import in_a_step
from tests.support.generation import PADDED
from tests.support.helpers import assert_same, fuses_whole_layers, stat
from tests.support.hybrids import compare, pair

pytestmark = pytest.mark.usefixtures("gpu_kernels")


def sandwich(x, residual, first, second):
    width = x.shape[-1:]
    return rms_norm(residual + rms_norm(x, width, first, 1e-6), width, second, 1e-6)


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(1, 2816, torch.float32), (3, 257, torch.bfloat16), (5, 1028, torch.float16), (70, 8192, torch.float32)],
)
def test_two_norms_and_a_residual(rows, width, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in ((rows, width), (rows, width), width, width)]
    assert_same(in_a_step(sandwich, *inputs), sandwich(*inputs).float(), 1e-5 if dtype == torch.float32 else 4e-2)
    assert stat("dispatches") == 1 or not fuses_whole_layers()


def test_a_layer_norm_and_a_choice():
    def best(x):
        return layer_norm(x, x.shape[-1:]).argmax(-1, keepdim=True) + x

    x = torch.randn(4, 700)
    assert_same(in_a_step(best, x), best(x))


def test_rows_that_meet_are_not_taken_apart():
    def mixed(x):
        return rms_norm(x, x.shape[-1:]).roll(1, 0) * x.sum(-1).flip(0)[:, None]

    x = torch.randn(3, 320)
    assert_same(in_a_step(mixed, x), mixed(x), 1e-4)


@pytest.mark.parametrize(("tokens", "count", "per_token"), [(1, 512, 10), (3, 384, 8), (2, 256, 8), (1, 131, 2)])
def test_routing_among_many_experts(tokens, count, per_token):
    def routed(hidden, scores, gate_up, down, experts=by_op):
        shares, chosen = scores.softmax(-1).topk(per_token)
        return experts(hidden, chosen, shares / shares.sum(-1, keepdim=True), gate_up, down)

    hidden, _, _, gate_up, down = problem(tokens, count)
    inputs = hidden, torch.randn(tokens, count), gate_up, down
    assert_same(in_a_step(routed, *inputs), routed(*inputs, experts=by_loop))
    assert stat("dispatches") == 3 or not fuses_whole_layers()


@pytest.mark.parametrize("name", ["gemma-4-moe", pytest.param("gemma-3", marks=pytest.mark.slow)])
def test_greedy_tokens_equal_the_cpus(name):
    models = pair(name, hidden_size=288)
    compare(models)
    compare(models, PADDED)
