"""Runs `llama-bench`, from the PATH and built with Vulkan."""

import json
import statistics
import subprocess
from pathlib import Path

from setups import NEW_TOKENS, PREFILL, Figures


def figures_of(report: str, depth: int) -> Figures:
    rates = {}
    for run in json.loads(report):
        if "Vulkan" not in run["backends"] or not run["gpu_info"]:
            raise RuntimeError(f"llama-bench ran on {run['backends']}, without a Vulkan GPU")
        rates[run["n_gen"] > 0, run["n_depth"]] = statistics.median(run["samples_ts"])
    return {
        "decode, tok/s": rates[True, 0],
        "prefill, tok/s": rates[False, 0],
        "deep decode, tok/s": rates[True, depth],
    }


def measure(path: Path, depth: int) -> Figures:
    sizes = ["-p", str(PREFILL), "-n", str(NEW_TOKENS), "-d", f"0,{depth}"]
    command = ["llama-bench", "-m", path, "-fa", "1", "-ngl", "99", "-r", "9", "-o", "json", *sizes]
    return figures_of(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout, depth)
