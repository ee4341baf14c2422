"""Turns a GGUF header into transformers' configs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers
from huggingface_hub.errors import StrictDataclassError

from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.tokenizer import end_tokens

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_MIXTURES = ("qwen3moe", "qwen3next", "qwen35moe")
_HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
# Each key's name in transformers, and its range.
_SAMPLING = {
    "temp": ("temperature", -math.inf, 1e6),
    "top_k": ("top_k", -math.inf, 2**31),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repetition_penalty", 0, 1e6),
}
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
    theta = file.number(f"{architecture}.rope.freq_base", float, 1.001, 1e30, 10000.0)
    old_factor = file.number(f"{architecture}.rope.scale_linear", float, 0, 1e6, 1.0)
    factor = file.number(f"{architecture}.rope.scaling.factor", float, 0, 1e6, old_factor)
    kind = file.value(f"{architecture}.rope.scaling.type", str, "linear")
    is_scaled = kind != "none" and factor not in (0, 1)
    if file.value(f"{architecture}.rope.scaling.attn_factor", float, 1.0) != 1:
        raise file.refusal("its RoPE scaling has an attention factor, which is not supported")
    if ROPE_FACTORS in file.tensors:
        if is_scaled:
            raise file.refusal(f"{kind} RoPE scaling on top of tensor {ROPE_FACTORS} is not supported")
        return {"rope_theta": theta, **_llama3_rope(file, theta, head)}
    if not is_scaled:
        return {"rope_theta": theta, "rope_type": "default"}
    if kind not in ("linear", "yarn"):
        raise file.refusal(f"its {kind} RoPE scaling is not supported")
    rope = {"rope_theta": theta, "rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = file.value(f"{architecture}.context_length", int)
        rope["original_max_position_embeddings"] = file.number(
            f"{architecture}.rope.scaling.original_context_length", int, 1, 2**31 - 1, context
        )
        for name, usual in {"beta_fast": 32.0, "beta_slow": 1.0}.items():
            rope[name] = file.number(f"{architecture}.rope.scaling.yarn_{name}", float, 1e-6, 1e6, usual)
    return rope


def _turned_part(file: GgufFile, architecture: str, head: int) -> dict[str, Any]:
    """How much of a head RoPE turns, and how it shares that among a picture's positions."""
    turned = file.number(f"{architecture}.rope.dimension_count", int, 2, head, head)
    if architecture not in _HYBRIDS:
        if turned != head:
            raise file.refusal("RoPE over part of a head is not supported")
        return {}
    if architecture == "qwen3next":
        return {"partial_rotary_factor": turned / head}
    sections = file.value(f"{architecture}.rope.dimension_sections", list)[:3]
    if len(sections) < 3 or not all(isinstance(each, int) and each >= 0 for each in sections):
        raise file.refusal("its rope.dimension_sections are damaged")
    return {"partial_rotary_factor": turned / head, "mrope_section": sections, "mrope_interleaved": True}


def _delta_rule_settings(file: GgufFile, size: Callable[..., int], layers: int) -> dict[str, Any]:
    """The keys are those of Mamba, whose names they keep."""
    key_heads, value_heads, values = size("ssm.group_count"), size("ssm.time_step_rank"), size("ssm.inner_size")
    if value_heads % key_heads or values % value_heads:
        raise file.refusal(f"no model has {values} values in {value_heads} heads that share {key_heads} heads of keys")
    is_linear = [f"blk.{layer}.ssm_conv1d.weight" in file.tensors for layer in range(layers)]
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_conv_kernel_dim": size("ssm.conv_kernel"),
        "linear_key_head_dim": size("ssm.state_size"),
        "linear_value_head_dim": values // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _supported_architecture(file: GgufFile) -> str:
    architecture: str = file.value("general.architecture", str)
    if architecture not in _MODEL_TYPES:
        raise file.refusal(f"its architecture is {architecture}; the supported ones are {', '.join(_MODEL_TYPES)}")
    if (kind := file.value("general.type", str, "model")) != "model":
        raise file.refusal(f"its type is {kind}; only whole models are supported")
    if architecture not in _MIXTURES and file.value(f"{architecture}.expert_count", int, 0):
        raise file.refusal(f"a {architecture} model with experts, such as Mixtral, is not supported")
    if not file.value(f"{architecture}.attention.causal", bool, True):
        raise file.refusal("attention that is not causal, as in embedding models, is not supported")
    return architecture


def model_config(file: GgufFile) -> Any:
    architecture = _supported_architecture(file)
    if "token_embd.weight" not in file.tensors:
        raise file.refusal("tensor token_embd.weight is missing")

    def size(key: str, *default: int, most: int = 2**20) -> int:
        return int(file.number(f"{architecture}.{key}", int, 1, most, *default))

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head, key_heads = size("attention.key_length", hidden // heads), size("attention.head_count_kv", heads)
    if heads % key_heads or head % 2:
        raise file.refusal(f"no model has {heads} heads of size {head} that share {key_heads} heads of keys")
    if size("attention.value_length", head) != head:
        raise file.refusal("keys and values of different sizes are not supported")
    vocabulary = int(file.tensors["token_embd.weight"].shape[-1])
    ends = end_tokens(file)
    if outside := [token for token in ends if not 0 <= token < vocabulary]:
        raise file.refusal(f"its end token {outside[0]} is not among its {vocabulary} tokens")
    # The last blocks may predict further tokens, for drafting.
    blocks = size("block_count", most=len(file.tensors))
    layers = blocks - file.number(f"{architecture}.nextn_predict_layers", int, 0, blocks - 1, 0)
    settings = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head,
        "max_position_embeddings": size("context_length", most=2**31 - 1),
        "rms_norm_eps": file.number(f"{architecture}.attention.layer_norm_rms_epsilon", float, 0, 1),
        "rope_parameters": _rope(file, architecture, head) | _turned_part(file, architecture, head),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "bos_token_id": file.value("tokenizer.ggml.bos_token_id", int, None),
        "eos_token_id": ends or None,
    }
    if architecture in _HYBRIDS:
        settings |= _delta_rule_settings(file, size, layers)
    if architecture in _HYBRIDS and architecture in _MIXTURES:
        settings["shared_expert_intermediate_size"] = size("expert_shared_feed_forward_length")
    if architecture in _MIXTURES:
        settings["num_experts"] = size("expert_count")
        settings["num_experts_per_tok"] = size("expert_used_count", most=settings["num_experts"])
        settings.update(moe_intermediate_size=size("expert_feed_forward_length"), norm_topk_prob=True)
    else:
        settings["intermediate_size"] = size("feed_forward_length")
    try:
        return transformers.AutoConfig.for_model(_MODEL_TYPES[architecture], **settings)
    except (ValueError, StrictDataclassError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None


def sampling_settings(file: GgufFile, defaults: dict[str, Any]) -> dict[str, Any]:
    """Newer converters copy them from the checkpoint's generation config. Without a temperature, decoding is greedy."""
    settings = dict(defaults)
    for key, (name, least, most) in _SAMPLING.items():
        if (value := file.number(f"general.sampling.{key}", object, least, most, None)) is not None:
            # llama.cpp turns a setting off with any value up to 0.
            settings[name] = max(value, 0)
    penalty = settings.pop("repetition_penalty", 0)
    settings = {"do_sample": True, **settings} if settings.get("temperature") else {}
    return settings | ({"repetition_penalty": penalty} if penalty else {})
