"""Times the wait from the command line to the first token, and until a server is healthy, beside llama.cpp."""

import argparse
import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf_files
import psutil
import torch
from models import QUANTIZATIONS, SHAPES, random_model, write_gguf
from servers import TORCHWICK, healthy_server
from setups import Figures
from vocabulary import tokenizer_of_size

_PROMPT, _NEW_TOKENS = "Why is the sky blue?", 64


def write_files(shape: str, quantization: str | None, folder: Path) -> tuple[Path, Path]:
    """Our model and llama.cpp's. Without a quantisation, ours is a folder of safetensors."""
    tokenizer, file = tokenizer_of_size(SHAPES[shape].vocab_size), folder / "model.gguf"
    add = functools.partial(gguf_files.add_byte_level_tokenizer, tokenizer=tokenizer, splitting="qwen2")
    write_gguf(shape, torch.bfloat16, quantization, file, add)
    if quantization:
        return file, file
    for each in (random_model(shape, torch.bfloat16, "cpu"), tokenizer):
        each.save_pretrained(folder / "checkpoint")
    return folder / "checkpoint", file


def our_command(model: Path) -> list[Any]:
    return [*TORCHWICK, "generate", model, _PROMPT, "--temperature", 0, "--max-new-tokens", _NEW_TOKENS]


def peer_command(file: Path) -> list[Any]:
    settings = ["-ngl", 99, "-fa", "on", "-c", 4096, "--no-warmup", "--temp", 0, "-no-cnv", "--no-display-prompt"]
    return ["llama-completion", "-m", file, "-p", _PROMPT, "-n", _NEW_TOKENS, *settings]


def first_token(command: list[Any]) -> tuple[Figures, bytes]:
    """With the whole reply."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as process:
            first = process.stdout.read(1)
            seconds, memory = time.perf_counter() - start, process.memory_info()
            reply = first + process.stdout.read()
        if process.returncode != 0 or not reply.strip():
            log.seek(0)
            raise RuntimeError(f"{command} gave no token: {log.read()[-4000:].decode(errors='replace')}")
    return {"first token, s": seconds, "host MiB, mapped pages aside": (memory.rss - memory.shared) / 2**20}, reply


def until_healthy(command: list[Any], log: Path) -> Figures:
    start = time.perf_counter()
    with healthy_server(command, log):
        return {"healthy, s": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, help="default: safetensors in bf16, beside f16")
    parser.add_argument("--serve", action="store_true", help="time the servers too")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, replies = Path(name), set()
        os.environ["TORCHWICK_PLAN_CACHE"] = str(folder / "plans")
        model, file = write_files(options.shape, options.quantization, folder)
        for start in ("first", "second", "third"):
            ours, reply = first_token(our_command(model))
            peer = first_token(peer_command(file))[0]
            replies.add(reply)
            if options.serve:
                ours |= until_healthy([*TORCHWICK, "serve", model], folder / "log")
                peer |= until_healthy(["llama-server", "-m", file, "-ngl", 99], folder / "log")
            for label, value in ours.items():
                print(f"{f'{start} start: {label}':56}{value:10.4g}{peer[label]:10.4g}", flush=True)
        if len(replies) > 1:
            raise ValueError("a warm start gave other tokens than the first")


if __name__ == "__main__":
    main()
