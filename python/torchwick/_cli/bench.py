"""`torchwick bench`."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers

import torchwick
from torchwick import _device
from torchwick._cli.progress import ShaderProgress
from torchwick._hf import slow_loop
from torchwick._weights import pretrained, quantized, quantizing

# A GPU that has idled runs at a fraction of its speed until it has been busy for a while.
_WARM_UP_SECONDS = 2.0


def _warm_median(measure: Callable[[], float], repeats: int) -> float:
    start = time.perf_counter()
    with ShaderProgress():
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


def _bandwidth() -> float:
    """Bytes a second, through a mat-vec on more memory than any cache holds."""
    rows = 2**11 if _device.get_device_properties().kind == "software" else 2**15
    matrix, vector = torch.empty(rows, 4096, device="webgpu").uniform_(), torch.ones(4096, device="webgpu")
    return 16 * matrix.nbytes / _warm_median(lambda: _seconds(lambda: [matrix @ vector for _ in range(16)]), 3)


def _random_model(source: str, dtype: torch.dtype | None, quantize: str | None) -> Any:
    """Filled a tensor at a time, so that a quantised model never needs the room of the plain one."""
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = pretrained.loader_for(config.model_type, vision=False).from_config(config, dtype=dtype or config.dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model._init_weights(module)
    types = quantizing.block_types(model, quantize.upper()) if quantize else {}
    for name, parameter in list(model.named_parameters()):
        values = torch.empty_like(parameter, device="webgpu").normal_(float("norm" in name), 0.02)
        path, _, last = name.rpartition(".")
        stored = quantizing.quantize(model, name, types[name], values) if name in types else values
        setattr(model.get_submodule(path), last, torch.nn.Parameter(stored, requires_grad=False))
    model.tie_weights()
    return torchwick.optimize(model.eval())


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
    dtype = options.dtype and getattr(torch, options.dtype)
    model = (_random_model if options.random else torchwick.load)(options.model, dtype, quantize=options.quantize)
    model.generation_config = transformers.GenerationConfig()
    _device.empty_cache()
    _device.reset_peak_memory_stats()

    prefill = prefill_rate(model, options.batch, options.prompt_tokens, options.repeats)
    decode = decode_rate(model, options.batch, options.depth, options.new_tokens, options.repeats)
    reasons = slow_loop.reasons_given(getattr(model, "get_base_model", lambda: model)())
    return {
        "model": options.model,
        "adapter": _device.get_device_name(),
        "dtype": str(model.dtype).removeprefix("torch."),
        **{name: getattr(options, name) for name in ("quantize", "batch", "prompt_tokens", "new_tokens", "depth")},
        "path": "slow" if reasons else "fast",
        "slow_path_reasons": reasons,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "weight_bytes_per_second": _bytes_a_step(model, options.batch) * decode / options.batch,
        "peak_memory_bytes": _device.max_memory_reserved(),
    }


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
