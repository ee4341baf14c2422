"""Measures single kernels. Each checks some rows of its result against the CPU's f64 before it is timed."""

import functools
import itertools
from collections.abc import Callable

import torch
from setups import DEEP, Figures, Setup
from torch.nn.functional import scaled_dot_product_attention

_SIDE = 4096
_CHECKED_ROWS = [0, 777, _SIDE - 1]
_RUNS = 20


def _random(setup: Setup, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, device=setup.device, dtype=dtype)


def _teraflops(setup: Setup, work: Callable[[], torch.Tensor], expected: torch.Tensor, operations: float) -> float:
    result = work()
    allowed = max(1e-5, torch.finfo(result.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(result[..., _CHECKED_ROWS, :].cpu().double(), expected, rtol=0, atol=allowed)

    def run_all() -> None:
        for _ in range(_RUNS):
            work()

    return _RUNS * operations / setup.warm_seconds(run_all) / 1e12


def matmul(setup: Setup) -> Figures:
    figures = {}
    for dtype in (torch.float32, torch.float16):
        a, b = (_random(setup, _SIDE, _SIDE, dtype=dtype) for _ in range(2))
        for (first, left), (second, right) in itertools.product(
            {"A": a, "A.T": a.T}.items(), {"B": b, "B.T": b.T}.items()
        ):
            expected = left[_CHECKED_ROWS].cpu().double() @ right.cpu().double()
            label = f"{str(dtype).removeprefix('torch.')} {first} @ {second}, TFLOP/s"
            figures[label] = _teraflops(setup, functools.partial(torch.mm, left, right), expected, 2 * _SIDE**3)
    return figures


def attention(setup: Setup) -> Figures:
    """Causal, so only half of the scores count as work."""
    figures, heads, depth = {}, 32, 128
    visible = torch.arange(DEEP) <= torch.tensor(_CHECKED_ROWS)[:, None]
    for dtype in (torch.float32, torch.bfloat16):
        query, key, value = (_random(setup, 1, heads, DEEP, depth, dtype=dtype) for _ in range(3))
        exact = (each.cpu().double() for each in (query[:, :, _CHECKED_ROWS], key, value))
        expected = scaled_dot_product_attention(*exact, visible)
        work = functools.partial(scaled_dot_product_attention, query, key, value, is_causal=True)
        label = f"{str(dtype).removeprefix('torch.')}, TFLOP/s"
        figures[label] = _teraflops(setup, work, expected, 2 * heads * DEEP**2 * depth)
    return figures
