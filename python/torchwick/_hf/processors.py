"""Translates transformers' logits processors into the settings of our sampler."""

import math
from typing import Any

import torch
import transformers

from torchwick._decoding import scoring
from torchwick._extension import core
from torchwick._hf.slow_loop import NeedsSlowLoopError

# With the attribute that each holds, and the setting of ours that it is.
_FILTERS = {
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p_last"),
}
# In transformers' order. Our sampler bans tokens before the penalty, which changes nothing.
_PROCESSORS = (
    transformers.SequenceBiasLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    *_FILTERS,
)


def check_processors(processors: list[Any], prompt_length: int) -> None:
    kinds = [type(processor) for processor in processors]
    if unknown := [kind.__name__ for kind in kinds if kind not in _PROCESSORS]:
        raise NeedsSlowLoopError(f"it was given a {unknown[0]}")
    if kinds != [kind for kind in _PROCESSORS if kind in kinds]:
        raise NeedsSlowLoopError("its logits processors repeat, or are not in transformers' order")
    for processor in processors:
        is_unusual = (
            max(_unpenalized(processor)) > prompt_length,
            getattr(processor, "min_tokens_to_keep", 1) != 1,
            getattr(processor, "filter_value", -math.inf) != -math.inf,
            any(not value < math.inf for value in getattr(processor, "sequence_bias", {}).values()),
        )
        if any(is_unusual):
            raise NeedsSlowLoopError(f"its {type(processor).__name__} has unusual settings")


def _unpenalized(processor: Any) -> list[int]:
    """How many first tokens a penalty ignores, such as padding: for each row, or one count for all."""
    ignored = getattr(processor, "prompt_ignore_length", None)
    return [0] if ignored is None else torch.as_tensor(ignored).flatten().tolist()


def _bans(tokens: torch.Tensor, first: int, end: int) -> list[Any]:
    end = min(end, core.NO_LIMIT)
    return [core.Bias(token=token, value=-math.inf, first=first, end=end) for token in tokens.flatten().tolist()]


def _biases(processor: Any, uncounted: int, vocabulary: int) -> list[Any]:
    if isinstance(processor, transformers.SequenceBiasLogitsProcessor):
        if outside := [token for tokens in processor.sequence_bias for token in tokens if token >= vocabulary]:
            raise ValueError(f"the token {outside[0]} has a bias or a ban, and the model's vocabulary is {vocabulary}")
        return [
            core.Bias(token=last, value=value, prefix=prefix, first=uncounted + len(prefix))
            for (*prefix, last), value in processor.sequence_bias.items()
        ]
    if isinstance(processor, transformers.MinLengthLogitsProcessor):
        return _bans(processor.eos_token_id, 0, uncounted + processor.min_length)
    if isinstance(processor, transformers.MinNewTokensLengthLogitsProcessor):
        return _bans(processor.eos_token_id, 0, uncounted + processor.prompt_length_to_skip + processor.min_new_tokens)
    if isinstance(processor, transformers.SuppressTokensAtBeginLogitsProcessor):
        slot = uncounted + processor.begin_index
        return _bans(processor.begin_suppress_tokens, slot, slot + 1)
    return []


def sampling_for(processors: list[Any], config: Any, rows: int, uncounted: int, vocabulary: int) -> list[Any]:
    """For each row. transformers' lengths leave out the `uncounted` slots of a prompt that came as embeddings."""
    wants = bool(config.return_dict_in_generate)
    settings: dict[str, Any] = {
        "biases": [bias for each in processors for bias in _biases(each, uncounted, vocabulary)],
        "temperature": float(bool(config.do_sample)),
        "keeps_logits": wants and bool(config.output_logits),
        "keeps_scores": wants and bool(config.output_scores),
    }
    unpenalized = [0]
    for processor in processors:
        if isinstance(processor, transformers.RepetitionPenaltyLogitsProcessor):
            settings["repetition_penalty"], unpenalized = processor.penalty, _unpenalized(processor)
        elif isinstance(processor, transformers.SuppressTokensLogitsProcessor):
            settings["allowed"] = scoring.bits_for(processor.suppress_tokens.tolist(), vocabulary, are_allowed=False)
        elif type(processor) in _FILTERS and config.do_sample:
            theirs, ours = _FILTERS[type(processor)]
            settings[ours] = min(getattr(processor, theirs), core.NO_LIMIT)
        elif type(processor) in _FILTERS and settings["keeps_scores"]:
            raise NeedsSlowLoopError(f"it was asked for scores after a {type(processor).__name__}, and for no draw")
    skipped = (uncounted + unpenalized[row % len(unpenalized)] for row in range(rows))
    return [core.Sampling(**settings, penalized_from=each) for each in skipped]
