"""Turns hidden states into tokens, which stay on the device, and into log probabilities."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding import scoring
from torchwick._decoding.plans import Plans
from torchwick._decoding.sizes import size_class, size_classes
from torchwick._extension import native
from torchwick._vllm.models.served import Served
from torchwick._vllm.runner.edits import Edits
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.requests import Choices, Requests

# Bounds the logits' memory, and is the most long rows that `topk` takes without sorting them.
_MOST_ROWS = 64
# Widths that have plans from the start. The second is the OpenAI API's limit.
_USUAL_TOP_K, _USUAL_LOGPROBS = 64, 20


def _padded_chunks(count: int) -> Iterator[np.ndarray]:
    for first in range(0, count, _MOST_ROWS):
        yield np.minimum(np.arange(first, first + size_class(min(count - first, _MOST_ROWS))), count - 1)


def _read_back(chunks: list[list[Tensor]], count: int) -> list[Tensor]:
    tensors, width = native.download_all([tensor for chunk in chunks for tensor in chunk]), len(chunks[0])
    return [torch.cat(tensors[column::width])[:count] for column in range(width)]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="webgpu")


class Sampler:
    def __init__(self, plans: Plans, requests: Requests, latest: Latest, model: Served, hidden: Tensor) -> None:
        self._plans, self._requests, self._latest, self._model, self._hidden = plans, requests, latest, model, hidden
        self._vocabulary = requests.vocabulary
        self._logit_rows = _empty(_MOST_ROWS, self._vocabulary)

    def _project(self, rows: Tensor, logits: Tensor) -> None:
        logits.copy_(self._model.logits(self._hidden[rows]))

    def _logits(self, rows: np.ndarray) -> Tensor:
        self._plans.run(self._project, rows, logits := self._logit_rows[: len(rows)])
        return logits

    def _take_best(self, scores: Tensor, references: Tensor) -> None:
        self._latest.store(references, scoring.best_of(scores))

    def _take_drawn(self, scores: Tensor, reals: Tensor, integers: Tensor, ranked: int) -> None:
        self._latest.store(integers[3], scoring.drawn_from(scores, reals, integers, ranked))

    def _draw(self, scores: Tensor, seats: np.ndarray, positions: np.ndarray, references: np.ndarray) -> None:
        """A draw depends only on the request's seed and the position, whatever else is in the batch."""
        requests = self._requests
        reals, top_k = requests.reals.take(seats, 1), requests.top_k[seats]
        ranks = np.where(top_k > 0, top_k, (reals[1] < 1) * self._vocabulary).max()
        ranked = ranks and min(_USUAL_TOP_K if ranks <= _USUAL_TOP_K else self._vocabulary, self._vocabulary)
        offsets = (positions - np.arange(len(seats))) * self._vocabulary
        integers = np.stack([requests.seeds[seats], offsets, top_k, references])
        self._plans.on_repeat(lambda: np.add(integers[1], self._vocabulary, out=integers[1]))
        self._plans.run(self._take_drawn, scores, reals[..., None], integers[..., None], ranked=int(ranked))

    def _rate_tokens(self, logits: Tensor, tokens: Tensor, *outputs: Tensor) -> None:
        scoring.rate(logits, self._latest.resolve(tokens)[:, None], *outputs)

    def _rate(self, logits: Tensor, tokens: np.ndarray, count: int) -> list[Tensor]:
        """Counts above the usual one are rounded up, so that requests cannot make plans without end."""
        likeliest = _USUAL_LOGPROBS if count <= _USUAL_LOGPROBS else 1 << (count - 1).bit_length()
        shape = len(logits), 1 + min(likeliest, self._vocabulary)
        outputs = [_empty(*shape, dtype=torch.int32), _empty(*shape), _empty(len(logits), dtype=torch.int32)]
        self._plans.run(self._rate_tokens, logits, tokens.astype(np.int32), *outputs)
        return outputs

    def choose(self, choices: Choices, edits: Edits) -> list[Tensor]:
        """Leaves a token or -1 for each. If asked for: ids, log probabilities and ranks, as vLLM lays them out."""
        logprobs, chunks = int(self._requests.logprobs[choices.seats].max()), []
        references = self._latest.choice(choices.seats, choices.numbers)
        for some in _padded_chunks(len(references)):
            logits, seats = self._logits(choices.rows[some]), choices.seats[some]
            scores = edits.scores(logits, choices, some)
            if self._requests.reals[0, seats].any():
                self._draw(scores, seats, choices.positions[some], references[some])
            else:
                self._plans.run(self._take_best, scores, references[some])
            if logprobs >= 0:
                chunks.append(self._rate(logits, references[some], logprobs))
        return _read_back(chunks, len(references)) if chunks else []

    def rate(self, rows: np.ndarray, tokens: np.ndarray, logprobs: int) -> list[Tensor]:
        chunks = [self._rate(self._logits(rows[some]), tokens[some], logprobs) for some in _padded_chunks(len(rows))]
        ids, values, ranks = _read_back(chunks, len(rows))
        return [ids[:, : logprobs + 1], values[:, : logprobs + 1], ranks]

    def take_best(self, rows: np.ndarray, references: np.ndarray) -> None:
        for some in _padded_chunks(len(rows)):
            self._plans.run(self._take_best, self._logits(rows[some]), references[some])

    def warm_up(self, edits: Edits | None) -> None:
        """Without `edits`, only for `take_best`."""
        for size in size_classes(_MOST_ROWS):
            zeros = functools.partial(np.zeros, dtype=np.int64)
            self.take_best(zeros(size), zeros(size))
            if edits is None:
                continue
            edits.warm_up(logits := self._logit_rows[:size])
            for ranked in {0, min(_USUAL_TOP_K, self._vocabulary), self._vocabulary}:
                settings = np.zeros((3, size, 1), np.float32), zeros((4, size, 1))
                self._plans.run(self._take_drawn, logits, *settings, ranked=ranked)
            self._rate(logits, zeros(size), 0)
