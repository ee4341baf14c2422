"""Reads what transformers prepared for its own loop, to see whether ours can do the same."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from torchwick._decoding.generation import Prompts
from torchwick._extension import core, native
from torchwick._hf.cache import length_of, was_passed_in
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT, is_known_cache
from torchwick._weights.structure import has_tower

_HOST_CRITERIA = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
# The tokenizer comes with `stop_strings`, and only their criterion uses it.
_MODEL_ARGUMENTS = {"tokenizer", "attention_mask", "position_ids", CACHE_ARGUMENT, "use_cache", "logits_to_keep"}
# These matter only to the prompt, which the model then reads in its own way.
_PROMPT_ARGUMENTS = re.compile(
    r"inputs_embeds|mm_encoder_outputs|pixel_\w+|(image|video)_(grid_thw|sizes|position_ids)|spatial_shapes"
    r"|second_per_grid_ts|num_frames_per_video|input_features(_mask)?|(moe_)?mm_token_type_ids"
)
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


@dataclass
class Call:
    """The prompts, and what else a call of `generate()` asks for."""

    prompts: Prompts
    host_criteria: list[Any]
    cache: Any
    # The slots that the cache holds already.
    known: int
    # Whether the prompt is only tokens, whose positions count up.
    is_plain_text: bool
    # Whether it has tokens, and pictures or sounds in the place of some.
    has_pictures: bool = False

    @property
    def keeps_cache(self) -> bool:
        """Whether the caller gave the cache, or gets it back."""
        return self.prompts.keeps_state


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
    _check_cache(call.cache, config, call.prompts.length)
    return dataclasses.replace(call, is_plain_text=False)


def read_call(
    model: Any,
    input_ids: torch.Tensor,
    criteria: list[Any],
    config: Any,
    arguments: dict[str, Any],
) -> Call:
    """Its sampling is left to `sampling_for`, which needs the vocabulary that the model's logits show."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if not given.get("mm_encoder_outputs", True):
        del given["mm_encoder_outputs"]
    has_only_tokens = not _prompt_arguments(model, given)
    _check_arguments(given, config)
    _check_criteria(criteria)
    rows, length = given.get("inputs_embeds", input_ids).shape[:2]
    # transformers' lengths leave out a prompt that came as embeddings.
    uncounted = length - input_ids.shape[1]
    lengths = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
    ends = [each.eos_token_id for each in criteria if type(each) is transformers.EosTokenCriteria]
    cache: Any = arguments.get(CACHE_ARGUMENT)
    keeps_cache = cache is not None and (config.return_dict_in_generate or was_passed_in(cache))
    if keeps_cache:
        _check_cache(cache, config, length)
    known = length_of(cache) if keeps_cache else 0

    no_tokens = torch.zeros(0, device="cpu")
    padding = config._pad_token_tensor if ends else None
    # Some versions of transformers drop a mask that hides nothing.
    mask = given["attention_mask"] if "attention_mask" in given else torch.ones(rows, length, device="cpu")
    prompt, mask, positions, padding, end_tokens = _on_host(
        *(input_ids, mask, given["position_ids"]),
        *(no_tokens if padding is None else padding, ends[0] if ends else no_tokens),
    )
    starts = _row_starts(mask, positions, (rows, length))
    if positions.shape[:-2].numel() > core.MOST_AXES:
        raise NeedsSlowLoopError(f"its position ids have more than {core.MOST_AXES} axes")
    if positions.is_floating_point():
        raise NeedsSlowLoopError("its position ids are not whole numbers")
    offsets = (positions.long() - torch.arange(length, device="cpu")).expand(*positions.shape[:-2], rows, length)
    counts_up = bool(((offsets == offsets[..., -1:]) | (mask == 0))[..., known:].all())

    host_criteria = [each for each in criteria if type(each) in _HOST_CRITERIA]
    prompts = Prompts(
        tokens=prompt.long(),
        length=length,
        starts=starts,
        offsets=offsets[..., -1:].contiguous(),
        sampling=[],
        max_length=min(lengths) + uncounted,
        end_tokens=end_tokens.flatten().tolist(),
        padding=int(padding) if padding.numel() else None,
        keeps_state=bool(keeps_cache),
        observer_ends_rows=bool(host_criteria),
    )
    call = Call(prompts, host_criteria, cache, known, is_plain_text=True)
    call.has_pictures = not has_only_tokens and "inputs_embeds" not in given
    return call if has_only_tokens and counts_up else with_eager_prefill(call, config)
