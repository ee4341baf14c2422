"""A model to measure, and the reference logits that it must match first."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import reference_attention
import torch
from models import count_of_experts, random_model, random_tokens, streamed_model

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
    max_memory: str | None = None
    cache_dtype: str | None = None

    @property
    def load_options(self) -> dict[str, Any]:
        return {"max_memory": self.max_memory, "cache_dtype": self.cache_dtype}

    @property
    def bytes_a_key(self) -> float:
        """For one element."""
        return 34 / 32 if self.cache_dtype else self.dtype.itemsize

    @property
    def gguf(self) -> Path:
        return self.folder / "model.gguf"

    def model(self, device: str | None = None) -> Any:
        return random_model(self.shape, self.dtype, device or self.device)

    def reference(self, dtype: str) -> Any:
        """The one in bf16 shows what rounding costs, so it also rounds its keys as ours are."""
        model = streamed_model(self.shape, getattr(torch, dtype), self.device, self.quantization)
        reference_attention.use_in(model, rounds_keys=self.cache_dtype is not None and dtype == "bfloat16")
        return model

    def check(self, logits: torch.Tensor, length: int | str) -> Figures:
        """`logits` follow the last of `random_tokens(length)`, or are those with that label."""
        references = torch.load(self.folder / "logits.pt")
        exact, rounded = references["float32", length], references["bfloat16", length]
        error = (logits.cpu().float().flatten() - exact).abs()
        is_exact = self.dtype == torch.float32 and self.cache_dtype is None
        allowed = 1e-4 if is_exact else 2 * (rounded - exact).abs().mean()
        if allowed > exact.abs().mean() / 2:
            raise ValueError(f"the reference's own bf16 error allows {allowed:.3g}, which would pass wrong logits")
        if not (error.mean() <= allowed and (not is_exact or error.max() < 1e-3)):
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
    tokens, experts = random_tokens(max(lengths)).to(setup.device), count_of_experts(setup.shape)
    options = {"logits_to_keep": torch.tensor(lengths, device=setup.device) - 1, "use_cache": False}
    logits, shares = {}, []
    for dtype in ("float32", "bfloat16"):
        model = setup.reference(dtype)
        for name, module in model.named_modules():
            if name.endswith("experts"):
                module.register_forward_pre_hook(
                    lambda _, inputs: shares.append(len(inputs[1][:NEW_TOKENS].unique()) / experts)
                )
        rows = model(tokens, **options).logits[0].float().cpu()
        logits |= {(dtype, length): row for length, row in zip(lengths, rows, strict=True)}
    torch.save(logits, setup.folder / "logits.pt")
    return {f"share of a layer's experts in {NEW_TOKENS} tokens": statistics.mean(shares)} if shares else {}
