"""Measures single kernels. Each checks some rows of its result against the CPU's f64 before it is timed."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from setups import DEEP, Figures, Setup
from torch.nn.functional import scaled_dot_product_attention

_SIDE = 4096
_CHECKED_ROWS = [0, 777, _SIDE - 1]
_LAST = 40
_MOST_RUNS, _ENOUGH_OPERATIONS = 20, 4e12


def _random(setup: Setup, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, device=setup.device, dtype=dtype)


def _assert_close(result: torch.Tensor, expected: torch.Tensor, roundings: int = 1) -> None:
    allowed = roundings * max(1e-5, torch.finfo(result.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=allowed)


def _teraflops(setup: Setup, work: Callable[[], object], operations: float) -> float:
    runs = min(_MOST_RUNS, math.ceil(_ENOUGH_OPERATIONS / operations))

    def run_all() -> None:
        for _ in range(runs):
            work()

    return runs * operations / setup.warm_seconds(run_all) / 1e12


def matmul(setup: Setup) -> Figures:
    figures = {}
    for dtype in (torch.float32, torch.float16):
        a, b = (_random(setup, _SIDE, _SIDE, dtype=dtype) for _ in range(2))
        for (first, left), (second, right) in itertools.product(
            {"A": a, "A.T": a.T}.items(), {"B": b, "B.T": b.T}.items()
        ):
            _assert_close((left @ right)[_CHECKED_ROWS], left[_CHECKED_ROWS].cpu().double() @ right.cpu().double())
            label = f"{str(dtype).removeprefix('torch.')} {first} @ {second}, TFLOP/s"
            figures[label] = _teraflops(setup, functools.partial(torch.mm, left, right), 2 * _SIDE**3)
    return figures


@dataclass(frozen=True)
class Heads:
    """A problem for attention, laid out as models have it: the heads of a token lie together."""

    tokens: int
    heads: int
    key_heads: int
    depth: int
    is_causal: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def operations(self) -> float:
        """Of the forward pass. Scores that a causal mask hides don't count."""
        return (2 if self.is_causal else 4) * self.heads * self.tokens**2 * self.depth

    def inputs(self, setup: Setup) -> list[torch.Tensor]:
        counts = (self.heads, self.key_heads, self.key_heads)
        return [_random(setup, 1, self.tokens, each, self.depth, dtype=self.dtype).transpose(1, 2) for each in counts]

    def attend(self, *inputs: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(*inputs, is_causal=self.is_causal, enable_gqa=self.heads > self.key_heads)


FORWARD = {
    "causal, 8,192 tokens, 32 heads of 128, f32": Heads(DEEP, 32, 32, 128, True, torch.float32),
    "causal, 8,192 tokens, 32 heads of 128": Heads(DEEP, 32, 32, 128, True),
    "causal, 8,192 tokens, 16 heads of 256 over 4": Heads(DEEP, 16, 4, 256, True),
    "no mask, 8,192 tokens, 32 heads of 128": Heads(DEEP, 32, 32, 128),
    "no mask, 4,608 tokens, 24 heads of 128": Heads(4608, 24, 24, 128),
    "no mask, 4,096 tokens, 20 heads of 64": Heads(4096, 20, 20, 64),
    "no mask, 16,384 tokens, 1 head of 512": Heads(16384, 1, 1, 512),
}
BACKWARD = {
    f"causal, {tokens:,} tokens, 32 heads of 128 over 8": Heads(tokens, 32, 8, 128, True)
    for tokens in (2048, DEEP, 24576)
}


def checked_attention(setup: Setup, problem: Heads) -> Callable[[], object]:
    inputs = problem.inputs(setup)
    rows = torch.tensor([0, problem.tokens // 5, problem.tokens - 1])
    visible = torch.arange(problem.tokens) <= rows[:, None] if problem.is_causal else None
    query, key, value = (each[:, -1:].cpu().double() for each in inputs)
    expected = scaled_dot_product_attention(query[:, :, rows], key, value, visible)
    _assert_close(problem.attend(*inputs)[:, -1:].cpu()[:, :, rows], expected)
    return functools.partial(problem.attend, *inputs)


def checked_gradients(setup: Setup, problem: Heads) -> Callable[[], object]:
    """Under a causal mask, only the last queries see the last keys, so the CPU can check both."""
    inputs = [each.requires_grad_() for each in problem.inputs(setup)]
    output = problem.attend(*inputs)
    slopes = 1e-6 * torch.randn_like(output)
    work = functools.partial(torch.autograd.grad, output, inputs, slopes, retain_graph=True)

    def last(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()[:, -(tensor.size(1) // problem.key_heads) :].cpu()

    exact = [last(each).double().requires_grad_() for each in inputs]
    visible = torch.arange(problem.tokens) <= torch.arange(problem.tokens)[-_LAST:, None]
    part = scaled_dot_product_attention(exact[0][:, :, -_LAST:], *exact[1:], visible, enable_gqa=True)
    expected = torch.autograd.grad(part, exact, last(slopes)[:, :, -_LAST:].double())
    for ours, theirs in zip(work(), expected, strict=True):
        _assert_close(last(ours)[:, :, -_LAST:], theirs[:, :, -_LAST:], 2)
    return work


def attention(setup: Setup) -> Figures:
    return {
        f"{name}, TFLOP/s": _teraflops(setup, checked_attention(setup, problem), problem.operations)
        for name, problem in FORWARD.items()
    }


def attention_gradients(setup: Setup) -> Figures:
    """The work counts as five matmuls to the forward pass's two."""
    return {
        f"{name}, TFLOP/s": _teraflops(setup, checked_gradients(setup, problem), 2.5 * problem.operations)
        for name, problem in BACKWARD.items()
    }
