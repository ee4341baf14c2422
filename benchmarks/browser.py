"""Exports a model with random weights, checks its logits in Chromium, and times it beside `generate()` and wllama."""

import argparse
import itertools
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchwick
import visits
import wllama
from chromium import Server, browser_context
from models import SHAPES, random_tokens
from setups import NEW_TOKENS, PREFILL, PROMPT, Figures, Setup
from torchwick._cli.bench import decode_rate
from torchwick._export import tokenizing
from torchwick._web import web_folder
from vocabulary import tokenizer_of_size

# The runtime gives out no logits, so this finds their buffer by its label.
_KEEP_LOGITS = """{
  const { createBuffer } = GPUDevice.prototype;
  GPUDevice.prototype.createBuffer = function (asked) {
    const buffer = createBuffer.call(this, asked);
    if (asked.label === "@logits") window.logits = { buffer, device: this };
    return buffer;
  };
}"""

_READ_LOGITS = """async (count) => {
  const { buffer, device } = logits;
  const staging = device.createBuffer({ size: 4 * count, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, staging, 0, 4 * count);
  device.queue.submit([encoder.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  return JSON.stringify([...new Float32Array(staging.getMappedRange())]);
}"""

_LOAD = """async () => void (window.model = await (await import("./site/torchwick.js")).load("site"))"""

_GENERATE = """async ([prompt, options]) => {
  const [tokens, times] = [[], [performance.now()]];
  for await (const { token } of model.generate(prompt, options)) tokens.push(token), times.push(performance.now());
  return { tokens, first: (times[1] - times[0]) / 1000, rest: (times.at(-1) - times[1]) / 1000 };
}"""


def _generate(page: Any, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
    reply = page.evaluate(_GENERATE, [prompt, {"maxNewTokens": count, **options}])
    if len(reply["tokens"]) != count:
        raise ValueError("the random model chose its end token")
    return reply


def _checked_error(page: Any, reference: Setup, length: int, count: int) -> float:
    """Of the logits of a reply's last step, which depend on the prompt's chunks and on every step before."""
    prompt = random_tokens(length)[0].tolist()
    *earlier, last = _generate(page, prompt, count)["tokens"]
    logits = torch.tensor(json.loads(page.evaluate(_READ_LOGITS, SHAPES[reference.shape].vocab_size)))
    if logits[last] != logits.max():
        raise ValueError("the page's greedy token does not have the best logit")
    tokens = torch.tensor([prompt + earlier], device=reference.device)
    expected = {
        (dtype, length): reference.reference(dtype)(tokens, logits_to_keep=1, use_cache=False)
        .logits[0, 0]
        .float()
        .cpu()
        for dtype in ("float32", "bfloat16")
    }
    torch.save(expected, reference.folder / "logits.pt")
    return reference.check(logits, length)["mean logit error"]


def _rates(page: Any, options: argparse.Namespace) -> Figures:
    prompt, count = random_tokens(options.prefill)[0].tolist(), options.new_tokens

    def decode(**sampling: Any) -> float:
        # The first run warms the GPU up.
        runs = [_generate(page, prompt[:PROMPT], count + 1, **sampling) for _ in range(options.repeats + 1)]
        return count / statistics.median(run["rest"] for run in runs[1:])

    # Each starts with another token, so that nothing is kept.
    reads = [_generate(page, [first, *prompt], 1)["first"] for first in range(options.repeats)]
    return {
        "decode, tok/s": decode(),
        "decode with sampling, tok/s": decode(temperature=0.7, topK=20, topP=0.8, seed=0),
        "prefill, tok/s": len(prompt) / statistics.median(reads),
    }


def _measure_page(server: Server, reference: Setup, options: argparse.Namespace) -> Iterator[Figures]:
    profile = reference.folder / "profile"
    yield from visits.measure(server, profile, options)
    with browser_context(profile, options.gpu, options.chromium) as context:
        page = context.new_page()
        page.add_init_script(_KEEP_LOGITS)
        page.goto(server.url)
        page.evaluate(_LOAD)
        works = (PROMPT, options.new_tokens), (options.prefill + 1, 4)
        yield {"mean logit error": max(_checked_error(page, reference, *work) for work in works)}
        yield _rates(page, options)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--gpu", action="store_true", help="give Chromium the flags for a GPU without a display")
    parser.add_argument("--chromium", metavar="FILE", help="default: chromium on the PATH")
    parser.add_argument(
        "--node-modules",
        type=Path,
        default=web_folder() / "node_modules",
        metavar="FOLDER",
        help="with the dependencies of web/package.json, and @wllama/wllama for the peer; default: %(default)s",
    )
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--no-native", action="store_true")
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS, metavar="N", help="default: %(default)s")
    parser.add_argument("--prefill", type=int, default=PREFILL, metavar="N", help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line for each figure")
    options = parser.parse_args()
    for package in ["@huggingface/tokenizers", *([] if options.no_peer else ["@wllama/wllama"])]:
        if not (options.node_modules / package).is_dir():
            parser.error(f"{options.node_modules} lacks {package}; install it with npm")
    return options


def _measure(folder: Path, options: argparse.Namespace) -> Iterator[Figures]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    reference = Setup(options.shape, getattr(torch, options.dtype), None, device, folder)
    model, tokenizer = reference.model("cpu"), tokenizer_of_size(SHAPES[options.shape].vocab_size)
    # A machine for benchmarks may reach no registry.
    with mock.patch.object(
        tokenizing, "_install_libraries", lambda site: tokenizing.copy_libraries(options.node_modules, site)
    ):
        torchwick.export(model, folder / "site", tokenizer=tokenizer)
    with Server(folder) as server:
        yield from _measure_page(server, reference, options)
        if not options.no_native:
            rate = decode_rate(torchwick.optimize(model), 1, PROMPT, options.new_tokens, options.repeats)
            yield {"native decode, tok/s": rate}
        if not options.no_peer:
            # llama.cpp's 16-bit type is f16.
            torchwick.save_gguf(
                model.half() if options.dtype == "bfloat16" else model, reference.gguf, tokenizer=tokenizer
            )
            yield wllama.measure(server, reference.gguf, options)


def main() -> None:
    options = _parse()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for label, value in itertools.chain.from_iterable(map(dict.items, _measure(Path(folder), options))):
            print(f"{label:60}{value:10.5g}", flush=True)
            if options.json:
                line = {"shape": options.shape, "dtype": options.dtype, "figure": label, "value": value}
                print(json.dumps(line), file=options.json, flush=True)


if __name__ == "__main__":
    main()
