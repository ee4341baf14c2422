"""Turns hidden states into tokens and log probabilities, with one readback for any number of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.plans import Plans
from torchwick._decoding.sizes import size_class, size_classes
from torchwick._extension import native
from torchwick._vllm.requests import Choice

# Bounds the logits' memory, and is the most long rows that `topk` takes without sorting them.
_MOST_ROWS = 64
# Widths that have plans from the start. The second is the OpenAI API's limit.
_USUAL_TOP_K, _USUAL_LOGPROBS = 64, 20
_EDITS_AT_ONCE = 4096
_Item = TypeVar("_Item")


def _padded_chunks(items: Sequence[_Item]) -> Iterator[list[_Item]]:
    for first in range(0, len(items), _MOST_ROWS):
        chunk = list(items[first : first + _MOST_ROWS])
        yield chunk + chunk[-1:] * (size_class(len(chunk)) - len(chunk))


def _read_back(chunks: list[list[Tensor]], count: int) -> list[Tensor]:
    tensors, width = native.download_all([tensor for chunk in chunks for tensor in chunk]), len(chunks[0])
    return [torch.cat(tensors[column::width])[:count] for column in range(width)]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="webgpu")


class Sampler:
    def __init__(self, plans: Plans, model: Any, hidden: Tensor, vocabulary: int) -> None:
        self._plans, self._model, self._hidden, self._vocabulary = plans, model, hidden, vocabulary

    def _project(self, rows: Tensor, logits: Tensor) -> None:
        logits.copy_(self._model.compute_logits(self._hidden[rows]))

    def _logits(self, rows: list[int]) -> Tensor:
        logits = _empty(len(rows), self._vocabulary)
        self._plans.run(self._project, torch.tensor(rows), logits)
        return logits

    def _best(self, scores: Tensor) -> Tensor:
        self._plans.run(scoring.take_best, scores, tokens := _empty(len(scores), 1, dtype=torch.long))
        return tokens

    def _allowed_bits(self, choice: Choice) -> np.ndarray:
        bits = np.full(-(-self._vocabulary // 32), -1, np.int32)
        if allowed := choice.request.params.allowed_token_ids:
            flags = np.zeros(32 * len(bits), bool)
            flags[allowed] = True
            bits = np.packbits(flags, bitorder="little").view("<i4")
        return bits if choice.grammar is None else bits & choice.grammar

    def _scores(self, logits: Tensor, choices: list[Choice]) -> Tensor:
        masks = any(each.grammar is not None or each.request.params.allowed_token_ids for each in choices)
        edits = [
            (row, *each.request.edits(each.drafts, self._vocabulary))
            for row, each in enumerate(choices)
            if each.request.has_edits
        ]
        if not masks and not edits:
            return logits
        self._plans.run(Tensor.copy_, scores := _empty(*logits.shape), logits)
        if masks:
            words = torch.from_numpy(np.stack([*map(self._allowed_bits, choices)]))
            self._plans.run(scoring.mask, scores, words, 1 << torch.arange(32, dtype=torch.int32))
        if edits:
            places = np.concatenate([row * self._vocabulary + tokens for row, tokens, _ in edits])
            values = np.concatenate([values for _, _, values in edits], axis=1)
            for first in range(0, len(places), _EDITS_AT_ONCE):
                piece = np.arange(first, first + _EDITS_AT_ONCE).clip(max=len(places) - 1)
                self._plans.run(scoring.edit, scores, torch.tensor(places[piece]), torch.tensor(values.take(piece, 1)))
        return scores

    def _draw(self, scores: Tensor, choices: list[Choice]) -> Tensor:
        """A draw depends only on the request's seed and the position, whatever else is in the batch."""
        reals, integers, ranked = [], [], 0
        for row, choice in enumerate(choices):
            request, params = choice.request, choice.request.params
            top_k = params.top_k if 0 < params.top_k < self._vocabulary else 0
            if top_k or params.top_p < 1:
                ranked = max(ranked, _USUAL_TOP_K if 0 < top_k <= _USUAL_TOP_K else self._vocabulary)
            position = len(request.tokens) + len(choice.drafts)
            reals.append((params.temperature, params.top_p, math.log(params.min_p) if params.min_p else -math.inf))
            integers.append((request.seed, (position - row) * self._vocabulary, top_k))
        tokens = _empty(len(scores), 1, dtype=torch.long)
        columns = (
            torch.tensor(each, dtype=dtype).T.contiguous()[:, :, None]
            for each, dtype in ((reals, torch.float32), (integers, torch.long))
        )
        self._plans.run(scoring.draw, scores, tokens, *columns, ranked=min(ranked, self._vocabulary))
        return tokens

    def _rate(self, logits: Tensor, tokens: Tensor, count: int) -> list[Tensor]:
        """Counts above the usual one are rounded up, so that requests cannot make plans without end."""
        likeliest = _USUAL_LOGPROBS if count <= _USUAL_LOGPROBS else 1 << (count - 1).bit_length()
        shape = len(logits), 1 + min(likeliest, self._vocabulary)
        outputs = [_empty(*shape, dtype=torch.int32), _empty(*shape), _empty(len(logits), dtype=torch.int32)]
        self._plans.run(scoring.rate, logits, tokens, *outputs)
        return outputs

    def choose(self, choices: list[Choice], logprobs: int | None) -> list[Tensor]:
        """A column of tokens or -1. With `logprobs`, also ids, log probabilities and ranks, as vLLM lays them out."""
        chunks = []
        for chunk in _padded_chunks(choices):
            logits = self._logits([choice.row for choice in chunk])
            scores = self._scores(logits, chunk)
            draws = any(choice.request.params.temperature > 0 for choice in chunk)
            tokens = self._draw(scores, chunk) if draws else self._best(scores)
            chunks.append([tokens] if logprobs is None else [tokens, *self._rate(logits, tokens, logprobs)])
        return _read_back(chunks, len(choices))

    def rate(self, rows: Sequence[int], tokens: list[int], logprobs: int) -> list[Tensor]:
        chunks = [
            self._rate(self._logits(some_rows), torch.tensor(some_tokens)[:, None], logprobs)
            for some_rows, some_tokens in zip(_padded_chunks(rows), _padded_chunks(tokens), strict=True)
        ]
        ids, values, ranks = _read_back(chunks, len(rows))
        return [ids[:, : logprobs + 1], values[:, : logprobs + 1], ranks]

    def best(self, rows: list[int]) -> list[int]:
        """For drafts, where any token will do if the scores are not finite."""
        chunks = [[self._best(self._logits(chunk))] for chunk in _padded_chunks(rows)]
        return _read_back(chunks, len(rows))[0].flatten().clamp(min=0).tolist()

    def warm_up(self, examples: list[Choice]) -> None:
        for size in size_classes(_MOST_ROWS):
            self.best([0] * size)
            for example in examples:
                self.choose([example] * size, 0)
