"""Runs llama.cpp's own tools."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests
import tokenizers
import torch
import torchwick
import transformers

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")

# scripts/fetch_llama_cpp.sh puts it here. It is newer than the tools on the PATH may be.
SOURCE = Path(__file__).parents[2] / "build" / "llama.cpp-source"
needs_llama_cpps_source = pytest.mark.skipif(not SOURCE.is_dir(), reason="llama.cpp's source is not in build/")

TEXT = Path(__file__).parents[2] / "LICENSE"
CONTEXT = 128


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def llama_cpp_perplexity(path, *flags):
    """It logs from another thread, and may exit before the last lines are out."""
    command = "llama-perplexity", "-m", path, "-f", TEXT, "-c", CONTEXT, "--chunks", 2, "--device", "none", *flags
    reports = (run(*command) for _ in range(10))
    return float(next(filter(None, (re.search(r"PPL = ([\d.]+)", each.stdout + each.stderr) for each in reports)))[1])


def perplexity(model, path):
    chunks = torch.tensor(torchwick.load_tokenizer(path).encode(TEXT.read_text())[: 2 * CONTEXT]).view(2, -1)
    # llama.cpp scores the second half of each chunk.
    with torch.no_grad():
        logits = model(chunks[:, :-1].to(model.device), logits_to_keep=CONTEXT // 2 - 1).logits.cpu()
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), chunks[:, CONTEXT // 2 + 1 :]).exp().item()


def llama_cpp_tokens(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable").stdout)


@contextlib.contextmanager
def llama_server(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = map(str, ["llama-server", "--host", "127.0.0.1", "--port", port, "--device", "none", *flags])
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"http://127.0.0.1:{port}/health").ok:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def small_tokenizer(size=512, texts=None, words=None, marks=()):
    """It is trained on `words`, which GPT-2's splitting gives unless others are named."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = words or tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=["<|endoftext|>", *marks], **options)
    backend.train_from_iterator(texts or [TEXT.read_text()], trainer)
    roles = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages }}", **roles)
