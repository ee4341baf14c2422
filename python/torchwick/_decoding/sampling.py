"""The sampler's plans, in the order in which a step runs them. Each method is named after its kind of plan."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding import scoring, timestamps
from torchwick._decoding.model import Model
from torchwick._decoding.variables import ACCEPTED, LENGTH, TOKENS, choice_rows, decode_rows, own_rows
from torchwick._extension import core

_LARGEST_TALLY = torch.iinfo(torch.int16).max


def is_readable(tokens: Tensor, rows: SimpleNamespace, end_tokens: Tensor | None) -> Tensor:
    """Which of each row's latest token and drafts are to be read. None is, from where all replies have ended."""
    columns = torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device)
    is_given: Tensor = columns < rows.count
    if end_tokens is None:
        return is_given
    is_over = ((tokens[..., None] == end_tokens) | (rows.forced[..., None] >= 0)).any(-1).all(0)
    first_over = columns.where(is_over, len(columns))
    return is_given & (columns < (first_over.amin() if len(columns) > 1 else first_over))


class Sampler:
    """With several ranks, `agree` gives all of them the first one's tokens, since adapters may round differently."""

    def __init__(
        self, config: core.Config, variables: Any, model: Model, agree: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._config, self._variables, self._model, self._agree = config, variables, model, agree

    def _own(self, rows: SimpleNamespace) -> Tensor:
        own: Tensor = self._variables.sequences[rows.sequence[:, 0]]
        return own

    def _chosen(self, own: Tensor, width: int) -> Tensor:
        return own.narrow(1, self._config.chosen_column, width)

    def project(self, key: core.PlanKey, words: Tensor) -> None:
        hidden = self._variables.hidden[choice_rows(words, key.rows).row[:, 0]]
        self._variables.logits[: key.rows] = self._model.logits(hidden)

    def keep_logits(self, key: core.PlanKey, words: Tensor) -> None:
        self._variables.kept_logits[: key.rows] = self._variables.logits[: key.rows]

    def bias(self, key: core.PlanKey, words: Tensor) -> None:
        scores, places, values = self._variables.logits.view(-1), words[::2].long(), words.view(torch.float32)[1::2]
        scores.index_copy_(0, places, scores[places] + values)

    def penalize(self, key: core.PlanKey, words: Tensor) -> None:
        """Drafts may be wrong, so they are not tallied, but compared one by one."""
        rows, scores = choice_rows(words, key.rows), self._variables.logits[: key.rows]
        tallies = self._variables.tallies[rows.sequence[:, 0], : scores.shape[1]].int()
        tokens, own = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device), self._own(rows)
        said = (tallies - 1).clamp(min=0)
        for number in range(self._config.most_drafts):
            said = said + ((own[:, TOKENS + 1 + number, None] == tokens) & (rows.number > number))
        repeated = scoring.penalized(scores, tallies + said > 0, rows.repetition)
        scores.copy_(repeated - rows.frequency * said - rows.presence * (said > 0))

    def mask(self, key: core.PlanKey, words: Tensor) -> None:
        scores = self._variables.logits[: key.rows]
        scores.copy_(scoring.masked(scores, words.view(key.rows, -1)))

    def choose(self, key: core.PlanKey, words: Tensor) -> None:
        rows, scores, draw = choice_rows(words, key.rows), self._variables.logits[: key.rows], None
        if key.draws:
            rows.counter = rows.counter + (self._own(rows)[:, LENGTH, None] + 1 + rows.number) * rows.stride
            draw = scoring.Draw(*(getattr(rows, name) for name in scoring.Draw._fields))
        if (records := self._variables.timestamps) is not None:
            scores.copy_(timestamps.constrained(scores, records))
        chosen, kept = scoring.choose(scores, key.reach, draw)
        tokens = chosen.int()
        if records is not None:
            timestamps.note(records, tokens)
        if key.keeps_scores:
            scores.copy_(kept)
        places = rows.sequence.long() * self._config.sequence_width + rows.column
        agreed = self._agree(tokens) if self._agree else tokens
        self._variables.sequences.view(-1).index_copy_(0, places[:, 0], agreed[:, 0])

    def accept(self, key: core.PlanKey, words: Tensor) -> None:
        """A draft counts while it equals the model's own choice. Noise is keyed by slot, so draws are exact too."""
        rows, sequences = decode_rows(words, key.rows), self._variables.sequences
        own = own_rows(self._config, sequences, rows)
        tokens, chosen = own.narrow(1, TOKENS, key.width), self._chosen(own, key.width)
        readable = is_readable(tokens, rows, self._variables.end_tokens)
        latest, accepted = tokens[:, :1], torch.zeros_like(rows.count)
        for column in range(key.width):
            counts = readable[:, column, None]
            if column:
                counts = counts & (accepted == column) & (tokens[:, column, None] == chosen[:, column - 1, None])
            latest, accepted = torch.where(counts, chosen[:, column, None], latest), accepted + counts
        columns = torch.arange(TOKENS + 1, device=own.device)
        moved = torch.where(columns == TOKENS, latest, accepted + own[:, LENGTH, None] * (columns == LENGTH))
        if self._config.is_lockstep:
            own[:, : TOKENS + 1] = moved
        else:
            sequences[:, : TOKENS + 1].index_copy_(0, rows.sequence[:, 0].long(), moved)

    def tally(self, key: core.PlanKey, words: Tensor) -> None:
        rows, tallies = decode_rows(words, key.rows), self._variables.tallies
        own = own_rows(self._config, self._variables.sequences, rows)
        chosen = self._chosen(own, key.width).clamp(min=0)
        # Equal tokens share a place, so each writes the count of them all.
        added = torch.zeros_like(chosen)
        for column in range(key.width):
            added = added + ((chosen == chosen[:, column, None]) & (own[:, ACCEPTED, None] > column))
        places = (rows.sequence.long() * tallies.shape[1] + chosen).flatten()
        before, added = tallies.view(-1)[places].int(), added.flatten()
        after = torch.where(added > 0, (before.clamp(min=1) + added).clamp(max=_LARGEST_TALLY), before)
        tallies.view(-1).index_copy_(0, places, after.short())
