"""Translates transformers' logits processors into the settings of our sampler."""

import math
from typing import Any

import torch
import transformers

from torchwick._decoding import scoring
from torchwick._extension import core
from torchwick._hf.slow_loop import NeedsSlowLoopError

# With the attribute that each holds, and the setting of ours that it is.
FILTERS = {
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p_last"),
}
_FORCING = (transformers.ForcedBOSTokenLogitsProcessor, transformers.ForcedEOSTokenLogitsProcessor)
_SUPPRESSING = (transformers.SuppressTokensLogitsProcessor, transformers.SuppressTokensAtBeginLogitsProcessor)
# In transformers' order. Our sampler bans tokens before the penalty, which changes nothing.
_EARLY = (
    transformers.SequenceBiasLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
)
_PROCESSORS = (*_EARLY, *_FORCING, *_SUPPRESSING, *FILTERS)
_SWAPPED = (*_EARLY, *_FORCING, *reversed(_SUPPRESSING), *FILTERS)
# A bias that puts a token far above any score, and that is still finite after the least temperature.
_FORCE = 1e9


def check_processors(processors: list[Any], prompt_length: int) -> None:
    kinds = [type(processor) for processor in processors]
    if unknown := [kind.__name__ for kind in kinds if kind not in _PROCESSORS]:
        raise NeedsSlowLoopError(f"it was given a {unknown[0]}")
    # Whisper has these two the other way round, which is the same.
    if kinds not in ([kind for kind in order if kind in kinds] for order in (_PROCESSORS, _SWAPPED)):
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


def _forced(processors: list[Any]) -> dict[int, int]:
    """The token that each of some slots must have. The end has the last word."""
    forced = {}
    for each in processors:
        if isinstance(each, transformers.ForcedBOSTokenLogitsProcessor):
            forced[1] = each.bos_token_id
        elif isinstance(each, transformers.ForcedEOSTokenLogitsProcessor):
            if each.eos_token_id.numel() != 1:
                raise NeedsSlowLoopError("it is forced to end with any of several tokens")
            forced[each.max_length - 1] = int(each.eos_token_id)
    return forced


def _all_biases(processors: list[Any], uncounted: int, vocabulary: int) -> list[Any]:
    """A forced token is freed from the bans that come before, and must not be banned afterwards."""
    biases = [bias for each in processors for bias in _biases(each, uncounted, vocabulary)]
    for place, token in _forced(processors).items():
        slot, others = uncounted + place, []
        for each in processors:
            is_here = getattr(each, "begin_index", place) == place
            banned = getattr(each, "suppress_tokens", getattr(each, "begin_suppress_tokens", []))
            if not 0 <= token < vocabulary or (is_here and token in torch.as_tensor(banned).tolist()):
                raise NeedsSlowLoopError(f"its forced token {token} is suppressed, or is not in its vocabulary")
        for bias in biases:
            ranges = [(bias.first, min(bias.end, slot)), (max(bias.first, slot + 1), bias.end)]
            for first, end in ranges if bias.token == token else [(bias.first, bias.end)]:
                others.append(core.Bias(token=bias.token, value=bias.value, prefix=bias.prefix, first=first, end=end))
        biases = [*others, core.Bias(token=token, value=_FORCE, first=slot, end=slot + 1)]
    return biases


def force_scores(processors: list[Any], prompt_length: int, scores: tuple[torch.Tensor, ...]) -> Any:
    """transformers gives a forced token the score 0, and all others none."""
    for slot, token in _forced(processors).items():
        if 0 <= slot - prompt_length < len(scores):
            scores[slot - prompt_length].fill_(-math.inf)[:, token] = 0
    return scores


def sampling_for(processors: list[Any], config: Any, rows: int, uncounted: int, vocabulary: int) -> list[Any]:
    """For each row. transformers' lengths leave out the `uncounted` slots of a prompt that came as embeddings."""
    wants = bool(config.return_dict_in_generate)
    settings: dict[str, Any] = {
        "biases": _all_biases(processors, uncounted, vocabulary),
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
        elif type(processor) in FILTERS and config.do_sample:
            theirs, ours = FILTERS[type(processor)]
            settings[ours] = min(getattr(processor, theirs), core.NO_LIMIT)
        elif type(processor) in FILTERS and settings["keeps_scores"]:
            raise NeedsSlowLoopError(f"it was asked for scores after a {type(processor).__name__}, and for no draw")
    skipped = (uncounted + unpenalized[row % len(unpenalized)] for row in range(rows))
    return [core.Sampling(**settings, penalized_from=each) for each in skipped]
