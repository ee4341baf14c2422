"""Runs `llama-bench`, built with Vulkan from the PATH, or with CUDA from the folder that LLAMA_CUDA names."""

import json
import os
import shutil
import statistics
import subprocess
from pathlib import Path

from setups import DEEP, NEW_TOKENS, PREFILL, Figures

_REPEATS = 5
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def _program(backend: str) -> str | None:
    return shutil.which("llama-bench", path=os.environ.get("LLAMA_CUDA", "") if backend == "CUDA" else None)


def backends() -> list[str]:
    """Those that are installed."""
    return [each for each in ("Vulkan", "CUDA") if _program(each)]


def rates(path: Path, *options: str, backend: str = "Vulkan") -> dict[tuple[int, int], float]:
    """By the length of the prompt, which is 0 for decoding, and by the depth."""
    if (program := _program(backend)) is None:
        raise FileNotFoundError(f"there is no llama-bench for {backend}")
    command = [program, "-m", path, "-fa", "1", "-ngl", "99", "-o", "json", *options]
    runs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    if any(backend not in run["backends"] or not run["gpu_info"] for run in runs):
        raise RuntimeError(f"llama-bench ran on {runs[0]['backends']}, without a {backend} GPU")
    return {(run["n_prompt"], run["n_depth"]): statistics.median(run["samples_ts"]) for run in runs}


def measure(path: Path, depth: int, backend: str = "Vulkan") -> Figures:
    shallow = rates(path, "-r", str(_REPEATS), "-p", f"{PREFILL},{DEEP}", "-n", str(NEW_TOKENS), backend=backend)
    deep = rates(path, "-r", str(_REPEATS), "-p", "0", "-n", str(NEW_TOKENS), "-d", str(depth), backend=backend)
    return {
        "decode, tok/s": shallow[0, 0],
        "prefill, tok/s": shallow[PREFILL, 0],
        "long prompt, tok/s": shallow[DEEP, 0],
        "deep decode, tok/s": deep[0, depth],
    }


def measure_rows(path: Path, backend: str = "Vulkan") -> Figures:
    """A prompt of so many tokens stands for a batch."""
    found = rates(path, "-r", str(_REPEATS), "-p", ",".join(map(str, _ROWS)), "-n", "0", backend=backend)
    return {f"batch of {rows}, ms": 1000 * rows / found[rows, 0] for rows in _ROWS}
