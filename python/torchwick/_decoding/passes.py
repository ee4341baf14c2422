"""The plans that run a model, the target or its drafter. Each public method is named after its kind of plan."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.model import Extras, Model, Outputs
from torchwick._decoding.paging import Slots
from torchwick._decoding.sampling import is_readable
from torchwick._decoding.state import State
from torchwick._decoding.step import Step
from torchwick._decoding.variables import ACCEPTED, LENGTH, TOKENS, decode_rows, header_of, own_rows, prefill_tokens
from torchwick._extension import core, native


def _columns(width: int, beside: Tensor) -> Tensor:
    return torch.arange(width, dtype=torch.int32, device=beside.device)


class Passes:
    """`axes` are the leading sizes of the model's position ids."""

    def __init__(self, config: core.Config, variables: Any, model: Model, state: State, axes: tuple[int, ...]) -> None:
        self._config, self._variables, self._model, self._state, self._axes = config, variables, model, state, axes

    def _offsets(self, records: SimpleNamespace) -> Tensor:
        offsets: Tensor = records.offsets[: math.prod(self._axes)]
        return offsets.unflatten(0, self._axes) if self._axes else offsets[0]

    def _slots(
        self,
        key: core.PlanKey,
        header: SimpleNamespace,
        tensors: tuple[Tensor, Tensor, Tensor, Tensor],
        **packing: Any,
    ) -> Slots:
        return Slots(*tensors, header.capacity, key.reach, key.has_one_capacity, self._variables.tables, **packing)

    def _prefill_step(self, key: core.PlanKey, words: Tensor) -> tuple[Step, SimpleNamespace]:
        header, words = header_of(words)
        given, packed = prefill_tokens(words, key.rows, key.width)
        is_token, offsets = given.is_token > 0, self._offsets(given)
        packing = {"packed": packed, "bases": given.base} if self._config.block_size and key.rows == 1 else {}
        step = Step(
            tokens=given.token.long(),
            # Padding gets a position that a model's tables are sure to have.
            positions=(given.slot + offsets).clamp(min=0).where(is_token, 0).long(),
            is_real=is_token & (given.slot >= given.start),
            slots=self._slots(key, header, (given.sequence, given.slot, given.start, given.end), **packing),
            horizon=header.horizon + offsets[..., 0].amax(),
            counts=given.is_token.sum(1, keepdim=True),
        )
        return step, given

    def _step(self, key: core.PlanKey, header: Any, rows: Any, tokens: Tensor, first: Tensor, is_real: Tensor) -> Step:
        """For tokens that are on the device, each row's from its `first` slot on."""
        sequences, own, offsets = rows.sequence, first + _columns(key.width, first), self._offsets(rows)
        if self._config.block_size:
            # Only its own slots are sure to have blocks.
            is_real = is_real & (own < rows.room)
            sequences, own = sequences.where(is_real, self._config.sequences), own.where(is_real, 0)
        elif not self._config.is_lockstep:
            # A row that has left attends to nothing of its text.
            own = own - first.where(rows.count == 0, 0)
        return Step(
            tokens=tokens.clamp(min=0).long(),
            positions=(own + offsets).clamp(min=0).where(is_real, 0).long(),
            is_real=is_real,
            slots=self._slots(key, header, (sequences, own, rows.start.minimum(own), own + 1)),
            horizon=(first + offsets).amax().view(1) + 1,
            counts=rows.count,
        )

    def copy_state(self, key: core.PlanKey, words: Tensor) -> None:
        self._state.copy_rows(words[:1], words[1:])

    def clear_state(self, key: core.PlanKey, words: Tensor) -> None:
        self._state.clear(self._config.sequences)


class TargetPasses(Passes):
    def _run(self, step: Step, first_row: int, rows: Tensor, extras: Extras) -> None:
        """`rows` has one of the variables' for each token."""
        variables = self._variables
        extras = extras._replace(leaves_features=variables.features is not None)
        outputs = self._model.forward(step, self._state.parts(first_row, len(step.tokens)), extras)
        if outputs.logits is not None:
            logits = outputs.logits.flatten(0, 1)
            variables.logits[: len(logits)] = logits
        for variable, values in ((variables.hidden, outputs.hidden), (variables.features, outputs.features)):
            if variable is not None and values is not None:
                variable.index_copy_(0, rows.flatten().long(), values.flatten(0, 1).to(variable.dtype))

    def prefill(self, key: core.PlanKey, words: Tensor, **picture: Any) -> None:
        step, given = self._prefill_step(key, words)
        embedded = {
            name: ring[given.sequence.clamp(max=len(ring) - 1), given.slot % ring.shape[1]]
            for name, ring in self._variables.embedded.items()
        }
        extras = Extras(
            step.counts[0] - 1, adapters=given.adapter, types=given.type, picture=picture, embedded=embedded
        )
        self._run(step, 0 if step.slots.packed is None else self._config.prefill_row, given.row, extras)

    def decode(self, key: core.PlanKey, words: Tensor) -> None:
        header, words = header_of(words)
        rows, sequences = decode_rows(words, key.rows), self._variables.sequences
        own, columns = own_rows(self._config, sequences, rows), _columns(key.width, words)
        tokens = own.narrow(1, TOKENS, key.width)
        is_real = is_readable(tokens, rows, self._variables.end_tokens)
        step = self._step(key, header, rows, rows.forced.where(rows.forced >= 0, tokens), own[:, LENGTH, None], is_real)
        step.has_drafts = key.width > 1
        places = (rows.row + columns).where(columns < rows.count, self._config.batch_tokens)
        extras = Extras(adapters=rows.adapter.expand_as(tokens), types=torch.zeros_like(tokens))
        self._run(step, 0, places, extras)
        if step.has_commits():
            # With the inputs of its recurrences at hand, until the sampler has said how many tokens count.
            native.pause()
            step.commit(own_rows(self._config, sequences, rows)[:, ACCEPTED, None].minimum(rows.count))


class DrafterPasses(Passes):
    """A recurrent drafter has twice the rows. It guesses in a copy of its state, in the second half."""

    @property
    def _lead(self) -> int:
        return int(self._config.draft_method == core.DraftMethod.ASSISTANT)

    def _features(self, rows: Tensor) -> Tensor | None:
        features = self._variables.features
        return None if features is None else features[rows]

    def _leave(self, outputs: Outputs, last: Tensor | None) -> None:
        """Keeps each row's logits and features, from its `last` column."""

        def of_last(values: Tensor) -> Tensor:
            if last is None or values.shape[1] == 1:
                return values[:, 0]
            return values.gather(1, last[..., None].expand(-1, 1, values.shape[2]))[:, 0]

        logits = of_last(outputs.logits) if outputs.hidden is None else self._model.logits(of_last(outputs.hidden))  # type: ignore[arg-type]
        # Relatives pad one vocabulary to different sizes. A drafter's faults may cost drafts, and never the reply.
        padding = 0, self._config.vocabulary - logits.shape[1]
        self._variables.logits[: len(logits)] = torch.nn.functional.pad(logits.float(), padding, value=-math.inf)
        if outputs.features is not None:
            self._variables.draft_features[: len(logits)] = of_last(outputs.features)

    def prefill(self, key: core.PlanKey, words: Tensor) -> None:
        step, given = self._prefill_step(key, words)
        extras = Extras((step.counts[0] - 1).clamp(min=0), features=self._features(given.row))
        self._model.forward(step, self._state.parts(0, key.rows), extras)

    def follow(self, key: core.PlanKey, words: Tensor) -> None:
        header, words = header_of(words)
        rows = decode_rows(words, key.rows)
        own, columns = own_rows(self._config, self._variables.sequences, rows), _columns(key.width, words)
        accepted, tokens = (
            own[:, ACCEPTED, None].minimum(rows.count),
            own.narrow(1, self._config.chosen_column, key.width),
        )
        first = (own[:, LENGTH, None] - accepted + self._lead).clamp(min=0)
        step = self._step(key, header, rows, tokens, first, columns < accepted)
        step.counts, last = accepted, (accepted.long() - 1).clamp(min=0)
        features = self._features((rows.row + columns).where(columns < rows.count, rows.row))
        extras = Extras(last[0] if key.rows == 1 else None, features is not None, features)
        outputs = self._model.forward(step, self._state.parts(0, key.rows), extras)
        if key.keeps_scores:
            self._leave(outputs, last)
            sources = _columns(key.rows, words)
            self._state.copy_rows(sources, sources + self._config.sequences)

    def draft(self, key: core.PlanKey, words: Tensor) -> None:
        header, words = header_of(words)
        rows, sequences = decode_rows(words, key.rows), self._variables.sequences
        tokens = sequences[rows.sequence, TOKENS + 1 + header.number]
        first = sequences[rows.sequence, LENGTH] + header.number + self._lead
        step = self._step(key, header, rows, tokens, first, rows.count > 0)
        left = self._variables.draft_features
        extras = Extras(None, left is not None, None if left is None else left[: key.rows, None].clone())
        self._leave(self._model.forward(step, self._state.parts(self._config.sequences, key.rows), extras), None)
