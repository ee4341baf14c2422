"""Carries out the steps of a model that generates, and gives their results to vLLM."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, LogprobsLists, LogprobsTensors

from torchwick._extension import core
from torchwick._vllm.plugin import failures
from torchwick._vllm.runner import logprobs
from torchwick._vllm.runner.requests import Batch, Requests, Running

# The GPU's step for fewer requests leaves the host time enough, and starting a thread would only add to it.
FEWEST_IN_BACKGROUND = 17


class _Output(AsyncModelRunnerOutput):
    """It waits for the device only when vLLM asks, which may be after later steps have been queued."""

    def __init__(self, finish: Callable[[], Any], join: Callable[[], None]) -> None:
        self._finish, self._join = finish, join
        self.output: Any = None

    def get_output(self) -> Any:
        if self.output is None:
            self._join()
        # Joining may have read it.
        if self.output is None:
            self.output = self._finish()
            # It holds the step's log probabilities on the device.
            del self._finish
        return self.output

    def get_kv_connector_output(self) -> None:
        return None


class Runner:
    def __init__(self, config: Any, session: core.Session, requests: Requests, rater: logprobs.Logprobs | None) -> None:
        """Only the last stage of a pipeline samples, and has a `rater`."""
        self._session, self._requests = session, requests
        self._rater: Any = rater
        self._is_async: bool = config.scheduler_config.async_scheduling
        self._has_background = self._is_async and config.scheduler_config.async_scheduling_depth > 2
        self._vocabulary: int = config.model_config.get_vocab_size()
        self._masks_each: int = config.num_speculative_tokens + 1
        self._names: list[str] = []
        self._batch: list[Running] = []
        # The running requests that have asked for log probabilities of either kind.
        self._rated: dict[str, Any] = {}
        # The batch that `sample` will run in the background, the step that runs there, and the unread outputs before.
        self._deferred: Batch | None = None
        self._background: core.BackgroundStep | None = None
        self._unread: list[_Output] = []

    def _join(self) -> None:
        """The session is ours again. Earlier results are taken now, so that vLLM gets them without another wait."""
        background, self._background = self._background, None
        if background is not None:
            background.wait()
            for output in self._unread[:-1]:
                output.get_output()

    def execute(self, step: Any) -> None:
        self._join()
        self._requests.update(step)
        self._rated = {name: params for name, params in self._rated.items() if name in self._requests.running}
        for new in step.scheduled_new_reqs:
            if (new.sampling_params.logprobs, new.sampling_params.prompt_logprobs) != (None, None):
                self._rated[new.req_id] = new.sampling_params
        self._names = list(step.num_scheduled_tokens)
        if self._names:
            self._batch, batch = self._requests.batch_for(step)
            decodes_many = step.total_num_scheduled_tokens == len(self._names) >= FEWEST_IN_BACKGROUND
            needs_python = self._rated or step.has_structured_output_requests
            self._deferred = batch if self._has_background and decodes_many and not needs_python else None
            if self._deferred is None:
                self._session.forward(*batch)

    def _count(self, asked: int) -> int:
        return self._vocabulary if asked < 0 else asked

    def _prompt_logprobs(self) -> dict[str, Any]:
        """Of the prompts that end in this step. Each request keeps what its earlier chunks gave."""
        finished = {}
        for name, running, (start, count, row) in zip(self._names, self._batch, self._session.spans(), strict=True):
            details = running.details
            if details.sampling_params.prompt_logprobs is None or len(details.prefill_token_ids) > details.prompt_len:
                continue
            if following := details.prefill_token_ids[start + 1 : start + count + 1]:
                rated = self._rater.of_prompt(row, following, self._count(details.sampling_params.prompt_logprobs))
                running.kept = [*(running.kept or ()), rated]
            if start + count >= details.prompt_len and running.kept:
                finished[name], running.kept = LogprobsTensors(*map(torch.cat, zip(*running.kept, strict=True))), None
        return finished

    def _masks(self, grammars: Any) -> dict[int, bytes]:
        """Each request has masks for the most drafts, however many it has."""
        masks = {}
        for number, name in enumerate(grammars.structured_output_request_ids if grammars else ()):
            own = grammars.grammar_bitmask[number * self._masks_each :][: self._masks_each]
            masks[self._requests.running[name].sequence] = own.tobytes()
        return masks

    def _add_logprobs(self, output: Any, batch: list[Running], chunks: list[Any], choices: list[Any]) -> None:
        """Rows that were sampled apart from those that ask have none, and vLLM reads none of theirs."""
        rows = dict(zip(choices, itertools.count()))
        pairs = zip(batch, output.sampled_token_ids, strict=True)
        kept = [rows.get((each.sequence, number), 0) for each, tokens in pairs for number in range(len(tokens))]
        firsts = [0, *itertools.accumulate(map(len, output.sampled_token_ids))]
        output.logprobs = LogprobsLists(*(each.numpy()[kept] for each in logprobs.joined(chunks)), firsts)

    def sample(self, grammars: Any) -> Any:
        output, batch, rater = failures.Output(self._names), self._batch, self._rater
        known_failures = self._requests.failures
        if self._rated:
            output.prompt_logprobs_dict = self._prompt_logprobs()
            asked = (params.logprobs for params in self._rated.values() if params.logprobs is not None)
            rater.count = max(map(self._count, asked), default=0)
        rater.chunks, rater.sequences = chunks, choices = list[Any](), list[int]()
        background = self._background = core.BackgroundStep(self._session, *self._deferred) if self._deferred else None
        own_number = 0 if background else self._session.sample(self._masks(grammars))

        def finish() -> Any:
            number = background.wait() if background else own_number
            output.sampled_token_ids, drafts, failed = self._session.result(number)
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = drafts
            failures.mark(output, {output.req_ids[each]: failures.NO_TOKEN for each in failed} | known_failures)
            if chunks:
                self._add_logprobs(output, batch, chunks, choices)
            return output

        if not self._is_async:
            return finish()
        self._unread = [*(each for each in self._unread if each.output is None), _Output(finish, self._join)]
        return self._unread[-1]

    def take_drafts(self) -> Any:
        self._join()
        return DraftTokenIds(self._names, [self._session.drafts(each.sequence) for each in self._batch])
