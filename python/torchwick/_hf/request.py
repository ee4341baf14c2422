"""Reads what transformers prepared for its own loop, to see whether ours can do the same."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from torchwick._decoding.sampling import Settings
from torchwick._extension import native
from torchwick._hf.attention import is_plain_cache
from torchwick._hf.cache import CACHE_ARGUMENT
from torchwick._hf.slow_loop import NeedsSlowLoopError

# In the order in which they are applied, with the setting that each holds.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: "min_length",
    transformers.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_HOST_CRITERIA = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
# The tokenizer comes with `stop_strings`, and only their criterion uses it.
_MODEL_ARGUMENTS = {"tokenizer", "attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "logits_to_keep"}
_EXTRA_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass
class Request:
    """Its tensors are on the CPU."""

    prompt: torch.Tensor
    starts: torch.Tensor
    settings: Settings
    max_length: int
    end_tokens: list[int]
    padding: int | None
    host_criteria: list[Any]
    past: Any
    keeps_cache: bool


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
        else:
            setattr(settings, name, getattr(processor, name))
    return settings


def _on_host(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """In one readback."""
    copies = iter(native.download_all([tensor for tensor in tensors if tensor.device.type == "webgpu"]))
    return [next(copies) if tensor.device.type == "webgpu" else tensor.cpu() for tensor in tensors]


def _row_starts(prompt: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Each row's first column that is not padding."""
    if mask.shape != prompt.shape or positions.shape not in (prompt.shape, prompt[:1].shape):
        raise NeedsSlowLoopError("its mask or its position ids do not have the prompt's shape")
    starts = (mask == 0).sum(1, keepdim=True)
    counted = torch.arange(prompt.shape[1], device="cpu") - starts
    if not (mask.bool().equal(counted >= 0) and mask[:, -1].all()):
        raise NeedsSlowLoopError("its prompts are not padded on the left")
    if not positions.expand_as(prompt).equal(counted.clamp(min=0)):
        raise NeedsSlowLoopError("its position ids do not count from each prompt's start")
    return starts


def _check_criteria(criteria: list[Any]) -> None:
    kinds = [type(criterion) for criterion in criteria]
    known = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria, *_HOST_CRITERIA)
    if unknown := [kind.__name__ for kind in kinds if kind not in known]:
        raise NeedsSlowLoopError(f"it was given a {unknown[0]}")
    if transformers.MaxLengthCriteria not in kinds or kinds.count(transformers.EosTokenCriteria) > 1:
        raise NeedsSlowLoopError("it has no maximum length, or several sets of end tokens")


def _check_arguments(given: set[str], config: Any) -> None:
    if others := sorted(given - _MODEL_ARGUMENTS):
        raise NeedsSlowLoopError(f"it was given `{others[0]}`")
    if "position_ids" not in given:
        raise NeedsSlowLoopError("its forward pass takes no `position_ids`")
    if config.return_dict_in_generate and (extras := [name for name in _EXTRA_OUTPUTS if getattr(config, name)]):
        raise NeedsSlowLoopError(f"it was asked for `{extras[0]}`")


def _check_kept_cache(past: Any, config: Any, prompt_length: int) -> None:
    if not is_plain_cache(past):
        raise NeedsSlowLoopError("its cache is not a plain DynamicCache")
    if not config.use_cache or past.get_seq_length() >= prompt_length:
        raise NeedsSlowLoopError("its cache is turned off, or is not for the start of the prompt")


def read_request(
    input_ids: torch.Tensor, processors: list[Any], criteria: list[Any], config: Any, arguments: dict[str, Any]
) -> Request:
    given = {name for name, value in arguments.items() if value is not None}
    _check_arguments(given, config)
    _check_criteria(criteria)
    settings = _settings(processors, bool(config.do_sample), input_ids.shape[1])
    lengths = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
    ends = [each.eos_token_id for each in criteria if type(each) is transformers.EosTokenCriteria]
    past: Any = arguments.get(CACHE_ARGUMENT)
    keeps_cache = past is not None and (config.return_dict_in_generate or getattr(past, "_is_user_defined", False))
    if keeps_cache:
        _check_kept_cache(past, config, input_ids.shape[1])

    delayed = [processor.eos_token_id for processor in processors if hasattr(processor, "eos_token_id")]
    no_tokens = torch.zeros(0, device="cpu")
    padding = config._pad_token_tensor if ends else None
    # Some versions of transformers drop a mask that hides nothing.
    mask = arguments["attention_mask"] if "attention_mask" in given else torch.ones(input_ids.shape, device="cpu")
    prompt, mask, positions, padding, end_tokens, *delayed = _on_host(
        *(input_ids, mask, arguments["position_ids"]),
        *(no_tokens if padding is None else padding, ends[0] if ends else no_tokens, *delayed),
    )
    if any(each.flatten().tolist() != end_tokens.flatten().tolist() for each in delayed):
        raise NeedsSlowLoopError("its minimum length holds back other tokens than its end tokens")
    return Request(
        prompt=prompt.long(),
        starts=_row_starts(prompt, mask, positions),
        settings=settings,
        max_length=min(lengths),
        end_tokens=end_tokens.flatten().tolist(),
        padding=int(padding) if padding.numel() else None,
        host_criteria=[each for each in criteria if type(each) in _HOST_CRITERIA],
        past=past,
        keeps_cache=keeps_cache,
    )
