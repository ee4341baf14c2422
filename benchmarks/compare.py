"""Times torchwick beside PyTorch's CUDA on the same GPU, once its logits match CUDA's in f32."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from models import SHAPES
from works import PROMPT, WITHOUT_PEER, WORKS, Setup, write_references


def _run(work: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
    if setup.device == "webgpu":
        import torchwick  # noqa: F401
    with torch.no_grad():
        return work(setup, *arguments)


def in_own_process(work: Callable[..., Any], setup: Setup, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_run, work, setup, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--works", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument("--no-peer", action="store_true", help="use CUDA only for the reference logits")
    options = parser.parse_args()

    multiprocessing.set_forkserver_preload(["works"])
    with tempfile.TemporaryDirectory() as folder:
        ours, cuda = (
            Setup(options.shape, getattr(torch, options.dtype), name, Path(folder)) for name in ("webgpu", "cuda")
        )
        in_own_process(write_references, cuda, [PROMPT])
        print(f"{f'{options.shape} {options.dtype}':52}{'webgpu':>10}{'CUDA':>10}{'ratio':>8}")
        for name in options.works:
            figures = in_own_process(WORKS[name], ours)
            peer = {} if options.no_peer or name in WITHOUT_PEER else in_own_process(WORKS[name], cuda)
            for label, value in figures.items():
                beside = f"{peer[label]:10.4g}{value / peer[label]:8.2f}" if peer.get(label) else ""
                print(f"{f'{name}: {label}':52}{value:10.4g}{beside}", flush=True)


if __name__ == "__main__":
    main()
