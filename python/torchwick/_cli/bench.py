"""`torchwick bench`."""

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from _torchwick_startup.chat.printer import Tally
from _torchwick_startup.chat.progress import shader_progress

from torchwick import _device
from torchwick._cli.drafts import NO_DRAFTS, switches
from torchwick._hf import drafts, slow_loop
from torchwick._hf.generation import quantize_cache
from torchwick._weights import fitting, quantized, random_weights
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.structure import without_peft

# A GPU that has idled runs at a fraction of its speed until it has been busy for a while.
_WARM_UP_SECONDS = 2.0


def _warm_median(measure: Callable[[], float], repeats: int) -> float:
    start = time.perf_counter()
    with shader_progress():
        measure()
    while time.perf_counter() - start < _WARM_UP_SECONDS:
        measure()
    return statistics.median(measure() for _ in range(repeats))


def _seconds(work: Callable[[], Any]) -> float:
    _device.synchronize()
    start = time.perf_counter()
    work()
    _device.synchronize()
    return time.perf_counter() - start


def _generate(model: Any, batch: int, length: int, count: int, **options: Any) -> Callable[[], Any]:
    prompt = torch.randint(model.config.get_text_config().vocab_size, (batch, length)).to("webgpu")
    mask = torch.ones_like(prompt)
    return lambda: model.generate(prompt, attention_mask=mask, max_new_tokens=count, **options)


def prefill_rate(model: Any, batch: int, length: int, repeats: int) -> float:
    """Over a whole call that yields one token."""
    generate = _generate(model, batch, length, 1)
    return batch * length / _warm_median(lambda: _seconds(generate), repeats)


def decode_rate(model: Any, batch: int, depth: int, count: int, repeats: int, **options: Any) -> float:
    """From the first token's arrival to that of the `count`th after it."""
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    generate = _generate(model, batch, depth, count + 1, streamer=clock, **options)

    def seconds() -> float:
        generate()
        return times[-1] - times[-1 - count]

    return batch * count / _warm_median(seconds, repeats)


def round_seconds(model: Any, depth: int, count: int, repeats: int, **options: Any) -> float | None:
    """From one round's first token to the next one's, where all have the most drafts. None if there were not two."""
    tally, rounds = Tally(), []
    # The time at which each new count of checked drafts was first seen.
    starts: dict[int, float] = {}
    clock = SimpleNamespace(put=lambda _: starts.setdefault(tally.checked, time.perf_counter()), end=lambda: None)
    generate = _generate(model, 1, depth, count + 1, streamer=clock, **options)
    with drafts.always_the_most():
        for _ in range(repeats + 1):
            starts.clear()
            generate()
            rounds.append([after - before for before, after in itertools.pairwise(list(starts.values())[1:])])
    times = list(itertools.chain(*rounds[1:]))
    return statistics.median(times) if times else None


def _draft_figures(model: Any, checkpoint: Checkpoint | None, options: argparse.Namespace, step: float) -> Any:
    """None without drafts. `step` is the time of a plain one."""
    choice = options.draft if options.batch == 1 else "none"
    if options.random and (choice == "mtp" or (choice is None and random_weights.config_has_head(model))):
        drafts.give_head(model, random_weights.random_head(model))
    chosen = switches(choice, model, checkpoint)
    if chosen == NO_DRAFTS:
        return None
    tally = Tally()
    rate = decode_rate(model, 1, options.depth, options.new_tokens, options.repeats, **chosen)
    figures = {"kind": choice or "mtp", "decode_tokens_per_second": rate, "accepted_share": tally.accepted_share}
    chosen["prompt_lookup_num_tokens" if choice == "lookup" else "num_assistant_tokens"] = options.round_drafts
    seconds = round_seconds(model, options.depth, options.new_tokens, options.repeats, **chosen)
    return figures | {"round_drafts": options.round_drafts, "round_in_steps": seconds and seconds / step}


def _bandwidth() -> float:
    """Bytes a second, through a mat-vec on more memory than any cache holds."""
    rows = 2**11 if _device.get_device_properties().kind == "software" else 2**15
    matrix, vector = torch.empty(rows, 4096, device="webgpu").uniform_(), torch.ones(4096, device="webgpu")
    return 16 * matrix.nbytes / _warm_median(lambda: _seconds(lambda: [matrix @ vector for _ in range(16)]), 3)


def _bytes_a_step(model: Any, batch: int) -> float:
    """Of weights: all but an untied embedding, and the experts that no row is expected to choose."""
    embedding = model.get_input_embeddings().weight
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    total = 0.0 if embedding is model.get_output_embeddings().weight else -quantized.stored_bytes(embedding)
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for name, parameter in (each for each in model.named_parameters() if each[1] in used):
        stacked = chosen and ".experts." in name and parameter.dim() == 3
        total += quantized.stored_bytes(parameter) * (1 - (1 - chosen / len(parameter)) ** batch if stacked else 1)
    return total


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    if options.batch > 1 and options.draft not in (None, "none"):
        raise ValueError("--draft needs --batch 1")
    dtype = options.dtype and getattr(torch, options.dtype)
    checkpoint = None if options.random else Checkpoint(options.model)
    load = checkpoint.model if checkpoint else functools.partial(random_weights.random_model, options.model)
    model = load(dtype, options.quantize, budget=fitting.budget_for(options.max_memory))
    model.generation_config = transformers.GenerationConfig()
    if options.cache_dtype:
        quantize_cache(model)
    _device.empty_cache()
    _device.reset_peak_memory_stats()

    prefill = prefill_rate(model, options.batch, options.prompt_tokens, options.repeats)
    decode = decode_rate(model, options.batch, options.depth, options.new_tokens, options.repeats)
    peak_memory = _device.max_memory_reserved()
    with_drafts = _draft_figures(model, checkpoint, options, 1 / decode)
    reasons = slow_loop.reasons_given(without_peft(model))
    return {
        "model": options.model,
        "adapter": _device.get_device_name(),
        "dtype": str(model.dtype).removeprefix("torch."),
        **{name: getattr(options, name) for name in ("quantize", "batch", "prompt_tokens", "new_tokens", "depth")},
        "cache_dtype": options.cache_dtype,
        "path": "slow" if reasons else "fast",
        "slow_path_reasons": reasons,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "weight_bytes_per_second": _bytes_a_step(model, options.batch) * decode / options.batch,
        "peak_memory_bytes": peak_memory,
        "drafts": with_drafts,
    }


def _print_drafts(figures: dict[str, Any]) -> None:
    share, steps = figures["accepted_share"], figures["round_in_steps"]
    accepted = "none was made" if share is None else f"{share:.0%} accepted"
    print(f"with drafts  {figures['decode_tokens_per_second']:12,.1f} tok/s  ({figures['kind']}, {accepted})")
    if steps is not None:
        print(f"a round      {steps:12.2f} steps  ({figures['round_drafts']} drafts, verified)")


def bench(options: argparse.Namespace) -> None:
    figures = _measure(options)
    # The model is gone by now, which leaves room for this.
    figures["bandwidth_bytes_per_second"] = _bandwidth()
    figures["bandwidth_share"] = figures["weight_bytes_per_second"] / figures["bandwidth_bytes_per_second"]
    if options.json:
        print(json.dumps(figures))
        return
    print(
        "{model} in {dtype} on {adapter}, batch {batch}\n"
        "path         {path:>12}        {why}\n"
        "prefill      {prefill_tokens_per_second:12,.1f} tok/s  ({prompt_tokens} tokens)\n"
        "decode       {decode_tokens_per_second:12,.1f} tok/s  ({new_tokens} tokens after {depth})\n"
        "bandwidth    {bandwidth_share:12.0%}        (of {gigabytes:,.0f} GB/s measured)\n"
        "peak memory  {mebibytes:12,.0f} MiB".format(
            **figures,
            why="; ".join(figures["slow_path_reasons"]),
            gigabytes=figures["bandwidth_bytes_per_second"] / 1e9,
            mebibytes=figures["peak_memory_bytes"] / 2**20,
        )
    )
    if figures["drafts"]:
        _print_drafts(figures["drafts"])
