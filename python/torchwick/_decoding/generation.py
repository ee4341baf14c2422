"""Has C++ generate the replies to one batch of prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding import contiguous
from torchwick._decoding.contiguous import CausalModel, Drafts
from torchwick._decoding.scoring import as_int64
from torchwick._decoding.timestamps import Timestamps
from torchwick._extension import core, native

_SLOTS_AHEAD = 256
# More than any cache can hold.
_MOST_STEPS = 2**28

# Sees each step's tokens, and returns the rows that end with them.
Observer = Callable[[list[int]], list[int]]


@dataclass
class Prompts:
    """Its tensors are on the CPU. Lengths count slots."""

    # Empty if the prompts came as embeddings.
    tokens: Tensor
    length: int
    # (rows, 1): each row's first slot that is not padding.
    starts: Tensor
    # (..., rows, 1): a token's position is its slot plus this.
    offsets: Tensor
    # For each row. The seeds are set here.
    sampling: list[core.Sampling]
    max_length: int
    end_tokens: list[int] = field(default_factory=list)
    padding: int | None = None
    # Whether the caller wants the state afterwards, and whether its observer may end a row.
    keeps_state: bool = False
    observer_ends_rows: bool = False
    # Whether layers with a window may forget what lies before it.
    may_forget: bool = True
    # Only for a model that needs lockstep, and has no drafts.
    timestamps: Timestamps | None = None
    # On the device, each of (rows, the slots to prefill, ...): what the model reads in the place of those tokens.
    embedded: dict[str, Tensor] = field(default_factory=dict)

    def texts(self) -> Tensor:
        """A token for each slot, even if it came as an embedding."""
        return torch.nn.functional.pad(self.tokens, (self.length - self.tokens.shape[1], 0))


class Generation:
    """Call `prepare`, fill `state` with what is known, and then `prefill` and `run`."""

    def __init__(self, model: CausalModel, prompts: Prompts, drafts: Drafts | None = None) -> None:
        self.model, self._prompts, self._drafts = model, prompts, drafts
        self._rows = len(prompts.tokens)
        self._reserved: tuple[native.RandomStream, int] | None = None
        config = self._config = contiguous.config_for(model, self._rows, drafts, prompts.length)
        states = contiguous.states_for(model, config, drafts, prompts.may_forget)
        self.state, self._least_capacity = states[0], max(each.capacity for each in states)

        first = prompts.sampling[0]
        keeps_scores = first.keeps_logits or first.keeps_scores
        largest = core.round_up_coarsely(min(prompts.max_length + config.batch_tokens, _MOST_STEPS), config.few_keys)
        is_seen_whole = prompts.keeps_state or keeps_scores or model.needs_lockstep
        config.is_lockstep = self._rows == 1 or is_seen_whole or largest > config.most_bound_slots
        keeps_recurrence = prompts.keeps_state and config.is_recurrent
        rows_may_differ = self._rows > 1 and config.is_lockstep and bool(drafts or keeps_scores)
        self._reviews = rows_may_differ or (keeps_recurrence and prompts.observer_ends_rows)

        ends = prompts.end_tokens if keeps_recurrence and not self._reviews else []
        self._variables = variables = contiguous.variables_for(config, model.device, drafts, first, ends)
        variables.timestamps = prompts.timestamps.records(self._rows, model.device) if prompts.timestamps else None
        for name, values in prompts.embedded.items():
            sizes = self._rows, config.widest_chunk, *values.shape[2:]
            variables.embedded[name] = torch.zeros(sizes, dtype=values.dtype, device=model.device)
        sources = variables.logits if first.keeps_scores else None, variables.kept_logits
        # The scores and the logits of each step, with a row for each token of its pass.
        self._seen = seen = list[Tensor](), list[Tensor]()

        def see_scores(choices: list[Any]) -> None:
            for steps, source in zip(seen, sources, strict=True):
                if source is not None:
                    steps.append(source[: len(choices)].clone())

        plans = contiguous.plans_for(model, config, self.state, drafts, variables, tuple(prompts.offsets.shape[:-2]))
        self._session = plans.session(drafts.costs if drafts else None, see_scores=see_scores)

    def prepare(self, known: int) -> None:
        """For prompts whose first `known` slots need no prefill. A model that cannot be traced fails here."""
        session, prompts, few_keys = self._session, self._prompts, self._config.few_keys
        ahead = min(prompts.max_length - 1, prompts.length + _SLOTS_AHEAD)
        session.reserve(max(session.slots_for_prefill(known, prompts.length), ahead, self._least_capacity))
        session.prepare(min(prompts.length + 1, session.capacity()), with_drafts=True)
        # So that a long reply never waits for a plan.
        if self.model.keeps_plans or prompts.max_length - 1 > few_keys:
            session.prepare(max(prompts.length, few_keys) + 1, with_drafts=False)

    def _reserve_random_numbers(self) -> None:
        """All at once, so that other threads draw other numbers."""
        prompts, stride = self._prompts, self._rows * self.model.vocabulary
        count = min(max(prompts.max_length - prompts.length, 1), _MOST_STEPS) * stride
        stream = native.reserve_random(self.model.device, count)
        self._reserved = stream, count
        for row, sampling in enumerate(prompts.sampling):
            sampling.seed, sampling.stride = as_int64(stream.seed), stride
            sampling.counter = as_int64(stream.offset - prompts.length * stride + row * self.model.vocabulary)

    def _return_random_numbers(self, steps: int) -> None:
        """All but those of the steps that counted, whatever the device has run."""
        if self._reserved:
            native.return_unused_random(self.model.device, *self._reserved, steps * self._rows * self.model.vocabulary)

    def _add_sequences(self, known: int) -> None:
        prompts, drafts = self._prompts, self._drafts or Drafts(0)
        offsets = prompts.offsets.reshape(-1, self._rows).T.tolist()
        rows = zip(prompts.texts().tolist(), prompts.starts[:, 0].tolist(), offsets, prompts.sampling, strict=True)
        for text, start, own_offsets, sampling in rows:
            request = core.Request(
                text=text,
                prompt_length=prompts.length,
                max_length=min(prompts.max_length, core.NO_LIMIT),
                computed=known,
                start=start,
                offsets=own_offsets + [0] * (core.MOST_AXES - len(own_offsets)),
                sampling=sampling,
                drafter_start=max(start, drafts.start),
                drafter_computed=drafts.computed,
            )
            self._session.add(request)

    def _prefill_embedded(self, known: int) -> None:
        """All chunks but the last, whose values are left in the rings."""
        embedded, self._prompts.embedded, width = self._prompts.embedded, {}, self._config.widest_chunk
        for start in range(known, self._prompts.length, width):
            self._generator.prefill_to(start)
            places = torch.arange(start, min(start + width, self._prompts.length), device="cpu") % width
            for name, ring in self._variables.embedded.items():
                chunk = embedded[name][:, start - known :][:, :width]
                ring.index_copy_(1, places.to(ring.device), chunk.to(ring.device))

    def prefill(self, known: int, logits: Tensor | None = None) -> None:
        """Where the state holds all of the prompts, `logits` are those that follow them."""
        prompts, change = self._prompts, self.model.rope_changes_at
        if prompts.sampling[0].temperature > 0:
            self._reserve_random_numbers()
        try:
            self._add_sequences(known)
            if logits is not None and self._variables.logits is not None:
                self._variables.logits[: self._rows] = logits
            options = core.GeneratorOptions(
                end_tokens=prompts.end_tokens,
                padding=prompts.padding,
                reviews=self._reviews,
                rope_changes_at=change and change - int(prompts.offsets.max()),
                restarts_after=self.model.restarts_after,
            )
            self._generator = core.Generator(self._session, options)
            if prompts.embedded:
                self._prefill_embedded(known)
            self._generator.prefill()
        except BaseException:
            self._return_random_numbers(0)
            raise

    def run(self, observer: Observer | None = None) -> Tensor:
        """Returns the new tokens, on the CPU. The state then holds all but the last of them."""
        try:
            self._generator.run(observer)
        finally:
            tokens = torch.tensor(self._generator.tokens(), dtype=torch.long, device="cpu").view(-1, self._rows).t()
            self._return_random_numbers(tokens.shape[1])
        if self._drafts:
            self._drafts.costs.update(self._session.draft_costs())
            self._drafts.computed = self._session.drafter_computed(0)
        self._gains = self._generator.gains()
        # They hold the state's memory, which the caller may now take a layer at a time.
        del self._generator, self._session
        return tokens

    def scores(self) -> list[tuple[Tensor, ...] | None]:
        """For each new token: the scores that it was chosen from, and the logits. None for those not asked for."""

        def by_token(steps: list[Tensor]) -> tuple[Tensor, ...]:
            taken = zip(steps, self._gains, strict=False)
            return tuple(each for step, gain in taken for each in step.unflatten(0, (self._rows, -1)).unbind(1)[:gain])

        return [by_token(steps) if steps else None for steps in self._seen]
