"""Times torchwick beside PyTorch's CUDA and llama.cpp on the same GPU, once its logits match CUDA's in f32."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import llama_bench
import torch
from after_cache import write_cache_references
from models import QUANTIZATIONS, SHAPES, is_mixture, with_layers, write_gguf
from setups import DEEP, Figures, Setup, write_references
from torchwick._extension import core
from works import WORKS, eager_decode

LIBRARY = core.library_choice()[0]
GENERATING = {"fast_generate", "decode_after_cache", "few_rows"}


def _run(work: Callable[..., Any], setup: Setup, config: Any, *arguments: Any) -> Any:
    # A new process does not know a shape that was cut.
    SHAPES[setup.shape] = config
    if setup.device == "webgpu":
        import torchwick  # noqa: F401
    with torch.no_grad():
        return work(setup, *arguments)


def in_own_process(work: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_run, work, setup, SHAPES[setup.shape], *arguments).result()


def has_llama_peer(setup: Setup) -> bool:
    return setup.quantization is not None or not is_mixture(setup.shape)


def peer_figures(work: str, cuda: Setup, backends: list[str]) -> dict[str, Figures]:
    """By the peer's name."""
    if work in GENERATING and has_llama_peer(cuda):
        depth = DEEP if work == "fast_generate" else cuda.depth
        measure = llama_bench.measure_rows if work == "few_rows" else partial(llama_bench.measure, depth=depth)
        return {f"llama.cpp {each}": measure(cuda.gguf, backend=each) for each in backends}
    if work in ("few_rows", "decode_plan"):
        return {}
    return {"PyTorch CUDA": in_own_process(eager_decode if work in GENERATING else WORKS[work], cuda)}


def ratio(label: str, ours: float, peer: float) -> float:
    """Above 1 where ours is better."""
    return ours / peer if label.endswith("/s") else peer / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, help="of the weights, for fast_generate")
    parser.add_argument("--depth", type=int, default=Setup.depth, help="for decode_after_cache; default: %(default)s")
    parser.add_argument("--max-memory", metavar="SIZE", help="for our weights, such as 8GiB; the peer has no limit")
    parser.add_argument("--cache-dtype", choices=["q8_0"], help="for our keys and values; the peer keeps 16 bits")
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument(
        "--llama", choices=["Vulkan", "CUDA"], nargs="+", default=llama_bench.backends(), help="default: %(default)s"
    )
    parser.add_argument("--no-peer", action="store_true", help="use CUDA only for the reference logits")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line for each figure")
    options = parser.parse_args()
    for name in ("quantization", "max_memory", "cache_dtype"):
        if getattr(options, name) and not set(options.works) <= GENERATING:
            parser.error(f"--{name.replace('_', '-')} needs --works among {', '.join(sorted(GENERATING))}")

    options.shape = with_layers(options.shape, options.layers)
    multiprocessing.set_forkserver_preload(["works"])
    with tempfile.TemporaryDirectory() as folder:
        dtype = getattr(torch, options.dtype)
        settings = Path(folder), options.depth, options.max_memory, options.cache_dtype
        ours, cuda = (Setup(options.shape, dtype, options.quantization, name, *settings) for name in ("webgpu", "cuda"))
        has_peer = has_llama_peer(ours) and not options.no_peer
        needs_file = GENERATING & set(options.works) and (options.quantization or has_peer)
        with ThreadPoolExecutor(1) as pool:
            writing = needs_file and pool.submit(write_gguf, options.shape, dtype, options.quantization, ours.gguf)
            for label, value in in_own_process(write_references, cuda).items():
                print(f"{label}: {value:.2f}")
            if "decode_after_cache" in options.works:
                in_own_process(write_cache_references, cuda)
            if writing:
                writing.result()
        weights = options.quantization or options.dtype
        print(f"{f'{options.shape} {weights}':56}{'torchwick':>10}")
        for work in options.works:
            figures = in_own_process(WORKS[work], ours)
            peers = {} if options.no_peer else peer_figures(work, cuda, options.llama)
            for label, value in figures.items():
                others = {name: own[label] for name, own in peers.items() if own.get(label) and value}
                beside = "".join(
                    f"{each:10.5g} {name} ({ratio(label, value, each):.2f}x)" for name, each in others.items()
                )
                print(f"{f'{work}: {label}':56}{value:10.5g}{beside}", flush=True)
                line = {"shape": options.shape, "dtype": weights, "library": LIBRARY, "work": work, "figure": label}
                line |= {name: setting for name, setting in ours.load_options.items() if setting}
                if options.json:
                    print(json.dumps(line | {"torchwick": value, "peers": others}), file=options.json, flush=True)


if __name__ == "__main__":
    main()
