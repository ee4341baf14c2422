"""A model to measure, and the reference logits that it must match first."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from models import SHAPES, random_model, random_tokens, streamed_model

PROMPT, NEW_TOKENS, PREFILL, DEEP, BATCH = 32, 128, 512, 8192, 32
Figures = dict[str, float]


@dataclass
class Setup:
    shape: str
    dtype: torch.dtype
    quantization: str | None
    device: str
    folder: Path
    # The tokens in a cache of random keys.
    depth: int = 32768

    @property
    def gguf(self) -> Path:
        return self.folder / "model.gguf"

    def model(self, device: str | None = None) -> Any:
        return random_model(self.shape, self.dtype, device or self.device)

    def check(self, logits: torch.Tensor, length: int | str) -> Figures:
        """`logits` follow the last of `random_tokens(length)`, or are those with that label."""
        references = torch.load(self.folder / "logits.pt")
        exact, rounded = references["float32", length], references["bfloat16", length]
        error = (logits.cpu().float().flatten() - exact).abs()
        allowed = 1e-4 if self.dtype == torch.float32 else 2 * (rounded - exact).abs().mean()
        if allowed > exact.abs().mean() / 2:
            raise ValueError(f"the reference's own bf16 error allows {allowed:.3g}, which would pass wrong logits")
        if not (error.mean() <= allowed and (self.dtype != torch.float32 or error.max() < 1e-3)):
            raise ValueError(
                f"logits differ from the reference's by {error.max():.3g} at most, and by {error.mean():.3g} on average"
                f" where {allowed:.3g} is allowed"
            )
        return {"mean logit error": error.mean().item()}

    def seconds(self, work: Callable[[], Any], repeats: int = 5) -> float:
        times = []
        for _ in range(repeats):
            getattr(torch, self.device).synchronize()
            start = time.perf_counter()
            work()
            getattr(torch, self.device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def warm_seconds(self, work: Callable[[], Any]) -> float:
        """A GPU that has idled runs at a fraction of its speed until it has been busy for a while."""
        start = time.perf_counter()
        while time.perf_counter() - start < 0.5:
            self.seconds(work, 1)
        return self.seconds(work)


def write_references(setup: Setup, lengths: tuple[int, ...] = (PROMPT, PREFILL + 1, DEEP + 1)) -> Figures:
    """For a mixture, returns how far its routing spreads."""
    tokens, config = random_tokens(max(lengths)).to(setup.device), SHAPES[setup.shape]
    options = {"logits_to_keep": torch.tensor(lengths, device=setup.device) - 1, "use_cache": False}
    # Without a mask, f32 attention takes memory in the square of the length for every head.
    causal = torch.ones(1, 1, max(lengths), max(lengths), dtype=torch.bool, device=setup.device).tril()
    logits, shares = {}, []
    for dtype in ("float32", "bfloat16"):
        model = streamed_model(setup.shape, getattr(torch, dtype), setup.device, setup.quantization)
        for name, module in model.named_modules():
            if name.endswith("experts"):
                module.register_forward_pre_hook(
                    lambda _, inputs: shares.append(len(inputs[1][:NEW_TOKENS].unique()) / config.num_experts)
                )
        rows = model(tokens, attention_mask=causal, **options).logits[0].float().cpu()
        logits |= {(dtype, length): row for length, row in zip(lengths, rows, strict=True)}
    torch.save(logits, setup.folder / "logits.pt")
    return {f"share of a layer's experts in {NEW_TOKENS} tokens": statistics.mean(shares)} if shares else {}
