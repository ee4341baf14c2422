"""Without Triton, TRL scores tokens with dozens of f32 passes over tiles of logits, which take gigabytes."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchwick._patches.tools import around, patches

_OUR_OUTPUTS = {"log_probs", "entropy", "is_top1"}
# For what is left to TRL's code: the most columns in its tiles, which have up to 4,096 rows.
_WIDEST_TILE = 4096


def _is_ours(given: dict[str, Any]) -> bool:
    learns = any(each is not None and each.requires_grad for each in (given["weight"], given["bias"]))
    is_plain = all(given[name] is None for name in ("support_ids", "score_ids", "vocab_size"))
    is_frozen = not (learns and torch.is_grad_enabled())
    return is_plain and is_frozen and len(given["hidden"]) > 0 and set(given["outputs"]) <= _OUR_OUTPUTS


def _scores(given: dict[str, Any]) -> tuple[Tensor | None, ...]:
    from torchwick._training.loss import token_scores

    scale, cap, temperature = given["logit_scale"], given["final_logit_softcapping"], given["temperature"]
    dtype = torch.get_autocast_dtype("webgpu") if torch.is_autocast_enabled("webgpu") else given["hidden"].dtype

    def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if dtype == torch.float32:
            weight, bias = weight.float(), bias if bias is None else bias.float()
        # Autocast leaves quantised weights in their blocks.
        with torch.autocast("webgpu", dtype, enabled=dtype != torch.float32):
            logits: Tensor = torch.nn.functional.linear(hidden, weight, bias)
        if cap is not None:
            return (logits.float() * float(scale / cap)).tanh() * float(cap / temperature)
        return logits if scale == temperature else logits.float() * float(scale / temperature)

    scores, entropies, is_best = token_scores(
        project, given["targets"], given["hidden"], given["weight"], given["bias"]
    )
    wanted = given["outputs"]
    return (
        scores,
        entropies if "entropy" in wanted else None,
        None,
        None,
        is_best if "is_top1" in wanted else None,
        None,
    )


@patches("trl.kernels.chunked_logprob")
def _score_tokens_with_the_fused_loss(chunked: Any) -> None:
    signature = inspect.signature(chunked.ChunkedLogProbFunction.forward)

    @around(chunked.ChunkedLogProbFunction, "apply")
    def apply(original: Any, *args: Any) -> Any:
        if args[0].device.type != "webgpu" or torch.compiler.is_compiling():
            return original(*args)
        call = signature.bind(None, *args)
        call.apply_defaults()
        # A later version may take more.
        if list(call.arguments)[-1] == "vocab_size" and _is_ours(call.arguments):
            return _scores(call.arguments)
        call.arguments["chunk_size"] = min(call.arguments["chunk_size"], _WIDEST_TILE)
        return original(*call.args[1:])
