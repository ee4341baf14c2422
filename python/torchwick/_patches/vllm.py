"""Changes to vLLM, which `_vllm/registration.py` applies once Torchwick is its platform."""

from collections.abc import Callable
from typing import Any

from torchwick._patches.tools import around


def before_making_the_config(arguments: Any, prepare: Callable[[Any], None]) -> None:
    """A platform is first asked about a model once vLLM has opened it, which is too late for a GGUF file."""

    @around(arguments.EngineArgs, "create_engine_config")
    def prepare_and_create(original: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(given)
        return original(given, *args, **kwargs)


def after_starting_the_engine(core: Any, finish: Callable[[Any], None]) -> None:
    """The scheduler's class is chosen before a worker has seen which kinds of state the model has."""

    @around(core.EngineCore, "__init__")
    def start_and_finish(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        finish(engine)


def leave_mtp_heads_to_the_worker(mtp: Any) -> None:
    """vLLM would open the checkpoint again, as a model of a class of its own. Our worker reads the head itself."""
    mtp.MTPSpeculatorConfig.configure = classmethod(mtp.SpeculatorConfig.configure.__func__)


def fail_requests_without_a_token(scheduling: Any) -> None:
    """vLLM's runners have no way to end a request with an error. Ours marks it in `num_nans_in_logits`."""
    from vllm.outputs import RequestError

    no_token = RequestError(
        code="generation_error",
        message="no token can be chosen: the model's logits are not finite, or none is allowed. "
        "If the model runs in float16, try --dtype bfloat16",
    )

    @around(scheduling.Scheduler, "update_from_output")
    def update_and_fail(original: Any, scheduler: Any, step: Any, output: Any) -> Any:
        # Of the scheduler's lists of requests to fail, only this one has room for a message.
        scheduler.grammar_compile_error_reqs.update(dict.fromkeys(output.num_nans_in_logits or (), no_token))
        return original(scheduler, step, output)


def refuse_tokens_that_the_model_lacks(rendering: Any) -> None:
    """vLLM lets a prompt hold any of the tokenizer's tokens. One without an embedding would end the engine."""
    from vllm.exceptions import VLLMValidationError

    @around(rendering.BaseRenderer, "validate_token_ids")
    def validate(original: Any, renderer: Any, token_ids: Any, *, parameter: str | None = None) -> None:
        original(renderer, token_ids, parameter=parameter)
        if (largest := max(token_ids, default=0)) >= (vocabulary := renderer.model_config.get_vocab_size()):
            message = f"token id {largest} is past the model's vocabulary of {vocabulary}"
            raise VLLMValidationError(message, parameter=parameter)
