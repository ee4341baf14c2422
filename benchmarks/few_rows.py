"""The cost of a step of several rows: of a batch, and of the tokens of one sequence that a check of drafts reads."""

from typing import Any
from unittest import mock

import torch
from fast_path import checked_decode, following, load
from models import random_tokens
from setups import PROMPT, Figures, Setup

BATCHES = (*range(1, 17), 20, 24, 32, 33, 48, 64, 65, 96, 128, 192, 256)
TOKENS = (2, 4, 8)
_CHECKED_BATCHES = (2, 4, 8, 32)
_STEPS = 24
_CHUNK = 32
# Larger batches of a hybrid's states would not fit beside its weights.
_MOST_HYBRID_ROWS = 64


def _always_drafting(model: Any) -> Any:
    """Random weights repeat nothing, so the lookup takes a match of no tokens."""
    from torchwick._extension import core

    config = core.Config
    return mock.patch.object(core, "Config", lambda **settings: config(**settings, shortest_match=0))


def checked_tokens(setup: Setup, model: Any, count: int) -> float:
    """The logit error of a round of `count` tokens, the first of which is the prompt's last."""
    from torchwick._hf import drafts, recordings

    tokens = random_tokens(PROMPT).to(setup.device)
    logits = torch.zeros(model.config.vocab_size, device=setup.device)
    keep = following(
        tokens, slice(PROMPT - 1, PROMPT), lambda own, slot: logits.copy_(own[0].where(slot[0] == PROMPT, logits))
    )
    recordings.by_model.clear()
    with keep, _always_drafting(model), drafts.always_the_most():
        model.generate(tokens[:, :-1], max_new_tokens=count + 2, prompt_lookup_num_tokens=count - 1)
    recordings.by_model.clear()
    return setup.check(logits, PROMPT)["mean logit error"]


def logit_errors(setup: Setup, model: Any) -> Figures:
    errors = [checked_decode(setup, model, PROMPT, batch)[0] for batch in _CHECKED_BATCHES]
    return {"mean logit error": max(*errors, *(checked_tokens(setup, model, count) for count in TOKENS))}


def step_times(model: Any, batches: tuple[int, ...], repeats: int = 3) -> Figures:
    from torchwick._cli.bench import decode_rate

    return {f"batch of {rows}, ms": 1000 * rows / decode_rate(model, rows, 1, _STEPS, repeats) for rows in batches}


def check_times(model: Any, repeats: int = 3) -> Figures:
    """A whole round of drafts from a lookup, with its readback."""
    from torchwick._cli.bench import round_seconds

    with _always_drafting(model):
        seconds = {n: round_seconds(model, PROMPT, _STEPS, repeats, prompt_lookup_num_tokens=n - 1) for n in TOKENS}
    return {f"check of {count}, ms": 1000 * each for count, each in seconds.items() if each}


def chunk_time(model: Any, repeats: int = 3) -> Figures:
    """More tokens of one sequence than a check takes are a prompt's chunk. This is what each further one adds."""
    from torchwick._cli.bench import prefill_rate
    from torchwick._decoding import contiguous

    with mock.patch.dict(contiguous.SETTINGS, chunk_tokens=_CHUNK):
        one, nine = (length / prefill_rate(model, 1, length, repeats) for length in (_CHUNK, 9 * _CHUNK))
    return {f"chunk of {_CHUNK}, ms": 1000 * (nine - one) / 8}


def few_rows(setup: Setup) -> Figures:
    model = load(setup)[0]
    is_hybrid = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    batches = tuple(rows for rows in BATCHES if not is_hybrid or rows <= _MOST_HYBRID_ROWS)
    return logit_errors(setup, model) | step_times(model, batches) | check_times(model) | chunk_time(model)
