"""What the runner knows of a request, and what its sampling parameters make of the next token's scores."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Finite, so that a ban gives way when a grammar allows nothing else.
_BAN = -1e30


@dataclass
class Request:
    params: Any
    tokens: list[int]
    prompt_length: int
    blocks: list[int]
    computed: int
    seed: int
    # What the chunks of the prompt have yielded so far.
    prompt_logprobs: list[Any] = field(default_factory=list)

    @functools.cached_property
    def _prompt_tokens(self) -> np.ndarray:
        return np.unique(np.array(self.tokens[: self.prompt_length], np.int64))

    @functools.cached_property
    def has_edits(self) -> bool:
        params = self.params
        penalises = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        return bool(penalises or params.logit_bias or params.min_tokens or params.bad_words_token_ids)

    def _banned(self, output: list[int]) -> list[int]:
        banned = list(self.params.all_stop_token_ids) if len(output) < self.params.min_tokens else []
        for *start, last in self.params.bad_words_token_ids or ():
            if not start or output[-len(start) :] == start:
                banned.append(last)
        return banned

    def edits(self, drafts: list[int], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
        """Distinct tokens, and for each: a bias, then a repetition penalty, and then another bias."""
        params, output = self.params, self.tokens[self.prompt_length :] + drafts
        said, counts = np.unique(np.array(output, np.int64), return_counts=True)
        seen = np.concatenate([said, self._prompt_tokens]) if params.repetition_penalty != 1 else said
        biases = params.logit_bias or {}
        biased, banned = np.array(list(biases), np.int64), np.array(self._banned(output), np.int64)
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


@dataclass
class Choice:
    """One token to choose, from the hidden state in `row`, as if `drafts` followed the request's tokens."""

    request: Request
    row: int
    drafts: list[int]
    # A bit for each token that the grammar allows.
    grammar: np.ndarray | None = None
