"""Carries out the steps of a model that generates."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, LogprobsLists, LogprobsTensors

from torchwick._extension import native
from torchwick._vllm.models.served import Served
from torchwick._vllm.plugin import failures
from torchwick._vllm.runner.cache import Cache
from torchwick._vllm.runner.drafters import Drafter, HeadDrafter, LookupDrafter
from torchwick._vllm.runner.edits import Edits
from torchwick._vllm.runner.forward import Forward
from torchwick._vllm.runner.reader import Reader, Scheduled
from torchwick._vllm.runner.requests import Choices
from torchwick._vllm.runner.sampler import Sampler
from torchwick._vllm.runner.steady import Steady
from torchwick._vllm.runner.thinking import Thinking


class _Output(AsyncModelRunnerOutput):
    """It waits for the device only when vLLM asks, which may be after the next step has been queued."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish = functools.cache(finish)

    def get_output(self) -> Any:
        return self._finish()

    def get_kv_connector_output(self) -> None:
        return None


class Runner:
    def __init__(self, config: Any, reader: Reader, model: Served, head: tuple[Served, Cache] | None = None) -> None:
        self._reader, self._requests, self._latest = reader, reader.requests, reader.latest
        self._is_async: bool = config.scheduler_config.async_scheduling
        shared = reader.plans, reader.requests, reader.latest
        self._thinking = Thinking(config, self._requests)
        self._sampler, self._edits = Sampler(*shared, model, reader.forward.hidden), Edits(*shared, self._thinking)
        self._drafter: Drafter | None = None
        if head is not None:
            forward = Forward(config, *shared, *head)
            forward.draft_for(reader.forward)
            sampler = Sampler(*shared, head[0], forward.hidden)
            self._drafter = HeadDrafter(config, self._requests, self._latest, forward, sampler)
        elif config.speculative_config is not None:
            self._drafter = LookupDrafter(config, self._requests)
        self._proposed: dict[str, list[int]] = {}
        # What the chunks of each seat's prompt have yielded so far.
        self._rated: dict[int, list[Any]] = {}
        self._requests.listeners.append(lambda seat: self._rated.pop(seat, None))
        self._last_output: _Output | None = None
        self._steady: Steady | None = None

    def warm_up(self) -> None:
        if get_pp_group().is_last_rank:
            self._sampler.warm_up(self._edits)
        if isinstance(self._drafter, HeadDrafter):
            self._drafter.warm_up()

    def _can_repeat(self, step: Scheduled) -> bool:
        """Whether the host has no part in its choices, and has not yet seen any of its tokens."""
        requests = self._requests
        needs_host = requests.has_bad_words | requests.has_grammar | requests.lacks_picture | (requests.logprobs >= 0)
        return self._is_async and bool(step.names) and step.tokens.max() < 0 and not needs_host[step.spans.seats].any()

    def execute(self, step: Any) -> None:
        """With drafts, the model runs only in `sample`, since a recurrent state must wait for their verdict."""
        if self._steady is not None and self._steady.repeat(step):
            return
        self._steady, self._step = None, self._reader.take(step, self._proposed)
        if self._can_repeat(self._step):
            self._reader.plans.start_replay()
        if self._step.names and self._drafter is None:
            self._reader.read(self._step)

    def _choices(self, step: Scheduled, grammars: Any) -> Choices:
        answers = step.answers
        owners, numbers = answers.each_token()
        choices = Choices(
            answers.seats[owners], answers.rows[owners] + numbers, answers.starts[owners] + numbers, numbers
        )
        for number, name in enumerate(grammars.structured_output_request_ids if grammars else ()):
            # Each request has masks for the most drafts, however many it has.
            masks = grammars.grammar_bitmask[number * (self._latest.drafts + 1) :]
            own = np.flatnonzero(choices.seats == self._requests.seats[name]).tolist()
            choices.grammars.update(zip(own, masks, strict=False))
        return choices

    def _prompt_logprobs(self, step: Scheduled) -> dict[str, Any]:
        requests, spans, finished = self._requests, step.spans, {}
        for number in np.flatnonzero(requests.prompt_logprobs[spans.seats] >= 0):
            seat, start, end = int(spans.seats[number]), spans.starts[number], spans.ends[number]
            length = requests.details[seat].prompt_len
            if requests.known[seat] > length:
                continue
            if len(following := requests.tokens[seat, start + 1 : min(end + 1, length)]):
                rows = spans.rows[number] + np.arange(len(following))
                rated = self._sampler.rate(rows, following, int(requests.prompt_logprobs[seat]))
                self._rated.setdefault(seat, []).append(rated)
            if end >= length and seat in self._rated:
                finished[step.names[number]] = LogprobsTensors(
                    *map(torch.cat, zip(*self._rated.pop(seat), strict=True))
                )
        return finished

    def _accepted(self, step: Scheduled, latest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each span's chosen tokens, and how many count. A draft counts while it equals the target's own choice."""
        answers, most = step.answers, self._latest.drafts
        chosen = latest[answers.seats, : most + 1]
        if not step.draft_counts.any():
            return chosen, answers.counts
        numbers = np.arange(most)
        drafts = step.tokens.take(answers.rows[:, None] + 1 + numbers, mode="clip")
        drafts = np.where(drafts < 0, latest[answers.seats, most + 1 :].clip(min=0), drafts)
        matches = (chosen[:, :most] == drafts) & (numbers < step.draft_counts[:, None])
        return chosen, (1 + matches.cumprod(1).sum(1)) * step.is_answered

    def _finish(self, step: Scheduled, latest: np.ndarray, logprobs: list[Any], output: Any) -> Any:
        requests, answers = self._requests, step.answers
        # Adapters of different makes could round a close call differently.
        chosen, counts = self._accepted(step, get_tp_group().broadcast_object(latest))
        has_failed: Any = ((chosen < 0) & (np.arange(chosen.shape[1]) < counts[:, None])).any(1)
        failures.mark(output, step.names, has_failed, failures.NO_TOKEN)
        failures.mark(output, step.names, step.lacks_picture, failures.PICTURE_TOO_LARGE)
        counts = counts * ~(has_failed | step.lacks_picture)
        output.sampled_token_ids = chosen.tolist()
        for number in np.flatnonzero(counts < chosen.shape[1]):
            del output.sampled_token_ids[number][counts[number] :]

        is_here = (requests.turns[answers.seats] == step.turns) & (counts > 0)
        seats, starts = answers.seats[is_here], answers.starts[is_here]
        requests.tokens[seats[:, None], starts[:, None] + np.arange(chosen.shape[1])] = chosen[is_here].clip(min=0)
        requests.known[seats] = starts + counts[is_here]
        if logprobs:
            owners, numbers = answers.each_token()
            kept = (each.numpy()[numbers < counts[owners]] for each in logprobs)
            output.logprobs = LogprobsLists(*kept, [0, *counts.cumsum().tolist()])
        return output

    def _choose(self, step: Scheduled, grammars: Any) -> _Output:
        output = failures.Output(step.names, prompt_logprobs_dict=self._prompt_logprobs(step))
        choices = self._choices(step, grammars)
        has_bad_words = self._requests.has_bad_words[choices.seats].any()
        # These need the last token on the host. The device has this step's forward passes to get on with.
        unread = self._last_output if self._is_async else None
        if unread and (has_bad_words or self._thinking.is_due(choices.seats, choices.positions)):
            unread.get_output()
            # From here on, the step has that token in the place of its reference.
            self._reader.plans.limit_repeats(0)
        logprobs = self._sampler.choose(choices, self._edits) if len(choices.seats) else []
        readback = native.Readback(self._latest.tokens)
        self._last_output = _Output(lambda: self._finish(step, readback.wait().numpy(), logprobs, output))
        return self._last_output

    def _read_repeat(self, steady: Steady) -> _Output:
        readback, repeats, output = (
            native.Readback(self._latest.tokens),
            steady.repeats,
            failures.Output(self._step.names),
        )

        def finish() -> Any:
            output.sampled_token_ids = steady.accept(repeats, latest := readback.wait().numpy())
            return output if output.sampled_token_ids else self._finish(steady.step_after(repeats), latest, [], output)

        self._last_output = _Output(finish)
        return self._last_output

    def _sample_with_drafts(self, step: Scheduled, grammars: Any, drafter: Drafter) -> Any:
        requests, outputs = self._requests, []
        known = requests.known.copy()

        def verify() -> np.ndarray:
            outputs.append(self._choose(step, grammars).get_output())
            gained: np.ndarray = requests.known - known
            return gained

        self._reader.read(step, verify)
        is_answered = (requests.known > known)[step.spans.seats]
        proposed = dict(zip(step.names, drafter.propose(step.spans, step.is_reading, is_answered), strict=True))
        # A request that sits out a step keeps its drafts.
        self._proposed = {name: each for name, each in self._proposed.items() if name in requests.seats} | proposed
        seats = step.spans.seats
        has_rules = (requests.has_bad_words | requests.has_grammar)[seats].any()
        may_end_thought = self._thinking.is_due(seats, requests.known[seats], self._latest.drafts)
        needs_them = has_rules or may_end_thought or get_tp_group().world_size > 1
        if needs_them and any(each and each[0] < 0 for each in proposed.values()):
            latest = get_tp_group().broadcast_object(self._latest.tokens.cpu().flatten().clamp(min=0).tolist())
            self._proposed |= {name: [latest[-1 - each] for each in some] for name, some in proposed.items()}
        return outputs[0]

    def sample(self, grammars: Any) -> Any:
        if self._drafter is not None:
            return self._sample_with_drafts(self._step, grammars, self._drafter)
        if self._steady is not None:
            return self._read_repeat(self._steady)
        output = self._choose(self._step, grammars)
        if (replay := self._reader.plans.finish_replay()) is not None:
            self._steady = Steady(self._requests, self._step, replay)
        return output if self._is_async else output.get_output()

    def take_drafts(self) -> Any:
        """The scheduler needs only the count of those that stay on the device."""
        names = self._step.names
        return DraftTokenIds(names, [[max(each, 0) for each in self._proposed[name]] for name in names])
