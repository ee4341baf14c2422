"""Measures the wait from the command line to the first token, and the host memory that loading takes."""

import string
import subprocess
import sys
import time

import transformers
from fast_path import measured_load
from setups import Figures, Setup


def _seconds_to_first_token(folder: str) -> float:
    command = [sys.executable, "-c", "from torchwick._cli import main; main()", "generate", folder, "Hello"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--max-new-tokens", "8"], stdout=subprocess.PIPE) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode != 0 or not first.strip(b"\n"):
        raise RuntimeError("torchwick generate gave no token")
    return seconds


def first_token(setup: Setup) -> Figures:
    """The tokenizer has a made-up word for each token."""
    model, folder = setup.model("cpu"), setup.folder / "checkpoint"
    model.save_pretrained(folder)
    words = [*string.ascii_letters, *(f"t{number}" for number in range(model.config.vocab_size - 53))]
    transformers.Qwen2Tokenizer({word: number for number, word in enumerate(words)}, []).save_pretrained(folder)
    figures = {f"{start} start, s": _seconds_to_first_token(str(folder)) for start in ("first", "second")}
    return figures | measured_load(folder, setup.dtype)[1]
