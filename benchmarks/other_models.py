"""Times models for pictures, speech and vision after `optimize`, beside eager PyTorch on CUDA, in bf16.

A model is timed only if its output is within twice the error of CUDA's own bf16, measured from CUDA's f32.
"""

import argparse
import copy
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchwick
from other_shapes import CASES, Case
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def seconds(work: Callable[[], Any], device: str) -> float:
    getattr(torch, device).synchronize()
    start = time.perf_counter()
    work()
    getattr(torch, device).synchronize()
    return time.perf_counter() - start


def warm_seconds(work: Callable[[], Any], device: str, span: float = 0.3) -> float:
    """The median of the runs in `span` seconds, and of three at least, after as long a time to warm the GPU."""
    for least in (1, 3):
        times: list[float] = []
        while len(times) < least or sum(times) < span:
            times.append(seconds(work, device))
    return statistics.median(times)


def _bound(function: Callable[..., Tensor], model: nn.Module, inputs: dict[str, Any]) -> Callable[[], Tensor]:
    weight = next(model.parameters())

    def placed(value: Tensor) -> Tensor:
        return value.to(weight.device, weight.dtype if value.dtype == torch.bfloat16 else None)

    return torch.no_grad()(functools.partial(function, model, **tree_map_only(Tensor, placed, inputs)))


class Comparison:
    """One model on both sides. Making it checks our output."""

    @torch.no_grad()
    def __init__(self, case: Case, quantize: str | None = None, peer_device: str = "cuda") -> None:
        torch.manual_seed(0)
        with torch.device(peer_device):
            self.peer = case.build().eval().bfloat16().cpu()
        self._case, self._peer_device = case, peer_device
        model = torchwick.optimize(copy.deepcopy(self.peer), quantize=quantize)
        self.step = _bound(case.step, model, case.inputs)
        with warnings.catch_warnings():
            warnings.simplefilter("error", torchwick.SlowLoopWarning)
            self.first_seconds = seconds(self.step, "webgpu")
            self._check(model, quantize is not None)

    def _output(self, model: nn.Module) -> Tensor:
        return _bound(self._case.checked or self._case.step, model, self._case.inputs)().float().cpu()

    def _check(self, model: nn.Module, is_quantized: bool) -> None:
        """The references of a quantised model have its rounded weights."""
        torch.backends.cudnn.allow_tf32 = False
        reference = copy.deepcopy(self.peer).to(self._peer_device, torch.float32)
        if is_quantized:
            for weight, rounded in zip(reference.parameters(), model.parameters(), strict=True):
                weight.copy_(rounded.float().cpu())
        exact = self._output(reference)
        peer_error = (self._output(reference.bfloat16()) - exact).abs().mean().item()
        del reference
        torch.cuda.empty_cache()
        if not 2 * peer_error < exact.abs().mean() / 2:
            raise ValueError(f"the reference's own bf16 error of {peer_error:.3g} would pass a wrong output")
        self.error_ratio = (self._output(model) - exact).abs().mean().item() / peer_error
        if not self.error_ratio <= 2:
            raise ValueError(f"the output's error is {self.error_ratio:.3g} times that of the reference's own bf16")

    def our_seconds(self, span: float = 0.3) -> float:
        return warm_seconds(self.step, "webgpu", span)

    def peer_seconds(self, span: float = 0.3) -> float:
        step = _bound(self._case.step, self.peer.to(self._peer_device), self._case.inputs)
        step()
        return warm_seconds(step, self._peer_device, span)

    def report(self, name: str, span: float = 0.3) -> str:
        ours, peer = self.our_seconds(span), self.peer_seconds(span)
        return (
            f"{name}: {1000 * ours:.2f} ms, CUDA {1000 * peer:.2f} ms, {peer / ours:.2f}x; {self.error_ratio:.2f} of"
            f" CUDA's error; the first step takes {self.first_seconds - ours:.1f} s more"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--quantize", choices=["q8_0", "q4_k"], help="for our weights; CUDA's stay bf16")
    options = parser.parse_args()
    print(Comparison(CASES[options.model](), options.quantize).report(options.model))


if __name__ == "__main__":
    main()
