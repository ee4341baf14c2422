"""Turns a GGUF header into transformers' configs."""

import math
from typing import Any

import numpy as np
import transformers
from huggingface_hub.errors import StrictDataclassError

from torchwick._gguf.file import GgufFile
from torchwick._gguf.tokenizer import end_tokens

_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
ROPE_FACTORS = "rope_freqs.weight"


def _llama3_rope(file: GgufFile, theta: float, head: int) -> dict[str, Any]:
    """The file has a divisor for each frequency, and transformers the formula that made them."""
    tensor = file.tensors[ROPE_FACTORS]
    if tensor.tensor_type.name == "F32" and tensor.data.shape == (head // 2,):
        low, high, context, factor = 1.0, 4.0, 8192, float(tensor.data.max())
        turns = context * theta ** -np.linspace(0, 1, head // 2, endpoint=False) / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clip(0, 1)
        if factor >= 1 and np.allclose(tensor.data, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
            bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": context}
            return {"rope_type": "llama3", "factor": factor, **bands}
    raise file.refusal(f"tensor {ROPE_FACTORS} does not hold Llama 3's RoPE scaling, the only one supported there")


def _rope(file: GgufFile, architecture: str, head: int) -> dict[str, Any]:
    theta = file.value(f"{architecture}.rope.freq_base", float, 10000.0)
    factor = file.value(f"{architecture}.rope.scaling.factor", float, 1.0)
    kind = file.value(f"{architecture}.rope.scaling.type", str, "linear")
    if file.value(f"{architecture}.rope.dimension_count", int, head) != head:
        raise file.refusal("RoPE over part of a head is not supported")
    if ROPE_FACTORS in file.tensors:
        return {"rope_theta": theta, **_llama3_rope(file, theta, head)}
    if kind == "none" or factor in (0, 1):
        return {"rope_theta": theta, "rope_type": "default"}
    if kind not in ("linear", "yarn") or file.value(f"{architecture}.rope.scaling.attn_factor", float, 1.0) != 1:
        raise file.refusal(f"its {kind} RoPE scaling is not supported")
    rope = {"rope_theta": theta, "rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = file.value(f"{architecture}.context_length", int)
        rope["original_max_position_embeddings"] = file.value(
            f"{architecture}.rope.scaling.original_context_length", int, context
        )
        for name, usual in {"beta_fast": 32.0, "beta_slow": 1.0}.items():
            rope[name] = file.value(f"{architecture}.rope.scaling.yarn_{name}", float, usual)
    return rope


def model_config(file: GgufFile) -> Any:
    architecture = file.value("general.architecture", str)
    if architecture not in _MODEL_TYPES:
        raise file.refusal(f"its architecture is {architecture}; the supported ones are {', '.join(_MODEL_TYPES)}")
    if "token_embd.weight" not in file.tensors:
        raise file.refusal("tensor token_embd.weight is missing")

    def size(key: str, *default: int, most: int = 2**20) -> int:
        value: int = file.value(f"{architecture}.{key}", int, *default)
        if not 0 < value <= most:
            raise file.refusal(f"its {architecture}.{key} is {value}, and must be from 1 to {most}")
        return value

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head = size("attention.key_length", hidden // heads)
    settings = {
        "vocab_size": int(file.tensors["token_embd.weight"].shape[-1]),
        "hidden_size": hidden,
        "num_hidden_layers": size("block_count", most=len(file.tensors)),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": size("context_length", most=2**31 - 1),
        "rms_norm_eps": file.value(f"{architecture}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file, architecture, head),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "bos_token_id": file.value("tokenizer.ggml.bos_token_id", int, None),
        "eos_token_id": end_tokens(file) or None,
    }
    if architecture == "qwen3moe":
        settings["num_experts"] = size("expert_count")
        settings["num_experts_per_tok"] = size("expert_used_count", most=settings["num_experts"])
        settings.update(moe_intermediate_size=size("expert_feed_forward_length"), norm_topk_prob=True)
    else:
        settings["intermediate_size"] = size("feed_forward_length")
    try:
        return transformers.AutoConfig.for_model(_MODEL_TYPES[architecture], **settings)
    except (ValueError, StrictDataclassError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None


def sampling_settings(file: GgufFile) -> dict[str, Any]:
    """Newer converters copy them from the checkpoint's generation config."""
    values = {name: file.value(f"general.sampling.{key}", object, None) for key, name in _SAMPLING.items()}
    settings = {name: value for name, value in values.items() if isinstance(value, (int, float))}
    settings = {"do_sample": True, **settings} if settings.get("temperature") else {}
    if penalty := file.value("general.sampling.penalty_repeat", float, None):
        settings["repetition_penalty"] = penalty
    return settings
