"""Translates Whisper's own logits processors."""

from typing import Any

import transformers
from torch import Tensor
from transformers.generation.logits_process import WhisperNoSpeechDetection

from torchwick._decoding.timestamps import Timestamps
from torchwick._extension import core
from torchwick._hf.processors import FILTERS
from torchwick._hf.slow_loop import NeedsSlowLoopError


def _timestamps(processor: Any, later: list[Any], prompt_length: int) -> Timestamps:
    is_usual = processor._detect_timestamp_from_logprob and isinstance(processor.eos_token_id, int)
    if not is_usual or processor.begin_index != prompt_length or any(type(each) not in FILTERS for each in later):
        raise NeedsSlowLoopError("its timestamps have unusual settings")
    first, latest = processor.timestamp_begin, processor.max_initial_timestamp_index
    return Timestamps(first, processor.eos_token_id, core.NO_LIMIT if latest is None else first + latest)


def split(processors: list[Any], prompts: Tensor) -> tuple[list[Any], Timestamps | None]:
    """The processors that are not Whisper's, and its rules for timestamps."""
    others, rules = [], None
    for number, each in enumerate(processors):
        if type(each) is transformers.WhisperTimeStampLogitsProcessor:
            rules = _timestamps(each, processors[number + 1 :], prompts.shape[1])
        elif type(each) is not WhisperNoSpeechDetection:
            others.append(each)
        elif each.begin_index != prompts.shape[1]:
            raise NeedsSlowLoopError("it looks for silence after another token than its prompt's last")
    return others, rules


def detect_silence(processors: list[Any], prompts: Tensor, logits: Tensor) -> None:
    """That processor only looks at the first scores, and keeps what it finds."""
    kinds = [type(each) for each in processors]
    if WhisperNoSpeechDetection in kinds:
        looking = processors[: kinds.index(WhisperNoSpeechDetection) + 1]
        transformers.LogitsProcessorList(looking)(prompts, logits.float().clone())  # type: ignore[arg-type]
