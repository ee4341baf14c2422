"""Reads what transformers prepared for its own loop, to see whether ours can do the same."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from torchwick._extension import native
from torchwick._hf.attention import is_plain_cache
from torchwick._hf.sampling import Settings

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
_MODEL_ARGUMENTS = {"attention_mask", "position_ids", "past_key_values", "use_cache", "logits_to_keep"}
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


def _settings(processors: list[Any], draws: bool) -> Settings | None:
    kinds = [type(processor) for processor in processors]
    if kinds != [kind for kind in _PROCESSORS if kind in kinds]:
        return None
    settings = Settings(draws)
    for processor in processors:
        unusual = getattr(processor, "prompt_ignore_length", None) or getattr(processor, "min_tokens_to_keep", 1) != 1
        if unusual or getattr(processor, "filter_value", -torch.inf) != -torch.inf:
            return None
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


def _row_starts(prompt: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor | None:
    """None unless all padding is on the left, and positions count from its end."""
    if mask.shape != prompt.shape or positions.shape != prompt.shape:
        return None
    starts = (mask == 0).sum(1, keepdim=True)
    counted = torch.arange(prompt.shape[1], device="cpu") - starts
    usual = mask.bool().equal(counted >= 0) and positions.equal(counted.clamp(min=0))
    return starts if usual and mask[:, -1].all() else None


def read_request(
    input_ids: torch.Tensor, processors: list[Any], criteria: list[Any], config: Any, arguments: dict[str, Any]
) -> Request | None:
    given = {name for name, value in arguments.items() if value is not None}
    settings = _settings(processors, bool(config.do_sample))
    lengths = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
    ends = [each.eos_token_id for each in criteria if type(each) is transformers.EosTokenCriteria]
    host_criteria = [each for each in criteria if type(each) in _HOST_CRITERIA]
    if settings is None or not lengths or len(ends) > 1 or len(lengths + ends + host_criteria) != len(criteria):
        return None
    if "position_ids" not in given or not given <= _MODEL_ARGUMENTS:
        return None
    if config.return_dict_in_generate and any(getattr(config, name) for name in _EXTRA_OUTPUTS):
        return None
    past: Any = arguments.get("past_key_values")
    keeps_cache = past is not None and (config.return_dict_in_generate or getattr(past, "_is_user_defined", False))
    if keeps_cache and not (config.use_cache and is_plain_cache(past) and past.get_seq_length() < input_ids.shape[1]):
        return None

    delayed = [processor.eos_token_id for processor in processors if hasattr(processor, "eos_token_id")]
    no_tokens = torch.zeros(0, device="cpu")
    padding = config._pad_token_tensor if ends else None
    # Some versions of transformers drop a mask that hides nothing.
    mask = arguments["attention_mask"] if "attention_mask" in given else torch.ones(input_ids.shape, device="cpu")
    prompt, mask, positions, padding, end_tokens, *delayed = _on_host(
        *(input_ids, mask, arguments["position_ids"]),
        *(no_tokens if padding is None else padding, ends[0] if ends else no_tokens, *delayed),
    )
    starts = _row_starts(prompt, mask, positions)
    if starts is None or any(each.flatten().tolist() != end_tokens.flatten().tolist() for each in delayed):
        return None
    return Request(
        prompt=prompt.long(),
        starts=starts,
        settings=settings,
        max_length=min(lengths),
        end_tokens=end_tokens.flatten().tolist(),
        padding=int(padding) if padding.numel() else None,
        host_criteria=host_criteria,
        past=past,
        keeps_cache=keeps_cache,
    )
