"""Marks a request that fails alone. `patches.py` has the engine end it with that error."""

from dataclasses import dataclass, field
from typing import Any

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
STREAMED_INTO_STATE = RequestError(
    code="validation_error",
    # Its state may have read past the end of the input that it was given earlier.
    message="streaming input to a model with recurrent state is not supported on WebGPU",
)


@dataclass
class Output(ModelRunnerOutput):
    failures: dict[str, Any] = field(default_factory=dict)


def mark(output: Output, errors: dict[str, Any]) -> None:
    """By request. Takes away whatever the step gave those."""
    output.failures = errors
    for name, error in errors.items():
        # `vllm.LLM` gives its caller no reason.
        init_logger("vllm.torchwick").warning("Request %s failed: %s", name, error.message)
        output.sampled_token_ids[number := output.req_ids.index(name)] = []
        output.prompt_logprobs_dict.pop(name, None)
        if output.pooler_output:
            output.pooler_output[number] = None
