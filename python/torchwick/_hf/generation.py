"""Stands in for transformers' token loop, after `generate()` has read and checked its arguments."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from torchwick._decoding.generation import Generation, Observer
from torchwick._hf import cache, cache_dtype, pictures, slow_loop, stored_caches, whisper
from torchwick._hf.drafts import Assistance, Drafting
from torchwick._hf.encoder_decoder import DecoderForward, Source
from torchwick._hf.forward import Forward
from torchwick._hf.processors import check_processors, force_scores, sampling_for
from torchwick._hf.request import Call, read_call, with_eager_prefill
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT, is_known_cache
from torchwick._hf.stepping.known_code import is_transformers_own
from torchwick._hf.traits import context_length
from torchwick._weights.structure import without_peft

# The steps of transformers' loop that ours does in its own way.
_REPLACED_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
# In some models, the tokens of an image all see each other.
_TYPES_FOR_MASKS = {"token_type_ids", "mm_token_type_ids"}


def _check_prompt(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> None:
    context = context_length(model)
    if input_ids.numel() == 0 and arguments.get("inputs_embeds") is None:
        raise ValueError("the prompt is empty")
    if context and input_ids.shape[1] > context:
        raise ValueError(f"the prompt has {input_ids.shape[1]} tokens, and the model's context holds {context}")


def _check_methods(model: Any) -> None:
    """Any but transformers' own might change the text, as PEFT's prompts do."""
    for name in _REPLACED_METHODS:
        if not is_transformers_own(getattr(model, name)):
            raise NeedsSlowLoopError(f"its `{name}` is overridden")


def _observer(call: Call, streamer: Any) -> Observer | None:
    if streamer is None and not call.host_criteria:
        return None
    sequences = call.prompts.tokens

    def observe(tokens: list[int]) -> list[int]:
        nonlocal sequences
        column = torch.tensor(tokens, device="cpu")
        if streamer is not None:
            streamer.put(column)
        if call.host_criteria:
            sequences = torch.cat([sequences, column[:, None]], dim=1)
        return [row for criterion in call.host_criteria for row in criterion(sequences, None).nonzero()[:, 0].tolist()]

    return observe


def takes_fast_path(model: Any) -> bool:
    try:
        _check_methods(model)
        Forward(model, torch.zeros(1, 1, device="cpu"))
    except NeedsSlowLoopError:
        return False
    return True


def quantize_cache(model: Any) -> None:
    """A model whose heads do not suit that is refused now, and stays as it was."""
    model = without_peft(model)
    cache_dtype.set_quantizes_cache(model, True)
    try:
        with torch.no_grad():
            takes_fast_path(model)
    except ValueError:
        cache_dtype.set_quantizes_cache(model, False)
        raise


def can_keep_cache(model: Any) -> bool:
    """Whether a later call can go on from a cache. transformers' own loop is trusted only with keys."""
    return takes_fast_path(model) or cache.holds_only_keys(transformers.DynamicCache(config=model.config))


def _outgrows(limit: int | None, before: int, after: int) -> bool:
    return limit is not None and before <= limit < after


def _prefill_eagerly(model: Any, input_ids: torch.Tensor, config: Any, arguments: dict[str, Any], filled: Any) -> Any:
    """The model's own first pass, which knows where its images go and what their tokens may see."""
    arguments = arguments | {CACHE_ARGUMENT: filled}
    known, cut = cache.length_of(filled), arguments.keys() & _TYPES_FOR_MASKS
    if not known or not cut or input_ids.numel() == 0:
        return model._prefill(input_ids, config, arguments)
    # transformers cuts the types down to the new tokens, and its mask then looks them up from the first of all.
    options = {"next_sequence_length": input_ids.shape[1] - known, "is_first_iteration": True}
    inputs = model.prepare_inputs_for_generation(input_ids, **options, **arguments)
    whole = {name: arguments[name].to(model.device) for name in cut if arguments[name] is not None}
    return model(**inputs | whole, return_dict=True)


def _check_cache(forward: Forward, call: Call) -> None:
    """A latent that we cannot expand ourselves is cached as full keys. Only our loop can go on from those."""
    refusal = NeedsSlowLoopError("its cache holds something else than the keys that it attends to")
    if not forward.caches_its_keys and not call.is_plain_text:
        raise refusal
    try:
        cache.check_fit(call.cache, forward.shapes, len(call.prompts.tokens))
    except ValueError:
        if forward.caches_its_keys:
            raise
        raise refusal from None


def _suited_to(forward: Forward, call: Call, config: Any) -> Call:
    """Unknown code may mix a prompt's tokens, or look at its last one. So it gets the shapes of transformers' loop."""
    if not config.use_cache and _outgrows(forward.rope_changes_at, 0, call.prompts.max_length - 1):
        raise NeedsSlowLoopError("its cache is turned off, so each step would turn all keys by its long RoPE")
    return with_eager_prefill(call, config) if forward.has_unknown_code or forward.cross_caches else call


def _start(
    forward: Forward,
    call: Call,
    drafting: Drafting | None,
    prefill_eagerly: Callable[[Any], Any],
    embed_or_prefill: Callable[[Callable[[], Any]], Any],
) -> Generation:
    """Queues the prefill. Raises NeedsSlowLoopError only before anything that a caller could see has happened."""
    prompts = call.prompts
    if call.keeps_cache or not call.is_plain_text:
        _check_cache(forward, call)
    may_restart = _outgrows(forward.restarts_after, call.known, prompts.max_length - 1)
    if may_restart and not call.is_plain_text:
        raise NeedsSlowLoopError("it reads the text again when that outgrows its short RoPE")
    known = 0 if _outgrows(forward.restarts_after, call.known, prompts.length) else call.known
    prompts.may_forget = not call.keeps_cache or cache.keeps_only_windows(call.cache, forward.shapes)
    # The caller's cache gets the prompt with the reply, rounded as our state is.
    filled, outputs = call.cache if call.is_plain_text else cache.copy_of(call.cache), None
    # A step's own positions would choose between short and long RoPE.
    if call.has_pictures and not (forward.has_unknown_code or forward.cross_caches or forward.rope_changes_at):
        outputs = embed_or_prefill(lambda: prefill_eagerly(filled))
        if type(outputs) is dict:
            prompts.embedded, outputs = outputs, None
    is_eager = not (call.is_plain_text or prompts.embedded)
    known = prompts.length if is_eager else known

    generation = Generation(forward, prompts, drafting.start(forward, call, known) if drafting else None)
    if known and call.is_plain_text and not may_restart:
        cache.share_keys(call.cache, generation.state)
    generation.prepare(known)
    logits = (outputs or prefill_eagerly(filled)).logits[:, -1] if is_eager else None
    if known:
        cache.read_from(filled, generation.state, prompts.may_forget)
    generation.prefill(known, logits)
    return generation


def sample(*args: Any, **kwargs: Any) -> Any:
    """In either loop, a cache that was passed in changes only if the call succeeds."""
    given = kwargs.get(CACHE_ARGUMENT)
    is_guarded = cache.was_passed_in(given) and is_known_cache(given)
    with cache.restored_on_failure(given) if is_guarded else contextlib.nullcontext():
        return _sample(*args, **kwargs)


def _sample(
    transformers_loop: Callable[..., Any],
    assistance: Assistance | None,
    model: Any,
    /,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """With `assistance`, it stands in for assisted decoding."""
    _check_prompt(model, input_ids, arguments)
    try:
        has_encoder = model.config.is_encoder_decoder
        if has_encoder and assistance:
            raise NeedsSlowLoopError("it is an encoder-decoder model, and was asked for drafts")
        drafting = Drafting(model, generation_config, assistance) if assistance else None
        if synced_gpus:
            raise NeedsSlowLoopError("it was asked for `synced_gpus`")
        _check_methods(model)
        source = Source(model, input_ids, generation_config, arguments) if has_encoder else None
        processors, rules = whisper.split(logits_processor, input_ids) if source else (logits_processor, None)
        check_processors(processors, input_ids.shape[1])
        causal_arguments = source.as_causal_arguments() if source else arguments
        call = read_call(model, input_ids, stopping_criteria, generation_config, causal_arguments)
        offsets, uncounted = call.prompts.offsets, call.prompts.length - input_ids.shape[1]
        forward = DecoderForward(model, offsets, source) if source else Forward(model, offsets)
        call.prompts.sampling = sampling_for(
            processors, generation_config, len(input_ids), uncounted, forward.vocabulary
        )
        call.prompts.timestamps = rules
        call = _suited_to(forward, call, generation_config)
        if call.known:
            stored_caches.migrate(call.cache, model, forward.shapes)
        prefill_eagerly = functools.partial(_prefill_eagerly, model, input_ids, generation_config, arguments)
        embed_or_prefill = functools.partial(
            pictures.embed_or_prefill,
            model,
            mask=arguments.get("attention_mask"),
            columns=call.prompts.length - call.known,
        )
        generation = _start(forward, call, drafting, source.prefilled if source else prefill_eagerly, embed_or_prefill)
    except NeedsSlowLoopError as error:
        reason = str(error)
        generation = None
    if generation is None:
        slow_loop.warn(model, reason)
        return transformers_loop(
            model, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **arguments
        )

    if source:
        whisper.detect_silence(logits_processor, input_ids, source.outputs.logits[:, -1])
    tokens = generation.run(_observer(call, streamer))
    sequences: Any = torch.cat([call.prompts.tokens, tokens], dim=1).to(input_ids.device)
    if call.keeps_cache:
        length = call.prompts.length + tokens.shape[1] - 1
        if _outgrows(forward.restarts_after, call.known, length):
            cache.empty(call.cache)
        if drafting:
            drafting.pause(call, tokens)
        cache.move_into(call.cache, generation.state, length)
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return sequences
    scores, logits = tree_map_only(torch.Tensor, lambda each: each.to(input_ids.device), generation.scores())
    scores = scores and force_scores(processors, input_ids.shape[1], scores)
    kind, kept = (
        (GenerateEncoderDecoderOutput, source.finished_cache()) if source else (GenerateDecoderOnlyOutput, call.cache)
    )
    return kind(sequences=sequences, scores=scores, logits=logits, **{CACHE_ARGUMENT: kept})
