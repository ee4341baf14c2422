"""Prompts, and generate() on the device beside the CPU."""

import copy

import torch
import torchwick

from tests.support.helpers import assert_same, stat, tiny_model

PROMPT = torch.tensor([[8, 3, 77, 21, 200, 6, 54]])
PADDED = torch.tensor([[0, 0, 0, 5, 17, 101, 42], [8, 3, 77, 21, 200, 6, 54], [0, 9, 9, 13, 150, 2, 31]])


def pair(family, **overrides):
    reference = tiny_model(family, **overrides)
    return reference, torchwick.optimize(copy.deepcopy(reference))


def generate(model, prompt=PROMPT, **options):
    prompt = prompt.to(model.device)
    return model.generate(prompt, **{"attention_mask": (prompt != 0).long(), "max_new_tokens": 12} | options)


def compare(models, prompt=PROMPT, **options):
    """Proves the fast path by its dispatches: transformers' loop takes over 50 a layer."""
    expected = generate(models[0], prompt, **options)
    torch.webgpu.reset_stats()
    assert generate(models[1], prompt, **options).tolist() == expected.tolist()
    assert 0 < stat("dispatches") < 50 * (expected.shape[1] - prompt.shape[1] + 1 + prompt.numel() // 512)
    return expected[:, prompt.shape[1] :]


def assert_same_cache(actual, expected):
    assert actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        assert_same([ours.keys, ours.values], [theirs.keys, theirs.values], 1e-4)


def assert_near_the_best(tokens, exact):
    logits = exact(tokens[:, :-1]).logits[0, PROMPT.shape[1] - 1 :]
    assert (logits.amax(1) - logits.gather(1, tokens[0, PROMPT.shape[1] :, None])[:, 0]).max() < 0.1


class Collector:
    def __init__(self, on_token=lambda count: None):
        self.tokens, self.ended, self._on_token = [], False, on_token

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self._on_token(len(self.tokens))

    def end(self):
        self.ended = True
