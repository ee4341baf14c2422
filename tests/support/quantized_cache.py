"""Compares generate() with an 8-bit KV cache to the CPU with one that `gguf` rounds."""

import copy

import gguf
import torch
import torchwick
import transformers
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.generation import PROMPT, generate
from tests.support.helpers import stat

Q8_0 = gguf.GGMLQuantizationType.Q8_0
SIZES = {"head_dim": 32, "tie_word_embeddings": False}
KEEPING = {"return_dict_in_generate": True}


def rounded(tensor):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.float().contiguous().numpy(), Q8_0), Q8_0))


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(rounded(keys), rounded(values), *args, **kwargs)


def expected_of(reference, prompt=PROMPT, **options):
    return generate(reference, prompt, **{CACHE_ARGUMENT: RoundingCache(config=reference.config)} | KEEPING | options)


def optimized(reference):
    return torchwick.optimize(copy.deepcopy(reference), cache_dtype="q8_0")


def assert_same_keys(actual, expected):
    """A value on the edge between two levels may fall either way, and later ones then differ a little."""
    assert actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        for name in ("keys", "values") if getattr(theirs, "keys", None) is not None else ():
            error = (getattr(ours, name).cpu() - getattr(theirs, name)).abs() / getattr(theirs, name).abs().max()
            assert error.max() < 0.02
            assert error.median() < 2e-4


def compare(reference, model, prompt=PROMPT, switches=None, **options):
    expected = expected_of(reference, prompt, **options)
    torch.webgpu.reset_stats()
    actual = generate(model, prompt, **KEEPING | options | (switches or {}))
    assert stat("dispatches") > 0
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same_keys(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])
    return actual
