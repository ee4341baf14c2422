"""Reads what transformers prepared for its own loop, to see whether ours can do the same."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from torchwick._decoding.decoder import Request
from torchwick._decoding.sampling import Settings
from torchwick._extension import native
from torchwick._hf.cache import length_of, was_passed_in
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT, is_known_cache
from torchwick._weights.structure import has_tower

# In the order in which they are applied, with the setting that each holds.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: "min_length",
    transformers.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    transformers.SuppressTokensLogitsProcessor: "suppress_tokens",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_HOST_CRITERIA = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
# The tokenizer comes with `stop_strings`, and only their criterion uses it.
_MODEL_ARGUMENTS = {"tokenizer", "attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "logits_to_keep"}
# These matter only to the prompt, which the model then reads in its own way.
_PROMPT_ARGUMENTS = re.compile(
    r"inputs_embeds|mm_encoder_outputs|pixel_\w+|(image|video)_(grid_thw|sizes|position_ids)|spatial_shapes"
    r"|second_per_grid_ts|num_frames_per_video|input_features(_mask)?|(moe_)?mm_token_type_ids"
)
_EXTRA_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass
class Call:
    """A request, and what else a call of `generate()` asks for."""

    request: Request
    host_criteria: list[Any]
    cache: Any
    # Whether the caller gave the cache, or gets it back.
    keeps_cache: bool
    # The slots that the cache holds already.
    known: int
    # Whether the prompt is only tokens, whose positions count up.
    is_plain_text: bool


def _settings(processors: list[Any], draws: bool, prompt_length: int) -> Settings:
    kinds = [type(processor) for processor in processors]
    if unknown := [kind.__name__ for kind in kinds if kind not in _PROCESSORS]:
        raise NeedsSlowLoopError(f"it was given a {unknown[0]}")
    if kinds != [kind for kind in _PROCESSORS if kind in kinds]:
        raise NeedsSlowLoopError("its logits processors repeat, or are not in transformers' order")
    settings = Settings(draws)
    for processor in processors:
        if (ignored := getattr(processor, "prompt_ignore_length", None)) is not None:
            settings.unpenalized = torch.as_tensor(ignored).flatten().tolist()
        unusual = max(settings.unpenalized) > prompt_length or getattr(processor, "min_tokens_to_keep", 1) != 1
        if unusual or getattr(processor, "filter_value", -torch.inf) != -torch.inf:
            raise NeedsSlowLoopError(f"its {type(processor).__name__} has unusual settings")
        name = _PROCESSORS[type(processor)]
        if name == "min_new_tokens":
            settings.min_length = max(settings.min_length, processor.prompt_length_to_skip + processor.min_new_tokens)
        elif name == "suppress_tokens":
            settings.suppressed = processor.suppress_tokens.tolist()
        else:
            setattr(settings, name, getattr(processor, name))
    return settings


def _on_host(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """In one readback."""
    copies = iter(native.download_all([tensor for tensor in tensors if tensor.device.type == "webgpu"]))
    return [next(copies) if tensor.device.type == "webgpu" else tensor.cpu() for tensor in tensors]


def _row_starts(mask: torch.Tensor, positions: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """Each row's first column that is not padding."""
    if mask.shape != shape or positions.dim() < 2 or positions.shape[-2:] not in (shape, (1, shape[1])):
        raise NeedsSlowLoopError("its mask or its position ids do not have the prompt's shape")
    starts = (mask == 0).sum(1, keepdim=True)
    if not (mask.bool().equal(torch.arange(shape[1], device="cpu") >= starts) and mask[:, -1].all()):
        raise NeedsSlowLoopError("its prompts are not padded on the left")
    return starts


def _check_criteria(criteria: list[Any]) -> None:
    kinds = [type(criterion) for criterion in criteria]
    known = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria, *_HOST_CRITERIA)
    if unknown := [kind.__name__ for kind in kinds if kind not in known]:
        raise NeedsSlowLoopError(f"it was given a {unknown[0]}")
    if transformers.MaxLengthCriteria not in kinds or kinds.count(transformers.EosTokenCriteria) > 1:
        raise NeedsSlowLoopError("it has no maximum length, or several sets of end tokens")


def _prompt_arguments(model: Any, given: dict[str, Any]) -> set[str]:
    # In a model without a tower, token types have an embedding, which each new token needs too.
    types = {"token_type_ids"} if has_tower(model) else set()
    names = {name for name in given if _PROMPT_ARGUMENTS.fullmatch(name) or name in types}
    if others := sorted(given.keys() - names - _MODEL_ARGUMENTS):
        raise NeedsSlowLoopError(f"it was given `{others[0]}`")
    # Processors give these types for plain text too, where they mark nothing.
    return {name for name in names if not name.endswith("mm_token_type_ids")}


def _check_arguments(given: dict[str, Any], config: Any) -> None:
    if isinstance(given.get(CACHE_ARGUMENT), transformers.QuantizedCache):
        raise NeedsSlowLoopError("it was asked for transformers' quantised cache")
    if "position_ids" not in given:
        raise NeedsSlowLoopError("its forward pass takes no `position_ids`")
    if config.return_dict_in_generate and (extras := [name for name in _EXTRA_OUTPUTS if getattr(config, name)]):
        raise NeedsSlowLoopError(f"it was asked for `{extras[0]}`")


def _check_cache(cache: Any, config: Any, length: int) -> None:
    if not is_known_cache(cache):
        raise NeedsSlowLoopError("its cache is not a plain DynamicCache")
    if not config.use_cache or length_of(cache) >= length:
        raise NeedsSlowLoopError("its cache is turned off, or is not for the start of the prompt")


def with_eager_prefill(call: Call, config: Any) -> Call:
    """The same call, whose prompt the model is to read in its own way."""
    _check_cache(call.cache, config, call.request.length)
    return dataclasses.replace(call, is_plain_text=False)


def read_call(
    model: Any,
    input_ids: torch.Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    arguments: dict[str, Any],
) -> Call:
    given = {name: value for name, value in arguments.items() if value is not None}
    if not given.get("mm_encoder_outputs", True):
        del given["mm_encoder_outputs"]
    has_only_tokens = not _prompt_arguments(model, given)
    _check_arguments(given, config)
    _check_criteria(criteria)
    rows, length = given.get("inputs_embeds", input_ids).shape[:2]
    # transformers' lengths leave out a prompt that came as embeddings.
    uncounted = length - input_ids.shape[1]
    settings = _settings(processors, bool(config.do_sample), input_ids.shape[1])
    settings.min_length += uncounted
    lengths = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
    ends = [each.eos_token_id for each in criteria if type(each) is transformers.EosTokenCriteria]
    cache: Any = arguments.get(CACHE_ARGUMENT)
    keeps_cache = cache is not None and (config.return_dict_in_generate or was_passed_in(cache))
    if keeps_cache:
        _check_cache(cache, config, length)
    known = length_of(cache) if keeps_cache else 0

    delayed = [processor.eos_token_id for processor in processors if hasattr(processor, "eos_token_id")]
    no_tokens = torch.zeros(0, device="cpu")
    padding = config._pad_token_tensor if ends else None
    # Some versions of transformers drop a mask that hides nothing.
    mask = given["attention_mask"] if "attention_mask" in given else torch.ones(rows, length, device="cpu")
    prompt, mask, positions, padding, end_tokens, *delayed = _on_host(
        *(input_ids, mask, given["position_ids"]),
        *(no_tokens if padding is None else padding, ends[0] if ends else no_tokens, *delayed),
    )
    if any(each.flatten().tolist() != end_tokens.flatten().tolist() for each in delayed):
        raise NeedsSlowLoopError("its minimum length holds back other tokens than its end tokens")
    starts = _row_starts(mask, positions, (rows, length))
    if positions.is_floating_point():
        raise NeedsSlowLoopError("its position ids are not whole numbers")
    offsets = (positions.long() - torch.arange(length, device="cpu")).expand(*positions.shape[:-2], rows, length)
    counts_up = bool(((offsets == offsets[..., -1:]) | (mask == 0))[..., known:].all())

    host_criteria = [each for each in criteria if type(each) in _HOST_CRITERIA]
    request = Request(
        prompt=prompt.long(),
        length=length,
        starts=starts,
        offsets=offsets[..., -1:].contiguous(),
        settings=settings,
        max_length=min(lengths) + uncounted,
        end_tokens=end_tokens.flatten().tolist(),
        padding=int(padding) if padding.numel() else None,
        keeps_state_at_any_end=bool(keeps_cache and host_criteria),
    )
    call = Call(request, host_criteria, cache, keeps_cache, known, is_plain_text=True)
    return call if has_only_tokens and counts_up else with_eager_prefill(call, config)
