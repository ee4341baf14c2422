"""Runs llama.cpp's own tools."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import torchwick
import transformers

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")

TEXT = Path(__file__).parents[1] / "LICENSE"
CONTEXT = 128


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def llama_cpp_perplexity(path, *flags):
    report = run("llama-perplexity", "-m", path, "-f", TEXT, "-c", CONTEXT, "--chunks", 2, "--device", "none", *flags)
    return float(re.search(r"PPL = ([\d.]+)", report.stdout + report.stderr)[1])


def perplexity(model, path):
    chunks = torch.tensor(torchwick.load_tokenizer(path).encode(TEXT.read_text())[: 2 * CONTEXT]).view(2, -1)
    # llama.cpp scores the second half of each chunk.
    with torch.no_grad():
        logits = model(chunks[:, :-1].to(model.device), logits_to_keep=CONTEXT // 2 - 1).logits.cpu()
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), chunks[:, CONTEXT // 2 + 1 :]).exp().item()


def llama_cpp_tokens(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable").stdout)


def small_tokenizer(size=512, texts=None, words=None):
    """It is trained on `words`, which GPT-2's splitting gives unless others are named."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = words or tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=["<|endoftext|>"], **options)
    backend.train_from_iterator(texts or [TEXT.read_text()], trainer)
    roles = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages }}", **roles)
