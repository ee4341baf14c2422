"""Writes and compares GGUF files of tiny models."""

import gguf
import numpy as np
import torch

from tests.support.helpers import DEVICE, assert_same, stat

PROMPT = torch.tensor([[5, 17, 101, 42, 9, 200]])
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
ROPES = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 4096},
    "llama3": {"factor": 8.0, **LLAMA_3},
}


def compare(model, reference):
    torch.webgpu.reset_stats()
    assert_same(model(PROMPT.to(DEVICE)).logits, reference(PROMPT).logits, 1e-4)
    tokens = model.generate(PROMPT.to(DEVICE), max_new_tokens=6)
    assert tokens.tolist() == reference.generate(PROMPT, max_new_tokens=6).tolist()
    assert stat("dispatches") > 0


def add_ternary(writer):
    writer.add_tensor("extra.weight", np.zeros((2, 54), np.uint8), raw_dtype=gguf.GGMLQuantizationType.TQ1_0)
