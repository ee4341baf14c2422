"""What is measured. Each work checks its logits before it is timed, and runs in a process of its own."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from models import random_model, random_tokens

PROMPT, NEW_TOKENS, PREFILL, DEEP, BATCH = 32, 128, 512, 8192, 32
Figures = dict[str, float]


@dataclass
class Setup:
    shape: str
    dtype: torch.dtype
    device: str
    folder: Path

    def model(self, device: str | None = None) -> Any:
        return random_model(self.shape, self.dtype, device or self.device)

    def check(self, logits: torch.Tensor, length: int) -> Figures:
        """`logits` follow the last of `random_tokens(length)`."""
        expected = torch.load(self.folder / f"{self.shape}-{length}.pt")
        error = (logits.cpu().float().flatten() - expected["float32"]).abs()
        if self.dtype == torch.float32:
            passed = error.max() < 1e-3 and error.mean() < 1e-4
        else:
            passed = error.mean() <= 2 * (expected["bfloat16"] - expected["float32"]).abs().mean()
        if not passed:
            raise ValueError(
                f"logits differ from CUDA's f32 by {error.max():.3g} at most, {error.mean():.3g} on average"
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


def write_references(setup: Setup) -> None:
    lengths = [PROMPT, PREFILL + 1, DEEP + 1]
    logits: dict[int, dict[str, torch.Tensor]] = {length: {} for length in lengths}
    for dtype in ("float32", "bfloat16"):
        model = random_model(setup.shape, getattr(torch, dtype), setup.device)
        for length in lengths:
            logits[length][dtype] = (
                model(random_tokens(length).to(setup.device), logits_to_keep=1).logits.float().flatten().cpu()
            )
        del model
    for length in lengths:
        torch.save(logits[length], setup.folder / f"{setup.shape}-{length}.pt")


def _generation(setup: Setup, model: Any, **options: Any) -> Figures:
    def generate(length: int, count: int, **extra: Any) -> Any:
        prompt = random_tokens(PROMPT)[:, :length].to(setup.device)
        return model.generate(prompt, max_new_tokens=count, do_sample=False, **options, **extra)

    first = setup.seconds(lambda: generate(PROMPT, NEW_TOKENS), 1)
    # Forcing the prompt's last token makes its logits come from a decode step.
    last = random_tokens(PROMPT)[0, -1].item()
    forced = {"sequence_bias": [[[last], 1e4]], "output_logits": True, "return_dict_in_generate": True}
    figures = setup.check(generate(PROMPT - 1, NEW_TOKENS + 1, **forced).logits[1], PROMPT)
    warm = setup.seconds(lambda: generate(PROMPT, NEW_TOKENS), 3)
    return figures | {"tok/s": NEW_TOKENS / warm, "compilation, s": first - warm}


def eager_generate(setup: Setup) -> Figures:
    return _generation(setup, setup.model())


def compiled_generate(setup: Setup) -> Figures:
    """On CUDA, a static cache makes `generate()` compile the decode step itself."""
    model = setup.model()
    if setup.device == "cuda":
        return _generation(setup, model, cache_implementation="static")
    model.forward = torch.compile(model.forward, backend="webgpu", fullgraph=True)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    figures = _generation(setup, model, cache_implementation="static")
    torch.webgpu.empty_cache()
    torch.webgpu.reset_peak_memory_stats()
    model.generate(random_tokens(PROMPT).to(setup.device), max_new_tokens=NEW_TOKENS, cache_implementation="static")
    return figures | {"peak memory over weights, MiB": (torch.webgpu.max_memory_reserved() - weights) / 2**20}


def decode_plan(setup: Setup) -> Figures:
    """The plan of one compiled static-cache step, without Dynamo's guards and transformers' Python around it."""
    from torchwick._compiler.parts import DeviceGraph

    model = setup.model()
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + NEW_TOKENS)
    tokens = random_tokens(PROMPT).to(setup.device)
    model(tokens[:, :-1], past_key_values=cache)
    calls = []
    run = DeviceGraph.__call__
    DeviceGraph.__call__ = lambda *arguments: calls.append(arguments) or run(*arguments)
    step = torch.compile(model.forward, backend="webgpu", fullgraph=True)
    figures = setup.check(step(tokens[:, -1:], past_key_values=cache).logits, PROMPT)
    (arguments,) = calls
    torch.webgpu.reset_stats()
    run(*arguments)
    per_layer = torch.webgpu.stats()["dispatches"] / model.config.num_hidden_layers
    # Each run advances the cache, so each round puts it back.
    times = []
    for _ in range(20):
        for layer in cache.layers:
            layer.cumulative_length.fill_(PROMPT)
        times.append(setup.seconds(lambda: run(*arguments), NEW_TOKENS - 1))
    return figures | {"ms": 1000 * statistics.median(times), "dispatches a layer": per_layer}


def growing_loop(setup: Setup, compile_peer: bool = False) -> Figures:
    """Ten tokens without a cache. Ours is a CPU model under torch.compile; CUDA's is eager."""
    home = "cuda" if setup.device == "cuda" else "cpu"
    model = setup.model(home)
    if home == "cpu" or compile_peer:
        model = torch.compile(model, backend="webgpu" if home == "cpu" else "inductor")

    def loop() -> None:
        tokens = random_tokens(5).to(home)
        for _ in range(10):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)

    first = setup.seconds(loop, 1)
    figures = setup.check(model(random_tokens(PROMPT).to(home)).logits[:, -1], PROMPT)
    warm = setup.seconds(loop, 9)
    return figures | {"ms": 1000 * warm, "compilation, s": first - warm}


def compiled_growing_loop(setup: Setup) -> Figures:
    return growing_loop(setup, compile_peer=True)


def _check_fast_path(setup: Setup, model: Any, length: int, batch: int) -> float:
    """The loop keeps no logits, so its sampler is swapped for one that does, and that forces the last token."""
    from torchwick._hf import recordings, sampling

    tokens = random_tokens(length).repeat(batch, 1).to(setup.device)
    logits = torch.empty(batch, model.config.vocab_size, device=setup.device)

    def keep(sampler: Any, scores: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        logits.copy_(scores)
        return tokens[:, -1:]

    recordings.by_model.clear()
    with mock.patch.object(sampling.Sampler, "choose", keep):
        model.generate(tokens[:, :-1], max_new_tokens=2)
    recordings.by_model.clear()
    return setup.check(logits[-1], length)["mean logit error"]


def fast_generate(setup: Setup) -> Figures:
    """`torchwick.optimize`, timed as `torchwick bench` times it."""
    import torchwick
    from torchwick._cli.bench import decode_rate, prefill_rate

    model = torchwick.optimize(setup.model())
    checks = [(PROMPT, 1), (PROMPT, BATCH), (PREFILL + 1, 1), (DEEP + 1, 1)]
    figures = {"mean logit error": max(_check_fast_path(setup, model, *each) for each in checks)}
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    figures["decode, tok/s"] = decode_rate(model, 1, 1, NEW_TOKENS, 5)
    figures["decode with sampling, tok/s"] = decode_rate(model, 1, 1, NEW_TOKENS, 5, **sampling)
    figures["decode in a batch, tok/s"] = decode_rate(model, BATCH, 1, NEW_TOKENS, 1)
    figures["prefill, tok/s"] = prefill_rate(model, 1, PREFILL, 5)
    torch.webgpu.empty_cache()
    torch.webgpu.reset_peak_memory_stats()
    figures["deep decode, tok/s"] = decode_rate(model, 1, DEEP, NEW_TOKENS, 1)
    config = model.config
    head = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    cache = (
        2 * config.num_hidden_layers * config.num_key_value_heads * head * (DEEP + NEW_TOKENS) * setup.dtype.itemsize
    )
    needed = cache + sum(parameter.nbytes for parameter in model.parameters())
    return figures | {"deep peak over weights and cache, MiB": (torch.webgpu.max_memory_reserved() - needed) / 2**20}


WORKS = {
    work.__name__: work
    for work in (fast_generate, decode_plan, compiled_generate, eager_generate, growing_loop, compiled_growing_loop)
}
