"""Stands in for transformers' token loop, after `generate()` has read and checked its arguments."""

import functools
import warnings
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from torchwick._hf.decoder import Decoder, Observer
from torchwick._hf.recordings import NotRecordableError, recordings_of
from torchwick._hf.request import Request, read_request

_transformers_loop = GenerationMixin._sample


def enable(model: Any) -> None:
    model._torchwick_optimized = True
    # generate() looks the loop up on the class, and `custom_generate` loses the tokenizer and the streamer.
    GenerationMixin._sample = _loop  # type: ignore[method-assign, assignment]


def context_length(model: Any) -> int | None:
    """Users who turn on RoPE scaling often leave `max_position_embeddings` as it was."""
    config = model.config.get_text_config()
    trained = getattr(config, "max_position_embeddings", None)
    # A model without a limit gives -1.
    if trained is None or trained <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if not rope.get("factor"):
        return int(trained)
    return int(max(trained, rope["factor"] * rope.get("original_max_position_embeddings", trained)))


def _check_prompt(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> None:
    context = context_length(model)
    if input_ids.numel() == 0 and arguments.get("inputs_embeds") is None:
        raise ValueError("the prompt is empty")
    if context and input_ids.shape[1] > context:
        raise ValueError(f"the prompt has {input_ids.shape[1]} tokens, and the model's context holds {context}")


def _start_decoder(model: Any, request: Request) -> Decoder | None:
    recordings = recordings_of(model)
    if recordings.refused:
        return None
    try:
        decoder = Decoder(model, recordings, request)
        decoder.start()
        return decoder
    except NotRecordableError as reason:
        recordings.refused = True
        warnings.warn(f"{type(model).__name__} generates through transformers' slower loop: {reason}", stacklevel=2)
        return None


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


@functools.wraps(_transformers_loop)
def _loop(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    request = None
    if getattr(model, "_torchwick_optimized", False) and model.device.type == "webgpu" and not synced_gpus:
        _check_prompt(model, input_ids, arguments)
        request = read_request(input_ids, logits_processor, stopping_criteria, generation_config, arguments)
    decoder = None if request is None else _start_decoder(model, request)
    if request is None or decoder is None:
        return _transformers_loop(
            model, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **arguments
        )

    sequences: Any = torch.cat([request.prompt, decoder.run(_observer(request, streamer))], dim=1).to(input_ids.device)
    if request.keeps_cache:
        decoder.cache.move_into(request.past)
    if streamer is not None:
        streamer.end()
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, past_key_values=request.past)
    return sequences
