"""Changes to vLLM, which `_vllm/registration.py` applies once Torchwick is its platform."""

from collections.abc import Callable
from typing import Any

from _torchwick_startup.paths import HUB_SOURCE

from torchwick._patches.tools import around


def before_making_the_config(arguments: Any, *preparations: Callable[[Any], None]) -> None:
    """A platform is first asked about a model once vLLM has opened it, which is too late for a GGUF file."""

    @around(arguments.EngineArgs, "create_engine_config")
    def prepare_and_create(original: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        for prepare in preparations:
            prepare(given)
        return original(given, *args, **kwargs)


def leave_named_quantisations_to_us(arguments: Any) -> None:
    """Offline, vLLM at once looks a model up in the hub's cache, where "owner/name:Q4_K_M" is no repository."""

    @around(arguments, "get_model_path")
    def find(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        hub = HUB_SOURCE.fullmatch(str(model))
        return model if hub and hub["quantization"] else original(model, *args, **kwargs)


def after_making_the_scheduler(core: Any, finish: Callable[[Any], None]) -> None:
    """The scheduler's class is chosen before a worker has seen which kinds of state the model has."""

    # A new process loads its plugins inside `__init__`, which is too late to wrap that. It calls this one next.
    @around(core.EngineCore, "_initialize_effective_attention_block_size")
    def go_on_and_finish(original: Any, engine: Any) -> None:
        original(engine)
        finish(engine)


def add_adapters_before_their_requests(offline: Any, online: Any) -> None:
    """A bad adapter then fails its caller. vLLM would leave it to a step, whose failure ends the engine."""

    @around(offline.LLMEngine, "add_request")
    def add_both(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if adapter := _adapter_among(args, kwargs):
            engine.add_lora(adapter)
        return original(engine, *args, **kwargs)

    @around(online.AsyncLLM, "add_request")
    async def add_both_in_turn(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if adapter := _adapter_among(args, kwargs):
            await engine.add_lora(adapter)
        return await original(engine, *args, **kwargs)


def _adapter_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A request that is already made holds its own."""
    given = [getattr(each, "lora_request", each) for each in (*args, *kwargs.values())]
    return next((each for each in given if hasattr(each, "lora_int_id")), None)


def leave_mtp_heads_to_the_worker(mtp: Any) -> None:
    """vLLM would open the checkpoint again, as a model of a class of its own. Our worker reads the head itself."""
    mtp.MTPSpeculatorConfig.configure = classmethod(mtp.SpeculatorConfig.configure.__func__)


def fail_marked_requests(scheduling: Any) -> None:
    """vLLM's runners have no way to end a request with an error. Ours adds `failures` to its output."""

    @around(scheduling.Scheduler, "update_from_output")
    def update_and_fail(original: Any, scheduler: Any, step: Any, output: Any) -> Any:
        # Of the scheduler's lists of requests to fail, only this one has room for a message.
        scheduler.grammar_compile_error_reqs.update(getattr(output, "failures", {}))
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


def take_the_limits_of_messages_as_upper_bounds(anthropic: Any) -> None:
    """Agents send the same limits to any model.

    vLLM refuses a `max_tokens` past the context, and a budget for a model whose thoughts it cannot count.
    """

    @around(anthropic.AnthropicServingMessages, "create_messages")
    def fit_and_create(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.max_tokens = min(request.max_tokens, serving.model_config.max_model_len)
        markers = serving.engine_client.vllm_config.reasoning_config
        if request.thinking and request.thinking.type == "enabled" and not (markers and markers.enabled):
            request.thinking = None
        return original(serving, request, *args, **kwargs)


def after_making_the_responses_api(responses: Any, finish: Callable[[Any], None]) -> None:
    @around(responses.OpenAIServingResponses, "__init__")
    def make_and_finish(original: Any, serving: Any, *args: Any, **kwargs: Any) -> None:
        original(serving, *args, **kwargs)
        finish(serving)


def keep_the_calls_of_a_previous_response(responses: Any) -> None:
    """vLLM takes only its text, so the model would see a tool's result without the call."""

    @around(responses, "construct_input_messages")
    def construct(original: Any, *, request_input: Any, prev_response_output: Any = None, **kwargs: Any) -> Any:
        if prev_response_output:
            new = [{"role": "user", "content": request_input}] if isinstance(request_input, str) else request_input
            request_input = [*prev_response_output, *new]
        return original(request_input=request_input, **kwargs)
