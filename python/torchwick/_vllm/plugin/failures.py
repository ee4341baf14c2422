"""Marks a request that fails alone. `patches.py` has the engine end it with that error."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.outputs import ModelRunnerOutput

NO_TOKEN = RequestError(
    code="generation_error",
    message="no token can be chosen: the model's logits are not finite, or none is allowed. "
    "If the model runs in float16, try --dtype bfloat16",
)
PICTURE_TOO_LARGE = RequestError(
    code="validation_error",
    message="a picture needs more memory than the GPU has left. Send a smaller one, or start the server "
    "with a lower --gpu-memory-utilization",
)


@dataclass
class Output(ModelRunnerOutput):
    failures: dict[str, Any] = field(default_factory=dict)


def mark(output: Output, requests: list[str], has_failed: np.ndarray, error: Any) -> None:
    for number in np.flatnonzero(has_failed):
        # `vllm.LLM` gives its caller no reason.
        init_logger("vllm.torchwick").warning("Request %s failed: %s", requests[number], error.message)
        output.failures[requests[number]] = error
        output.prompt_logprobs_dict.pop(requests[number], None)
