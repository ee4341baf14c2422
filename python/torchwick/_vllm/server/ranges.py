"""The range of each number in an HTTP request.

vLLM lets some absurd numbers through, changes others in silence, and finds many only after a stream has begun with
status 200. Settings are known by name, since a tool's schema or a request's metadata may hold any number.
"""

import os
from collections.abc import Iterator
from typing import Any

_LARGEST = 2**32 - 1
# Near the least float32, below which a setting would become 0.
_TINY = 1e-37
_MOST_REPLIES = 1024
_COUNTS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "max_tool_calls", "stream_interval"),
    *("truncate_prompt_tokens", "routed_experts_prompt_start"),
    *("top_k", "thinking_token_budget", "budget_tokens", "max_pattern_size", "min_pattern_size", "min_count"),
)
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(_COUNTS, (-1, _LARGEST)),
    **dict.fromkeys(("seed", "priority"), (-(2**63), 2**63 - 1)),
    "temperature": (0, 2),
    "top_p": (_TINY, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
    "length_penalty": (-50, 50),
}
_GROUPS = ("thinking", "repetition_detection", "sampling_params")


class OutOfRangeError(ValueError):
    pass


def _number(value: Any) -> float | None:
    """vLLM takes a number in quotes too, and refuses other types itself."""
    if isinstance(value, str):
        try:
            return float(value) if not value.lstrip("-").isdigit() else int(value)
        except ValueError:
            return None
    return value if isinstance(value, (int, float)) else None


def _check(name: str, value: Any, least: float, most: float, advice: str = "") -> None:
    if (number := _number(value)) is not None and not least <= number <= most:
        raise OutOfRangeError(f"{name} is {str(number)[:40]}, and must be from {least} to {most}{advice}")


def _settings_in(request: dict[str, Any], depth: int = 2) -> Iterator[tuple[str, Any]]:
    for name, value in request.items():
        if depth and name in _GROUPS and isinstance(value, dict):
            yield from _settings_in(value, depth - 1)
        else:
            yield name, value


def _prompts_in(request: dict[str, Any]) -> list[Any]:
    prompt = request.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], (str, list)) else [prompt]


def _check_tokens(name: str, tokens: Any, vocabulary: int) -> None:
    for token in tokens if isinstance(tokens, (dict, list)) else ():
        if type(token) is not int or not 0 <= token < vocabulary:
            _check(f"a token in {name}", token, 0, vocabulary - 1)


def check(request: Any, model_config: Any) -> None:
    """`request` is any JSON."""
    if not isinstance(request, dict):
        return
    vocabulary = model_config.get_vocab_size()
    for prompt in _prompts_in(request):
        # In the Responses API, `prompt` is an object that names a template.
        _check_tokens("prompt", prompt if isinstance(prompt, list) else None, vocabulary)
    for name, value in _settings_in(request):
        if name in _RANGES:
            _check(name, value, *_RANGES[name])
        if name == "temperature" and _number(value):
            _check(name, value, _TINY, 2, ", or 0")
        elif name == "n":
            most = max(int(os.environ.get("VLLM_MAX_N_SEQUENCES", _MOST_REPLIES)) // len(_prompts_in(request)), 1)
            _check(name, value, 1, most, "; VLLM_MAX_N_SEQUENCES limits the replies to all prompts of a request")
        elif name in ("logprobs", "top_logprobs", "prompt_logprobs") and not isinstance(value, bool):
            # -1 stands for the whole vocabulary.
            most = vocabulary if model_config.max_logprobs == -1 else model_config.max_logprobs
            _check(name, value, -1 if most >= vocabulary else 0, most, "; --max-logprobs sets that limit")
        elif name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            _check_tokens(name, value, vocabulary)
            for bias in value.values() if isinstance(value, dict) else ():
                _check(f"a bias in {name}", bias, -_LARGEST, _LARGEST)
