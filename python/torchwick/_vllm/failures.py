"""Ends, with an error, a request that has no token to choose. vLLM's runners have no way to do so."""

from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler

_NO_TOKEN = RequestError(
    code="generation_error",
    message="no token can be chosen: the model's logits are not finite, or none is allowed. "
    "If the model runs in float16, try --dtype bfloat16",
)


def mark(output: Any, request: str) -> None:
    output.num_nans_in_logits = (output.num_nans_in_logits or {}) | {request: 1}
    output.prompt_logprobs_dict.pop(request, None)


def teach_scheduler() -> None:
    update = Scheduler.update_from_output

    def update_and_fail(scheduler: Any, step: Any, output: Any) -> Any:
        # Of the scheduler's lists of requests to fail, only this one has room for a message.
        scheduler.grammar_compile_error_reqs.update(dict.fromkeys(output.num_nans_in_logits or (), _NO_TOKEN))
        return update(scheduler, step, output)

    Scheduler.update_from_output = update_and_fail
