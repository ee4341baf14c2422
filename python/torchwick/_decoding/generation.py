"""Sets a session up for one batch of prompts over a contiguous cache, and has C++ generate their replies."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from torchwick._decoding.model import Model
from torchwick._decoding.plans import Guard, Part, Plans
from torchwick._decoding.scoring import as_int64
from torchwick._decoding.state import Name, Shape, State, is_recurrent
from torchwick._decoding.variables import Variables
from torchwick._extension import native

# Settings of every session's Config that differ from its defaults. Tests make its sizes small.
SETTINGS: dict[str, Any] = {}
_SLOTS_AHEAD = 256
# In all rows of a round. It bounds the memory of their logits.
_MOST_ROUND_TOKENS = 256
# More than any cache can hold.
_MOST_STEPS = 2**28

# Sees each step's tokens, and returns the rows that end with them.
Observer = Callable[[list[int]], list[int]]


class CausalModel(Model, Protocol):
    """Its `forward` gives logits."""

    device: torch.device
    shapes: Mapping[Name, Shape]
    # Of each layer that has state. The steps themselves are on `device`.
    layer_devices: Mapping[int, torch.device]
    vocabulary: int
    # The most positions that it is made for.
    context: int | None
    # From this position on, its RoPE has other frequencies.
    rope_changes_at: int | None
    # A sequence that grows past this many slots is prefilled again.
    restarts_after: int | None
    # Whether its results depend on the other rows, or on their having one length.
    needs_lockstep: bool
    # Whether its plans outlast a call.
    keeps_plans: bool

    def module_for(self, layout: Hashable) -> tuple[native.Module, Guard]:
        """The module for sessions whose buffers have this layout, and what is to surround its tracing."""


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
    sampling: list[native.Sampling]
    max_length: int
    end_tokens: list[int] = field(default_factory=list)
    padding: int | None = None
    # Whether the caller wants the state afterwards, and whether its observer may end a row.
    keeps_state: bool = False
    observer_ends_rows: bool = False
    # Whether layers with a window may forget what lies before it.
    may_forget: bool = True

    def texts(self) -> Tensor:
        """A token for each slot, even if it came as an embedding."""
        return torch.nn.functional.pad(self.tokens, (self.length - self.tokens.shape[1], 0))


@dataclass
class Drafts:
    most: int
    # Without one, drafts are looked up in the text.
    model: CausalModel | None = None
    # For a head: the size of the target's hidden states.
    features: int = 0
    # If not, every round has the most drafts.
    adapts: bool = True
    # What rounds have cost in earlier calls, by their counts of drafts. A call adds to it.
    costs: dict[int, float] = field(default_factory=dict)
    # The drafter sees no slot before this.
    start: int = 0
    # Its state from an earlier call, if any, and the slots that this holds. A call sets both.
    state: State | None = None
    computed: int = 0

    @property
    def method(self) -> native.DraftMethod:
        methods = native.DraftMethod
        return methods.LOOKUP if self.model is None else methods.HEAD if self.features else methods.ASSISTANT


def _state_for(model: CausalModel, config: native.Config, copies: int, may_forget: bool) -> State:
    """A ring has room for a chunk with its padding, and for the rounds that may run past the end."""
    spare_slots = max(config.widest_chunk, 3 * (config.most_drafts + 1)) if may_forget else None
    return State.contiguous(model.shapes, model.layer_devices, config.sequences, copies * config.sequences, spare_slots)


def _config_for(model: CausalModel, prompts: Prompts, drafts: Drafts | None) -> native.Config:
    rows = len(prompts.tokens)
    config = native.Config(
        sequences=rows,
        vocabulary=model.vocabulary,
        context=model.context or 0,
        is_recurrent=is_recurrent(model.shapes),
        **SETTINGS,
    )
    if drafts:
        config.most_drafts = min(drafts.most, native.MOST_DRAFTS, max(_MOST_ROUND_TOKENS // rows - 1, 1))
        config.draft_method, config.adapts_drafts = drafts.method, drafts.adapts
    if drafts and drafts.model:
        config.drafter_is_recurrent = is_recurrent(drafts.model.shapes)
        if drafts.model.context and not drafts.features:
            config.drafter_context = drafts.start + drafts.model.context
    config.batch_tokens = rows * max(config.widest_chunk, config.most_drafts + 1)
    return config


class Generation:
    """Call `prepare`, fill `state` with what is known, and then `prefill` and `run`."""

    def __init__(self, model: CausalModel, prompts: Prompts, drafts: Drafts | None = None) -> None:
        self.model, self._prompts, self._drafts = model, prompts, drafts
        self._rows = len(prompts.tokens)
        self._reserved: tuple[native.RandomStream, int] | None = None
        config = self._config = _config_for(model, prompts, drafts)
        self.state = _state_for(model, config, 1, prompts.may_forget)
        states = [self.state]
        if drafts and drafts.model:
            drafts.state = drafts.state or self._drafter_state(drafts.model, drafts)
            states.append(drafts.state)
        config.most_bound_slots = min(each.most_bound_slots for each in states)
        self._least_capacity = max(each.capacity for each in states)

        first = prompts.sampling[0]
        keeps_scores = first.keeps_logits or first.keeps_scores
        largest = native.round_up_coarsely(min(prompts.max_length + config.batch_tokens, _MOST_STEPS), config.few_keys)
        is_seen_whole = prompts.keeps_state or keeps_scores or model.needs_lockstep
        config.is_lockstep = self._rows == 1 or is_seen_whole or largest > config.most_bound_slots
        keeps_recurrence = prompts.keeps_state and config.is_recurrent
        rows_may_differ = self._rows > 1 and config.is_lockstep and bool(drafts or keeps_scores)
        self._reviews = rows_may_differ or (keeps_recurrence and prompts.observer_ends_rows)

        self._variables = variables = self._new_variables(keeps_recurrence and not self._reviews)
        sources = variables.logits if first.keeps_scores else None, variables.kept_logits
        # The scores and the logits of each step, with a row for each token of its pass.
        self._seen = seen = list[Tensor](), list[Tensor]()

        def see_scores(choices: list[Any]) -> None:
            for steps, source in zip(seen, sources, strict=True):
                if source is not None:
                    steps.append(source[: len(choices)].clone())

        self._session = self._plans().session(drafts.costs if drafts else None, see_scores=see_scores)

    def _drafter_state(self, model: CausalModel, drafts: Drafts) -> State:
        state = _state_for(model, self._config, 2, may_forget=True)
        if drafts.features and drafts.start:
            state.capacity = native.round_up_coarsely(drafts.start, self._config.few_keys)
            for cache in state.caches.values():
                cache.start_with_zeros(state.capacity)
        return state

    def _new_variables(self, stops_at_end_tokens: bool) -> Variables:
        config, device, first = self._config, self.model.device, self._prompts.sampling[0]
        logit_rows = self._rows * (config.most_drafts + 1)
        variables = Variables.of(config, device, logit_rows, first.keeps_logits, first.has_penalties)
        if stops_at_end_tokens and (ends := self._prompts.end_tokens):
            # No token is -2.
            variables.end_tokens = torch.tensor(ends + [-2] * (-len(ends) % 8), dtype=torch.int32, device=device)
        if self._drafts and (width := self._drafts.features):
            variables.features = torch.zeros(config.batch_tokens + 1, width, dtype=torch.float32, device=device)
            variables.draft_features = torch.empty(self._rows, width, dtype=torch.float32, device=device)
        return variables

    def _plans(self) -> Plans:
        config, variables, drafts = self._config, self._variables, self._drafts
        axes = tuple(self._prompts.offsets.shape[:-2])
        sizes = config.sequences, config.vocabulary, config.batch_tokens, config.most_drafts, config.draft_method
        shapes = (None if each is None else each.shape for each in (variables.features, variables.end_tokens))
        layout = (*sizes, *shapes, config.is_lockstep, self._prompts.may_forget, axes)
        target, drafter = Part(self.model, self.state, *self.model.module_for(layout), axes), None
        if drafts and drafts.model and drafts.state:
            drafter = Part(drafts.model, drafts.state, *drafts.model.module_for(("drafter", layout)))
        return Plans(config, variables, target, drafter)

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
            request = native.Request(
                text=text,
                prompt_length=prompts.length,
                max_length=min(prompts.max_length, native.NO_LIMIT),
                computed=known,
                start=start,
                offsets=own_offsets + [0] * (native.MOST_AXES - len(own_offsets)),
                sampling=sampling,
                drafter_start=max(start, drafts.start),
                drafter_computed=drafts.computed,
            )
            self._session.add(request)

    def prefill(self, known: int, logits: Tensor | None = None) -> None:
        """Where the state holds all of the prompts, `logits` are those that follow them."""
        prompts, change = self._prompts, self.model.rope_changes_at
        if prompts.sampling[0].temperature > 0:
            self._reserve_random_numbers()
        try:
            self._add_sequences(known)
            if logits is not None and self._variables.logits is not None:
                self._variables.logits[: self._rows] = logits
            options = native.GeneratorOptions(
                end_tokens=prompts.end_tokens,
                padding=prompts.padding,
                reviews=self._reviews,
                rope_changes_at=change and change - int(prompts.offsets.max()),
                restarts_after=self.model.restarts_after,
            )
            self._generator = native.Generator(self._session, options)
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
