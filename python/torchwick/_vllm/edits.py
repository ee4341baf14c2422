"""What a request's penalties, biases and bans make of the next token's scores."""

from typing import Any

import numpy as np

# Finite, so that a ban gives way when a grammar allows nothing else.
_BAN = -1e30


def _banned(params: Any, output: np.ndarray) -> list[int]:
    banned = list(params.all_stop_token_ids) if len(output) < params.min_tokens else []
    for *start, last in params.bad_words_token_ids or ():
        if not start or output[-len(start) :].tolist() == start:
            banned.append(last)
    return banned


def edits_after(text: np.ndarray, request: Any, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Distinct tokens, and for each: a bias, then a repetition penalty, and then another bias."""
    params, output = request.sampling_params, text[request.prompt_len :]
    said, counts = np.unique(output, return_counts=True)
    seen = np.unique(text) if params.repetition_penalty != 1 else said
    biases = params.logit_bias or {}
    biased, banned = np.array(list(biases), np.int64), np.array(_banned(params, output), np.int64)
    # A tokenizer may have an end token or a word that the model lacks, and so never chooses.
    banned = banned[banned < vocabulary]
    tokens = np.unique(np.concatenate([seen, biased, banned]))

    values = np.zeros((3, len(tokens)), np.float32)
    values[0, tokens.searchsorted(biased)] = list(biases.values())
    values[1] = 1
    values[1, tokens.searchsorted(seen)] = np.clip(params.repetition_penalty, 1e-20, 1e20)
    values[2, tokens.searchsorted(said)] = -params.frequency_penalty * counts - params.presence_penalty
    values[2, tokens.searchsorted(banned)] = _BAN
    return tokens, values
