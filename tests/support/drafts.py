"""Drafters, and the counts of drafts that they should have accepted."""

import copy

import pytest
import torch
from torchwick._hf import drafts

from tests.support.generation import PROMPT
from tests.support.helpers import stat


@pytest.fixture(autouse=True)
def fixed_rounds(request):
    """Otherwise the machine's speed would decide what is tested."""
    if "adapts" in request.node.name:
        yield
    else:
        with drafts.always_the_most():
            yield


def blurred(model, amount=0.03):
    """A drafter that is right about half of the time."""
    twin = copy.deepcopy(model)
    torch.manual_seed(2)
    twin.lm_head.weight.data += amount * torch.randn_like(twin.lm_head.weight)
    return twin


def expected_counts(text, guess, prompt_length=PROMPT.shape[1], count=3):
    """The drafts checked and accepted. The last rounds have only as many as fit."""
    length, checked, accepted = prompt_length + 1, 0, 0
    while (fitting := min(count, text.shape[1] - length - 1)) > 0:
        pairs = zip(guess(text[:, :length], count)[:fitting], text[0, length:].tolist(), strict=False)
        right = next((number for number, (ours, true) in enumerate(pairs) if ours != true), fitting)
        length, checked, accepted = length + right + 1, checked + fitting, accepted + right
    assert 0 < accepted < checked
    return checked, accepted


def counts():
    return stat("drafts_checked"), stat("drafts_accepted")
