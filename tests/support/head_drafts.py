"""Compares the drafts of an MTP head with the CPU's."""

import pytest
import torch
from torchwick._decoding.generation import Generation
from torchwick._decoding.variables import TOKENS

from tests.support.drafts import counts, expected_counts
from tests.support.generation import PROMPT, generate
from tests.support.mtp_heads import (
    drafts_after,
)

THREE_DRAFTS = {"use_mtp": True, "num_assistant_tokens": 3, "attention_mask": None}


def compare(model, reference, head, prompt=PROMPT, count=40, **options):
    """Counts show only the right drafts, so the last round's are compared one by one."""
    text = generate(reference, prompt, attention_mask=None, max_new_tokens=count)
    asked, calls, run = [], [], Generation.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generation, "run", lambda *given: calls.append(given[0]) or run(*given))
        torch.webgpu.reset_stats()
        assert generate(model, prompt, max_new_tokens=count, **THREE_DRAFTS, **options).tolist() == text.tolist()

    def guess(start, count):
        asked.append(drafts_after(reference, head, start, count))
        return asked[-1]

    assert counts() == expected_counts(text, guess, prompt.shape[1])
    # The last drafts may have been made for a round that never came.
    last = calls[0]._variables.sequences[0, TOKENS + 1 : TOKENS + 4].tolist()
    assert last in [asked[-1], *(guess(text[:, :end], 3) for end in (-1, text.shape[1]))]
    return text
