"""Measures eager and compiled models. Each work checks its logits before it is timed."""

import statistics
from typing import Any

import torch
import transformers
from after_cache import decode_after_cache
from fast_path import fast_generate
from few_rows import few_rows
from models import random_tokens
from setups import NEW_TOKENS, PROMPT, Figures, Setup
from single_kernels import attention, attention_gradients, matmul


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


def eager_decode(setup: Setup) -> Figures:
    """The peer of a mixture in 16 bits, whose GGUF file would be too large to write."""
    model, prompt = setup.model(), random_tokens(PROMPT).to(setup.device)
    figures = setup.check(model(prompt).logits[:, -1], PROMPT)
    short, long = (setup.seconds(lambda n=n: model.generate(prompt, max_new_tokens=n), 3) for n in (1, 17))
    return figures | {"decode, tok/s": 16 / (long - short)}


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


WORKS = {
    work.__name__: work
    for work in (
        fast_generate,
        decode_after_cache,
        few_rows,
        decode_plan,
        compiled_generate,
        eager_generate,
        growing_loop,
        compiled_growing_loop,
        matmul,
        attention,
        attention_gradients,
    )
}
