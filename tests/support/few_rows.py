"""Runs a function with the kernels of a decode step."""

import pytest
import torch
from torchwick._extension import native

from tests.support.helpers import DEVICE, moved, traced


@pytest.fixture
def rounding(gpu_kernels):
    if not native.describe_kernels(0)["rounds_activations"]:
        pytest.skip("no products of bytes")


def in_a_step(function, *inputs, options=native.DECODE):
    """Runs it as generation would, and returns its result in f32."""
    inputs, results = moved(inputs, DEVICE), []
    native.dry_run(lambda: results.append(function(*inputs).shape))
    result = torch.empty(results[0], device=DEVICE)
    run = traced(lambda: result.copy_(function(*inputs)), options=options)
    torch.webgpu.reset_stats()
    run()
    return result.cpu()


def in_bytes(rows, sharing=16):
    strips = rows.float().unflatten(-1, (-1, sharing))
    scales = strips.abs().amax(-1, keepdim=True) / 127
    return ((strips / scales).round() * scales).flatten(-2)


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
