"""Translates a request's sampling parameters into the settings of our sampler."""

from typing import Any

from torchwick._decoding import scoring
from torchwick._extension import core

# Finite, so that a ban gives way when a grammar allows nothing else.
_BAN = -1e30


def _biases(params: Any, prompt_length: int) -> list[Any]:
    biases = [core.Bias(token=token, value=value) for token, value in (params.logit_bias or {}).items()]
    if params.min_tokens:
        end = min(prompt_length + params.min_tokens, core.NO_LIMIT)
        biases += [core.Bias(token=token, value=_BAN, end=end) for token in params.all_stop_token_ids]
    # A bad word counts only within the reply.
    for *prefix, last in params.bad_words_token_ids or ():
        biases.append(core.Bias(token=last, value=_BAN, prefix=prefix, first=prompt_length + len(prefix)))
    return biases


def bans(tokens: list[int]) -> list[Any]:
    return [core.Bias(token=token, value=_BAN) for token in tokens]


def sampling_for(params: Any, prompt_length: int, vocabulary: int, seed: int, suppressed: list[Any]) -> Any:
    """`seed` is for a request that has none, and `suppressed` are the model's own bans."""
    sampling = core.Sampling(
        biases=suppressed + _biases(params, prompt_length),
        repetition_penalty=min(max(params.repetition_penalty, 1e-20), 1e20),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        temperature=params.temperature,
        min_p_first=params.min_p,
        top_k=params.top_k if 0 < params.top_k < vocabulary else 0,
        top_p=params.top_p,
        seed=seed if params.seed is None else scoring.as_int64(params.seed),
        stride=vocabulary,
        keeps_logits=params.logprobs is not None,
    )
    if params.allowed_token_ids:
        sampling.allowed = scoring.bits_for(params.allowed_token_ids, vocabulary, are_allowed=True)
    if params.thinking_token_budget is not None:
        sampling.thinking_budget = min(params.thinking_token_budget, core.NO_LIMIT)
    return sampling
