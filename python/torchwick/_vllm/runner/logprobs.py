"""Log probabilities of chosen tokens and of prompts, as vLLM lays them out: ids, values and ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.model import Model
from torchwick._decoding.plans import Plans
from torchwick._decoding.scoring import ROWS_AT_ONCE
from torchwick._extension import core, native

# It has plans from the start, and is the OpenAI API's limit.
_USUAL_COUNT = 20


def joined(chunks: Sequence[list[Tensor]]) -> list[Tensor]:
    """On the host, in one readback."""
    tensors = native.download_all([tensor for chunk in chunks for tensor in chunk])
    return [torch.cat(tensors[column::3]) for column in range(3)]


class Logprobs:
    """Its results stay on the device until `joined`, so that asking for them holds up no step."""

    def __init__(self, plans: Plans, model: Model) -> None:
        self._config, self._instance, self._model = plans.config, plans.instances[0], model
        self._variables: Any = plans.variables
        # For the step that is being sampled: how many of the likeliest tokens it reports, and what it has given.
        self.count = 0
        self.chunks: list[list[Tensor]] = []
        self.sequences: list[tuple[int, int]] = []

    def _run(self, name: str, function: Callable[[Tensor], None], words: list[int], runs: bool) -> None:
        if not self._instance.has(name):
            self._instance.trace(name, function, len(words))
        if runs:
            self._instance.run(name, words)

    def _padded(self, words: list[int]) -> list[int]:
        return words + words[-1:] * (core.token_bucket(len(words)) - len(words))

    def _project(self, rows: list[int], runs: bool = True) -> None:
        def project(words: Tensor) -> None:
            self._variables.kept_logits[: len(words)] = self._model.logits(self._variables.hidden[words])

        self._run(f"project-prompt-{core.token_bucket(len(rows))}", project, self._padded(rows), runs)

    def _rate(self, tokens: list[int], count: int, runs: bool = True) -> list[Tensor]:
        """A negative token stands for a place in the sequences' rows. Counts are rounded up, to bound the plans."""
        likeliest = min(
            _USUAL_COUNT if count <= _USUAL_COUNT else 1 << (count - 1).bit_length(), self._config.vocabulary
        )
        rows = core.token_bucket(len(tokens))
        ids, ranks = (torch.empty(shape, dtype=torch.int32, device="webgpu") for shape in ((rows, 1 + likeliest), rows))
        values = torch.empty_like(ids, dtype=torch.float32)
        for name, tensor in {"@rated_ids": ids, "@rated_values": values, "@rated_ranks": ranks}.items():
            self._instance.bind(name, tensor, may_grow=True)

        def rate(words: Tensor) -> None:
            chosen = self._variables.sequences.view(-1)[(-1 - words).clamp(min=0)].clamp(min=0)
            own, every = (
                words.where(words >= 0, chosen).long()[:, None],
                self._variables.kept_logits[:rows].log_softmax(-1),
            )
            value, tops = every.gather(1, own), [some.topk(likeliest) for some in every.split(ROWS_AT_ONCE)]
            ids.copy_(torch.cat([own, torch.cat([top.indices for top in tops])], dim=1))
            values.copy_(torch.cat([value, torch.cat([top.values for top in tops])], dim=1))
            ranks.copy_((every >= value).sum(-1))

        self._run(f"rate-{rows}-{likeliest}", rate, self._padded(tokens), runs)
        return [each[: len(tokens)] for each in (ids, values, ranks)]

    def see_scores(self, choices: list[tuple[int, int]]) -> None:
        """The session's hook. Each choice is a sequence and a count of drafts."""
        width, column = self._config.sequence_width, self._config.chosen_column
        self.chunks.append(self._rate([-1 - (each * width + column + number) for each, number in choices], self.count))
        self.sequences += choices

    def of_prompt(self, first_row: int, tokens: list[int], count: int) -> list[Tensor]:
        """Of tokens that follow the hidden states from that row on."""
        chunks = []
        for first in range(0, len(tokens), self._config.projected_rows):
            some = tokens[first : first + self._config.projected_rows]
            self._project([first_row + first + number for number in range(len(some))])
            chunks.append(self._rate(some, count))
        ids, values, ranks = joined(chunks)
        return [ids[:, : count + 1], values[:, : count + 1], ranks]

    def warm_up(self) -> None:
        for rows in {core.token_bucket(count + 1) for count in range(self._config.projected_rows)}:
            self._project([0] * rows, runs=False)
            self._rate([0] * rows, 0, runs=False)
