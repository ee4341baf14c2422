"""Times vLLM itself on the device, once its logits match PyTorch's own in f32.

`engine` is `vllm.LLM` beside `generate()`. `http` is `torchwick serve` beside `llama-server`, on one GGUF file.
"""

import argparse
import asyncio
import copy
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
from models import QUANTIZATIONS, SHAPES, random_tokens, random_weights, write_gguf
from servers import TORCHWICK, healthy_server
from setups import PROMPT, Figures, Setup, write_references

SHORT_PROMPT, SHORT_REPLY = 8, 96
LONG_PROMPT, LONG_REPLY, MOST_CLIENTS = 1024, 256, 32
PREFIX = 16_000
REPEATS = 3
_draws = random.Random(0)


def _new_prompt(length: int) -> list[int]:
    """No cache has seen it."""
    return [_draws.randrange(256, 100_000) for _ in range(length)]


def _median_seconds(work: Callable[[], Any]) -> float:
    """After a run that wakes the GPU."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _one_expert_each(name: str, values: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """As checkpoints have them."""
    block, _, kind = name.rpartition(".")
    if not block.endswith(".experts"):
        yield name, values
        return
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    for number, expert in enumerate(values):
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{block}.{number}.{part}.weight", weight


class RandomWeights:
    """Extends vLLM's worker, so that a model of floats needs no file as large as itself."""

    @torch.no_grad()
    def fill(self, shape: str) -> None:
        model, weights = self.get_model(), random_weights(shape, self.model_config.dtype, "webgpu")
        if hasattr(model, "load_weights"):
            model.load_weights(pair for each in weights for pair in _one_expert_each(*each))
        else:
            for name, values in weights:
                model.get_parameter(name).copy_(values)


def _start_engine(setup: Setup) -> Any:
    import vllm

    options = {"dtype": setup.dtype, "skip_tokenizer_init": True, "max_logprobs": -1}
    if setup.quantization:
        return vllm.LLM(str(setup.gguf), **options)
    config = copy.deepcopy(SHAPES[setup.shape])
    config.architectures = [type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"]
    config.save_pretrained(folder := setup.folder / "config")
    llm = vllm.LLM(str(folder), load_format="dummy", worker_extension_cls="serving.RandomWeights", **options)
    llm.collective_rpc("fill", args=(setup.shape,))
    return llm


def _ask(llm: Any, prompts: list[list[int]], count: int, **last_options: Any) -> Any:
    import vllm

    settings = {"temperature": 0, "max_tokens": count, "ignore_eos": True}
    params = [vllm.SamplingParams(**settings) for _ in prompts[1:]] + [vllm.SamplingParams(**settings, **last_options)]
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
    if any(len(each.outputs[0].token_ids) != count for each in results):
        raise ValueError("a request ended early")
    return results[-1]


def _check_a_decoded_step(llm: Any, setup: Setup, requests: int) -> Figures:
    """The last request is made to choose the reference's token, and then decodes it among the others."""
    *prompt, token = random_tokens(PROMPT)[0].tolist()
    company = [_new_prompt(SHORT_PROMPT) for _ in range(requests - 1)]
    given = _ask(llm, [*company, prompt], 2, allowed_token_ids=[token], logprobs=-1).outputs[0].logprobs[1]
    logprobs = torch.tensor([given[number].logprob for number in range(len(given))])
    # Log probabilities are logits less a constant.
    exact = torch.load(setup.folder / "logits.pt")["float32", PROMPT]
    return setup.check(logprobs + (exact - logprobs).mean(), PROMPT)


def through_vllm(setup: Setup, counts: list[int]) -> Figures:
    start = time.perf_counter()
    llm = _start_engine(setup)
    figures = {"start-up, s": time.perf_counter() - start}
    for count in counts:
        figures |= _check_a_decoded_step(llm, setup, count)
        seconds = _median_seconds(lambda n=count: _ask(llm, [_new_prompt(SHORT_PROMPT) for _ in range(n)], SHORT_REPLY))
        figures[f"{count} requests, tok/s"] = count * SHORT_REPLY / seconds

    text = _new_prompt(PREFIX)
    for turn in ("first", "second"):
        start = time.perf_counter()
        _ask(llm, [text], 1)
        figures[f"{turn} turn on {PREFIX:,} tokens, s"] = time.perf_counter() - start
        text += _new_prompt(64)
    llm.llm_engine.engine_core.shutdown()
    return figures


def through_generate(setup: Setup, counts: list[int]) -> Figures:
    import torchwick

    model = torchwick.load(setup.gguf, setup.dtype) if setup.quantization else torchwick.optimize(setup.model())

    def generate(count: int) -> None:
        prompts = torch.tensor([_new_prompt(SHORT_PROMPT) for _ in range(count)], device="webgpu")
        model.generate(prompts, max_new_tokens=SHORT_REPLY, do_sample=False, eos_token_id=None).cpu()

    return {f"{n} requests, tok/s": n * SHORT_REPLY / _median_seconds(lambda n=n: generate(n)) for n in counts}


async def _stream(session: Any, address: str) -> float:
    """Returns the seconds to the first token."""
    request = {"prompt": _new_prompt(LONG_PROMPT), "max_tokens": LONG_REPLY, "temperature": 0, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    start, first, last = time.perf_counter(), None, b""
    async with session.post(f"{address}/v1/completions", json=request) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first, last = first or time.perf_counter(), line
    if json.loads(last.removeprefix(b"data: ")).get("usage", {}).get("completion_tokens") != LONG_REPLY:
        raise ValueError(f"a reply ended early: {last}")
    return first - start


async def _load(address: str, clients: int) -> Figures:
    """Each client sends its next request once it has a reply."""
    import aiohttp

    # llama-server closes a connection after a stream, without saying so.
    options = {"connector": aiohttp.TCPConnector(force_close=True), "timeout": aiohttp.ClientTimeout(total=600)}
    async with aiohttp.ClientSession(raise_for_status=True, **options) as session:

        async def client(requests: int) -> list[float]:
            return [await _stream(session, address) for _ in range(requests)]

        await asyncio.gather(*(client(1) for _ in range(clients)))
        start = time.perf_counter()
        waits = await asyncio.gather(*(client(2) for _ in range(clients)))
        seconds = time.perf_counter() - start
    return {
        f"{clients} clients, tok/s": 2 * clients * LONG_REPLY / seconds,
        f"{clients} clients, first token, ms": 1000 * statistics.median(wait for each in waits for wait in each),
    }


def over_http(command: list[Any], log: Path, counts: list[int]) -> Figures:
    with healthy_server(command, log) as address:
        return {label: value for n in counts for label, value in asyncio.run(_load(address, n)).items()}


def _add_vocabulary(writer: Any, size: int) -> None:
    """Servers need a text for each token. These are ASCII, since llama-server fails a reply that is not UTF-8."""
    letters, decoder = tokenizers.pre_tokenizers.ByteLevel.alphabet(), tokenizers.decoders.ByteLevel()
    alphabet = sorted(letter for letter in letters if decoder.decode([letter]).isascii())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, "ab", *(f"w{number}" for number in range(len(alphabet) + 1, size))])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


def _in_own_process(work: Callable[..., Figures], *arguments: Any) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_without_gradients, work, *arguments).result()


def _without_gradients(work: Callable[..., Figures], *arguments: Any) -> Figures:
    with torch.no_grad():
        return work(*arguments)


def _report(title: str, peer_name: str, ours: Figures, peer: Figures) -> None:
    print(f"{title:56}{'vLLM':>10}{peer_name:>14}{'ratio':>8}")
    for label, value in ours.items():
        beside = f"{peer[label]:14.5g}{value / peer[label]:8.2f}" if label in peer else ""
        print(f"{label:56}{value:10.5g}{beside}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, help="default: bf16, or f16 over HTTP")
    parser.add_argument("--works", choices=["engine", "http"], nargs="+", default=["engine"])
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 32, 128], help="over HTTP, those up to 32")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    os.environ.update(TORCHWICK_VLLM="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

    with tempfile.TemporaryDirectory() as folder:
        shape, quantization = options.shape, options.quantization
        setup = Setup(shape, torch.bfloat16, quantization, "webgpu", Path(folder))
        title = f"{shape} {quantization or '16 bits'}"
        if quantization or "http" in options.works:
            size = SHAPES[shape].vocab_size
            write_gguf(shape, setup.dtype, quantization, setup.gguf, lambda writer: _add_vocabulary(writer, size))
        if "engine" in options.works:
            device = "cuda" if torch.cuda.is_available() else "cpu"
            _in_own_process(write_references, Setup(shape, setup.dtype, quantization, device, setup.folder), (PROMPT,))
            ours = _in_own_process(through_vllm, setup, options.requests)
            peer = {} if options.no_peer else _in_own_process(through_generate, setup, options.requests)
            _report(title, "generate()", ours, peer)
        if "http" in options.works:
            counts, log = [each for each in options.requests if each <= MOST_CLIENTS], setup.folder / "log"
            serve = [*TORCHWICK, "serve", setup.gguf]
            slots = ["-np", max(counts), "-c", max(counts) * (LONG_PROMPT + 2 * LONG_REPLY), "-fa", "on", "-ngl", 99]
            ours = over_http(serve, log, counts)
            peer = {} if options.no_peer else over_http(["llama-server", "-m", setup.gguf, *slots], log, counts)
            _report(f"{title}, over HTTP", "llama-server", ours, peer)


if __name__ == "__main__":
    main()
