"""Times torchwick beside PyTorch's CUDA and llama.cpp on the same GPU, once its logits match CUDA's in f32."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import llama_bench
import torch
from models import SHAPES
from works import WORKS, Figures, Setup, write_references


def _run(work: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
    if setup.device == "webgpu":
        import torchwick  # noqa: F401
    with torch.no_grad():
        return work(setup, *arguments)


def in_own_process(work: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_run, work, setup, *arguments).result()


def peer_figures(work: str, cuda: Setup) -> Figures:
    if work == "fast_generate":
        return llama_bench.measure(cuda.shape, cuda.dtype, cuda.folder)
    return {} if work == "decode_plan" else in_own_process(WORKS[work], cuda)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument("--no-peer", action="store_true", help="use CUDA only for the reference logits")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line for each figure")
    options = parser.parse_args()

    multiprocessing.set_forkserver_preload(["works"])
    with tempfile.TemporaryDirectory() as folder:
        dtype = getattr(torch, options.dtype)
        ours, cuda = (Setup(options.shape, dtype, name, Path(folder)) for name in ("webgpu", "cuda"))
        in_own_process(write_references, cuda)
        print(f"{f'{options.shape} {options.dtype}':56}{'torchwick':>10}{'peer':>10}{'ratio':>8}")
        for work in options.works:
            figures = in_own_process(WORKS[work], ours)
            peer = {} if options.no_peer else peer_figures(work, cuda)
            for label, value in figures.items():
                beside = f"{peer[label]:10.5g}{value / peer[label]:8.2f}" if peer.get(label) else ""
                print(f"{f'{work}: {label}':56}{value:10.5g}{beside}", flush=True)
                line = {"shape": options.shape, "dtype": options.dtype, "work": work, "figure": label}
                if options.json:
                    print(
                        json.dumps(line | {"torchwick": value, "peer": peer.get(label)}), file=options.json, flush=True
                    )


if __name__ == "__main__":
    main()
