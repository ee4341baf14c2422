"""Measures the `generate()` of `torchwick.optimize` and `torchwick.load`."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil
import torch
from models import random_tokens, state_bytes
from setups import BATCH, DEEP, NEW_TOKENS, PREFILL, PROMPT, Figures, Setup


def measured_load(source: Path, dtype: torch.dtype, **options: Any) -> tuple[Any, Figures]:
    import torchwick

    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    samples, start = [private_bytes()], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(torchwick.load, source, dtype, **options)
        while wait([loading], timeout=0.02).not_done:
            samples.append(private_bytes())
    added = (max(samples) - samples[0]) / 2**20
    return loading.result(), {"load, s": time.perf_counter() - start, "host memory added by load, MiB": added}


def load(setup: Setup) -> tuple[Any, Figures]:
    import torchwick

    if setup.quantization:
        return measured_load(setup.gguf, setup.dtype, **setup.load_options)
    return torchwick.optimize(setup.model(), **setup.load_options), {}


def following(text: torch.Tensor, slots: slice, see: Callable[[torch.Tensor, torch.Tensor], object]) -> Any:
    """Meanwhile the sampler takes the tokens at these slots from `text`, whose rows are the batch's.

    `see` is traced into its plan, and gets each row of logits with the slot that they are for.
    """
    from torchwick._decoding import variables
    from torchwick._decoding.sampling import Sampler

    def choose(sampler: Any, key: Any, words: torch.Tensor) -> None:
        rows, own = variables.choice_rows(words, key.rows), sampler._variables
        logits, slot = own.logits[: key.rows], own.sequences[rows.sequence, variables.LENGTH] + 1 + rows.number
        see(logits, slot.long())
        given = text[rows.sequence.clamp(max=len(text) - 1), slot.clamp(max=text.shape[1] - 1)]
        tokens = given.where((slot >= slots.start) & (slot < slots.stop), logits.argmax(-1, keepdim=True))
        own.sequences[rows.sequence, rows.column] = tokens.int()

    return mock.patch.object(Sampler, "choose", choose)


def decode_with_logits(
    model: Any, tokens: torch.Tensor, count: int, warm_up: int = 0, **options: Any
) -> tuple[torch.Tensor, float]:
    """The logits of the step that takes the last token, and the rate of `count` steps after `warm_up` more."""
    from torchwick._hf import recordings

    batch, length = tokens.shape
    logits, times = torch.zeros(batch, model.config.vocab_size, device=tokens.device), []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    recordings.by_model.clear()
    with following(
        tokens, slice(length - 1, length), lambda own, slot: logits.copy_(own.where(slot == length, logits))
    ):
        model.generate(tokens[:, :-1], max_new_tokens=warm_up + count + 1, streamer=clock, **options)
    recordings.by_model.clear()
    return logits[-1], batch * count / (times[-1] - times[-1 - count])


def checked_decode(setup: Setup, model: Any, length: int, batch: int = 1, count: int = 1) -> tuple[float, float]:
    """The logit error of the step that reads token `length`, and the rate of `count` steps from that one on."""
    logits, rate = decode_with_logits(model, random_tokens(length).repeat(batch, 1).to(setup.device), count)
    return setup.check(logits, length)["mean logit error"], rate


def _dispatches(model: Any, count: int) -> int:
    torch.webgpu.reset_stats()
    model.generate(random_tokens(PROMPT).to(model.device), max_new_tokens=count)
    return torch.webgpu.stats()["dispatches"]


def one_row(setup: Setup, model: Any, repeats: int = 5) -> Figures:
    from torchwick._cli.bench import decode_rate, prefill_rate

    return {
        "mean logit error": max(checked_decode(setup, model, length)[0] for length in (PROMPT, PREFILL + 1)),
        "decode, tok/s": decode_rate(model, 1, 1, NEW_TOKENS, repeats),
        "prefill, tok/s": prefill_rate(model, 1, PREFILL, repeats),
        "dispatches a layer": (_dispatches(model, 3) - _dispatches(model, 2)) / model.config.num_hidden_layers,
    }


def sampled_and_batched(setup: Setup, model: Any, repeats: int = 5) -> Figures:
    from torchwick._cli.bench import decode_rate

    checked_decode(setup, model, PROMPT, BATCH)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    return {
        "decode with sampling, tok/s": decode_rate(model, 1, 1, NEW_TOKENS, repeats, **sampling),
        "decode in a batch, tok/s": decode_rate(model, BATCH, 1, NEW_TOKENS, repeats),
    }


def deep(setup: Setup, model: Any) -> Figures:
    """One call is both checked and timed, since its prompt takes seconds. That also warms the GPU up."""
    from torchwick._cli.bench import prefill_rate
    from torchwick._weights.quantized import stored_bytes

    torch.webgpu.empty_cache()
    torch.webgpu.reset_peak_memory_stats()
    _, rate = checked_decode(setup, model, DEEP + 1, count=NEW_TOKENS)
    state = state_bytes(model.config, DEEP + NEW_TOKENS, setup.bytes_a_key)
    needed = state + sum(map(stored_bytes, model.parameters()))
    over = (torch.webgpu.max_memory_reserved() - needed) / 2**20
    figures = {"deep decode, tok/s": rate, "deep peak over weights and cache, MiB": over}
    return figures | {"long prompt, tok/s": prefill_rate(model, 1, DEEP, 1)}


def fast_generate(setup: Setup) -> Figures:
    model, figures = load(setup)
    return figures | one_row(setup, model) | sampled_and_batched(setup, model) | deep(setup, model)
