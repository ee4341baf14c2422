"""Stands in for transformers' token loop, after `generate()` has read and checked its arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from torchwick._hf import slow_loop
from torchwick._hf.cache import CACHE_ARGUMENT
from torchwick._hf.decoder import Decoder, Observer
from torchwick._hf.recordings import recordings_of
from torchwick._hf.request import Request, read_request
from torchwick._hf.slow_loop import NeedsSlowLoopError

# The steps of transformers' loop that ours does in its own way.
_REPLACED_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")


def context_length(model: Any) -> int | None:
    """Users who turn on RoPE scaling often leave `max_position_embeddings` as it was."""
    config = model.config.get_text_config()
    trained = getattr(config, "max_position_embeddings", None)
    # A model without a limit gives -1.
    if trained is None or trained <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    # Llama 3's scaling and LongRoPE come with `max_position_embeddings` already extended.
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn") or not rope.get("factor"):
        return int(trained)
    return int(max(trained, rope["factor"] * rope.get("original_max_position_embeddings", trained)))


def _check_prompt(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> None:
    context = context_length(model)
    if input_ids.numel() == 0 and arguments.get("inputs_embeds") is None:
        raise ValueError("the prompt is empty")
    if context and input_ids.shape[1] > context:
        raise ValueError(f"the prompt has {input_ids.shape[1]} tokens, and the model's context holds {context}")


def _is_transformers_own(method: Any) -> bool:
    """By its code and by what that decorates, since decorators copy `__module__`."""
    layers = (getattr(method, "__func__", method), inspect.unwrap(method))
    return all(getattr(each, "__globals__", {}).get("__name__", "").startswith("transformers.") for each in layers)


def _check_methods(model: Any) -> None:
    """Those of transformers' own models change nothing about plain text. Any other might, as PEFT's prompts do."""
    for name in _REPLACED_METHODS:
        if not _is_transformers_own(getattr(model, name)):
            raise NeedsSlowLoopError(f"its `{name}` is overridden")


def _observer(request: Request, streamer: Any) -> Observer | None:
    if streamer is None and not request.host_criteria:
        return None
    sequences = request.prompt

    def observe(tokens: list[int]) -> list[int]:
        nonlocal sequences
        column = torch.tensor(tokens, device="cpu")
        if streamer is not None:
            streamer.put(column)
        if request.host_criteria:
            sequences = torch.cat([sequences, column[:, None]], dim=1)
        return [
            row for criterion in request.host_criteria for row in criterion(sequences, None).nonzero()[:, 0].tolist()
        ]

    return observe


def sample(
    transformers_loop: Callable[..., Any],
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    _check_prompt(model, input_ids, arguments)
    try:
        if synced_gpus:
            raise NeedsSlowLoopError("it was asked for `synced_gpus`")
        _check_methods(model)
        request = read_request(input_ids, logits_processor, stopping_criteria, generation_config, arguments)
        decoder = Decoder(model, recordings_of(model), request)
        decoder.start()
    except NeedsSlowLoopError as error:
        reason = str(error)
        decoder = None
    if decoder is None:
        slow_loop.warn(model, reason)
        return transformers_loop(
            model, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **arguments
        )

    sequences: Any = torch.cat([request.prompt, decoder.run(_observer(request, streamer))], dim=1).to(input_ids.device)
    if request.keeps_cache:
        decoder.cache.move_into(request.past)
    if streamer is not None:
        streamer.end()
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE_ARGUMENT: request.past})
    return sequences
