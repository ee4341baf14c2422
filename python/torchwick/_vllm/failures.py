"""Marks a request that has no token to choose. `_patches/vllm.py` has the scheduler end it with an error."""

from typing import Any


def mark(output: Any, request: str) -> None:
    output.num_nans_in_logits = (output.num_nans_in_logits or {}) | {request: 1}
    output.prompt_logprobs_dict.pop(request, None)
