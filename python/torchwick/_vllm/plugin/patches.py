"""Changes to vLLM, which `registration.py` applies once Torchwick is its platform."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from _torchwick_startup import serving
from _torchwick_startup.paths import HUB_SOURCE

from torchwick._patches.tools import around
from torchwick._vllm.server import announcing, bodies, hosts, lifetime, page, system_turns

_ENGINE_DIED = "torchwick: the server stops because its engine has ended; the log above has the cause"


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


def fail_marked_requests(core: Any) -> None:
    """vLLM's runners have no way to end a request with an error. Ours adds `failures` to its output."""

    @around(core.EngineCore, "_wait_for_output")
    def wait_and_fail(original: Any, engine: Any, future: Any) -> Any:
        output = original(engine, future)
        # Of the scheduler's lists of requests to fail, only this one has room for a message.
        engine.scheduler.grammar_compile_error_reqs.update(getattr(output, "failures", {}))
        return output


def refuse_tokens_that_the_model_lacks(rendering: Any) -> None:
    """A vision model's prompt may hold any of the tokenizer's tokens. One without an embedding would end the engine."""
    from vllm.exceptions import VLLMValidationError

    @around(rendering.BaseRenderer, "validate_token_ids")
    def validate(original: Any, renderer: Any, token_ids: Any, *, parameter: str | None = None) -> None:
        original(renderer, token_ids, parameter=parameter)
        if (largest := max(token_ids, default=0)) >= (vocabulary := renderer.model_config.get_vocab_size()):
            message = f"token id {largest} is past the model's vocabulary of {vocabulary}"
            raise VLLMValidationError(message, parameter=parameter)


def take_max_tokens_as_an_upper_bound(params: Any) -> None:
    """Agents send the same limit to any model. In every API, this class refuses one that is past the context."""

    @around(params.TokenizeParams, "__post_init__")
    def fit_and_check(original: Any, limits: Any) -> None:
        if None not in (both := (limits.max_output_tokens, limits.max_total_tokens)):
            object.__setattr__(limits, "max_output_tokens", min(both))
        original(limits)


def drop_a_budget_that_cannot_be_counted(anthropic: Any) -> None:
    """Agents send one to any model, and vLLM refuses it where it knows no marks around thoughts."""

    @around(anthropic.AnthropicServingMessages, "create_messages")
    def fit_and_create(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        markers = serving.engine_client.vllm_config.reasoning_config
        if request.thinking and request.thinking.type == "enabled" and not (markers and markers.enabled):
            request.thinking = None
        return original(serving, request, *args, **kwargs)


def merge_system_turns(rendering: Any) -> None:
    """vLLM merges them only where one is a developer's, or in the Messages API."""
    resolve = rendering.resolve_chat_template

    @around(rendering, "safe_apply_chat_template")
    def fit_and_apply(original: Any, model_config: Any, tokenizer: Any, conversation: Any, **kwargs: Any) -> Any:
        if template := resolve(tokenizer, kwargs.get("chat_template"), kwargs.get("tools"), model_config=model_config):
            conversation = system_turns.fitted(conversation, tokenizer, template)
        return original(model_config, tokenizer, conversation, **kwargs)


def after_making_the_responses_api(responses: Any, finish: Callable[[Any], None]) -> None:
    @around(responses.OpenAIServingResponses, "__init__")
    def make_and_finish(original: Any, serving: Any, *args: Any, **kwargs: Any) -> None:
        original(serving, *args, **kwargs)
        finish(serving)


def keep_the_turns_of_a_previous_response(responses: Any) -> None:
    """vLLM drops all its system turns along with its instructions, and its tool calls too."""

    @around(responses, "construct_input_messages")
    def construct(
        original: Any,
        *,
        request_input: Any,
        request_instructions: str | None = None,
        prev_msg: Any = None,
        prev_response_output: Any = None,
        **kwargs: Any,
    ) -> Any:
        if prev_response_output:
            new = [{"role": "user", "content": request_input}] if isinstance(request_input, str) else request_input
            request_input = [*prev_response_output, *new]
        turns = [turn for turn in prev_msg or () if not isinstance(turn, system_turns.Instructions)]
        if request_instructions:
            turns.insert(0, system_turns.Instructions(role="system", content=request_instructions))
        return turns + original(request_input=request_input, **kwargs)


def check_hosts_and_bodies(registering: Any) -> None:
    """`--middleware` would reach only `torchwick serve`, and vLLM loads an endpoint plugin only if it is named."""
    from vllm import envs

    @around(registering, "init_entrypoints_middleware")
    def add_ours_too(original: Any, arguments: Any, app: Any, *args: Any, **kwargs: Any) -> None:
        # The last to be added runs first, so a body is read only once the host and the API key have passed.
        app.add_middleware(bodies.CheckedBodies, most_bytes=envs.VLLM_HTTP_MAX_REQUEST_BODY_SIZE)
        original(arguments, app, *args, **kwargs)
        app.add_middleware(hosts.OwnNamesOnly, host=None if arguments.uds else arguments.host)


def add_the_chat_page(registering: Any) -> None:
    @around(registering, "init_entrypoints_middleware")
    def add_it_too(original: Any, arguments: Any, app: Any, supported_tasks: Any, *args: Any, **kwargs: Any) -> None:
        original(arguments, app, supported_tasks, *args, **kwargs)
        if "generate" in supported_tasks:
            page.add_to(app)


def say_when_serving_starts(launcher: Any) -> None:
    @around(launcher, "serve_http")
    async def serve(original: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
        saying = asyncio.create_task(announcing.say_once_started(app))
        try:
            return await original(app, *args, **kwargs)
        finally:
            saying.cancel()


def end_processes_with_their_parents(system: Any) -> None:
    """An engine would otherwise outlive a server that is killed, and keep the GPU's memory."""

    @around(system, "get_mp_context")
    def get_context(original: Any) -> Any:
        usual = original()
        starter = serving.engine_context() or usual

        def process(*, target: Any, **kwargs: Any) -> Any:
            return starter.Process(target=lifetime.Child(target), **kwargs)

        context = copy.copy(usual)
        context.Process = process
        return context


def fail_when_the_engine_dies(launcher: Any) -> None:
    """vLLM exits with status 0, and a supervisor restarts only what has failed."""

    @around(launcher, "serve_http")
    async def serve(original: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
        if (engine := app.state.engine_client) is None:
            return await original(app, *args, **kwargs)
        was_told_to_stop = False

        # An engine that has been shut down counts as errored too.
        @around(engine, "shutdown")
        def note_and_shut_down(shut_down: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal was_told_to_stop
            was_told_to_stop |= not engine.errored
            shut_down(*args, **kwargs)

        closing = await original(app, *args, **kwargs)
        if engine.errored and not was_told_to_stop:
            await closing
            raise SystemExit(_ENGINE_DIED)
        return closing


def fail_when_a_headless_engine_dies(command: Any) -> None:
    """This returns only once an engine or a worker has ended. A signal leaves it with an exception."""

    @around(command, "run_headless")
    def run_and_fail(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        raise SystemExit(_ENGINE_DIED)
