"""Compares models with recurrent state, and that state, to the CPU."""

import copy

import torch
import torchwick

from tests.support.families import text_model
from tests.support.generation import PROMPT, generate
from tests.support.helpers import assert_same, stat


def pair(name, **overrides):
    reference = text_model(name, **overrides)
    model = torchwick.optimize(copy.deepcopy(reference))
    # Older versions of transformers lose Phi's whole text when they drop its cache.
    reference.generation_config.use_cache = name != "phi-3"
    return reference, model


def compare(models, prompt=PROMPT, **options):
    """A slow loop or a CPU fallback would be an error."""
    expected = generate(models[0], prompt, **options)
    torch.webgpu.reset_stats()
    assert generate(models[1], prompt, **options).tolist() == expected.tolist()
    assert stat("dispatches") > 0
    return expected[:, prompt.shape[1] :]


def states_of(cache):
    layers = [vars(layer) for layer in cache.layers]
    keys = [layer[name] for layer in layers for name in ("keys", "values") if name in layer]
    others = [
        each for layer in layers for kind in ("conv", "recurrent") for each in layer.get(f"{kind}_states", {}).values()
    ]
    return [each for each in keys + others if each is not None]


def assert_same_state(actual, expected):
    assert int(actual.get_seq_length()) == int(expected.get_seq_length())
    assert_same(states_of(actual), states_of(expected), 2e-4)
