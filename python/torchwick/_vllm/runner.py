"""Carries out the scheduler's steps."""

import itertools
import random
from typing import Any

import torch
from vllm import SamplingParams
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from torchwick._decoding.plans import Plans
from torchwick._vllm import failures
from torchwick._vllm.drafter import Drafter
from torchwick._vllm.forward import Forward
from torchwick._vllm.passes import Span
from torchwick._vllm.requests import Choice, Request
from torchwick._vllm.sampler import Sampler

# Between them, these take every step of the sampler.
_EXAMPLES: list[Any] = [{"logit_bias": {0: 1.0}, "allowed_token_ids": [0]}, {"top_k": 1}, {"top_p": 0.5}]


class Runner:
    def __init__(self, config: Any, model: Any, draft: Any) -> None:
        self._plans = Plans()
        self._vocabulary: int = config.model_config.get_vocab_size()
        self._forward = Forward(config, self._plans, model, draft)
        self._sampler = Sampler(self._plans, model, self._forward.hidden, self._vocabulary)
        self._drafter = None
        if draft is not None:
            sampler = Sampler(self._plans, draft, self._forward.draft_hidden, self._vocabulary)
            self._drafter = Drafter(config, self._forward, sampler)
        self._seeds = random.Random(f"{config.model_config.seed} {config.parallel_config.data_parallel_index}")
        self._requests: dict[str, Request] = {}
        self._scheduled: dict[str, tuple[Request, Span]] = {}
        self._drafts: dict[str, list[int]] = {}
        self._proposed: dict[str, list[int]] = {}

    def warm_up(self) -> None:
        with self._plans.only_recording():
            self._forward.warm_up()
            if get_pp_group().is_last_rank:
                requests = [Request(SamplingParams(**each), [0], 1, [], 0, 0) for each in _EXAMPLES]
                self._sampler.warm_up([Choice(request, 0, []) for request in requests])
            if self._drafter is not None:
                self._drafter.warm_up()

    def _update_requests(self, step: Any) -> None:
        """A preempted request comes back as a new one."""
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            params = new.sampling_params
            seed = self._seeds.getrandbits(63) if params.seed is None else (params.seed + 2**63) % 2**64 - 2**63
            self._requests[new.req_id] = Request(
                params,
                list(new.prefill_token_ids),
                new.prompt_len,
                list(new.block_ids[0]),
                new.num_computed_tokens,
                seed,
            )
        cached = step.scheduled_cached_reqs
        for number, name in enumerate(cached.req_ids):
            request = self._requests[name]
            request.computed = cached.num_computed_tokens[number]
            if blocks := cached.new_block_ids[number]:
                request.blocks += blocks[0]
            # In a pipeline, only the last stage has seen the tokens that it chose.
            if cached.new_token_ids:
                request.tokens += cached.new_token_ids[number][len(request.tokens) - request.computed :]

    def execute(self, step: Any) -> None:
        self._update_requests(step)
        joined = {new.req_id for new in step.scheduled_new_reqs}
        self._scheduled, self._drafts, row = {}, step.scheduled_spec_decode_tokens, 0
        for name, count in step.num_scheduled_tokens.items():
            request = self._requests[name]
            # The scheduler pads with drafts of -1, which no choice will equal.
            drafts = [max(token, 0) for token in self._drafts.get(name, ())]
            tokens = request.tokens[request.computed : request.computed + count] + drafts
            self._scheduled[name] = request, Span(tokens, request.computed, request.blocks, row, name in joined)
            row += count
        if self._scheduled:
            self._forward.run([span for _, span in self._scheduled.values()])

    def keep_in_step(self) -> None:
        self._forward.run([])

    def _choices(self, grammars: Any) -> dict[str, list[Choice]]:
        masks, rows = {}, iter(grammars.grammar_bitmask if grammars else ())
        for name in grammars.structured_output_request_ids if grammars else ():
            masks[name] = list(itertools.islice(rows, 1 + len(self._drafts.get(name, ()))))
        choices = {}
        for name, (request, span) in self._scheduled.items():
            known = len(request.tokens) - span.start
            if len(span.tokens) >= known:
                choices[name] = [
                    Choice(request, span.row + known - 1 + count, span.tokens[known : known + count], mask)
                    for count, mask in enumerate(masks.get(name) or [None] * (len(span.tokens) - known + 1))
                ]
        return choices

    def _logprob_count(self, asked: int) -> int:
        return self._vocabulary if asked < 0 else asked

    def _prompt_logprobs(self) -> dict[str, Any]:
        finished = {}
        for name, (request, span) in self._scheduled.items():
            if request.params.prompt_logprobs is None or len(request.tokens) > request.prompt_length:
                continue
            if following := request.tokens[span.start + 1 : span.end + 1]:
                count = self._logprob_count(request.params.prompt_logprobs)
                rows = range(span.row, span.row + len(following))
                request.prompt_logprobs.append(self._sampler.rate(rows, following, count))
            if span.end >= request.prompt_length and request.prompt_logprobs:
                finished[name] = LogprobsTensors(*map(torch.cat, zip(*request.prompt_logprobs, strict=True)))
                request.prompt_logprobs = []
        return finished

    def _accept(self, choices: dict[str, list[Choice]], output: Any) -> None:
        """A draft counts while it equals the target's own choice, so the output is the same as without drafts."""
        every = [choice for some in choices.values() for choice in some]
        asked = [self._logprob_count(n) for choice in every if (n := choice.request.params.logprobs) is not None]
        column, *logprobs = self._sampler.choose(every, max(asked, default=None))
        # Adapters of different makes could round a close call differently.
        tokens = get_tp_group().broadcast_object(column.flatten().tolist())
        first = 0
        kept: list[int] = []
        for name, accepted in zip(output.req_ids, output.sampled_token_ids, strict=True):
            for token, draft in zip(
                tokens[first:], [*self._drafts.get(name, ()), None] * (name in choices), strict=False
            ):
                accepted.append(token)
                if token != draft or token < 0:
                    break
            if accepted and accepted[-1] < 0:
                accepted.clear()
                failures.mark(output, name)
            kept += range(first, first + len(accepted))
            first += len(choices.get(name, ()))
            self._requests[name].tokens += accepted
        if logprobs:
            starts = [0, *itertools.accumulate(map(len, output.sampled_token_ids))]
            output.logprobs = LogprobsLists(*(each.numpy()[kept] for each in logprobs), starts)

    def sample(self, grammars: Any) -> Any:
        names = list(self._scheduled)
        output = ModelRunnerOutput(names, [[] for _ in names], prompt_logprobs_dict=self._prompt_logprobs())
        if choices := self._choices(grammars):
            self._accept(choices, output)
        if self._drafter is not None:
            self._proposed = self._drafter.propose(self._scheduled, set(choices))
        return output

    def take_drafts(self) -> Any:
        proposed, self._proposed = self._proposed, {}
        return DraftTokenIds(list(proposed), list(proposed.values()))
