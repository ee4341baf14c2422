"""Turns a GGUF header into transformers' configs, and back."""

import math
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from torchwick._weights.gguf.architectures import Architecture, architecture_in
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.header import Header, Settings
from torchwick._weights.gguf.tokenizer import end_tokens

# Each key's name in transformers, and its range.
_SAMPLING = {
    "temp": ("temperature", -math.inf, 1e6),
    "top_k": ("top_k", -math.inf, 2**31),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repetition_penalty", 0, 1e6),
}


def _shared_settings(header: Header) -> Settings:
    file = header.file
    if "token_embd.weight" not in file.tensors:
        raise file.refusal("tensor token_embd.weight is missing")
    vocabulary, ends = int(file.tensors["token_embd.weight"].shape[-1]), end_tokens(file)
    if outside := [token for token in ends if not 0 <= token < vocabulary]:
        raise file.refusal(f"its end token {outside[0]} is not among its {vocabulary} tokens")
    # The last blocks may predict further tokens, for drafting.
    blocks = header.size("block_count", most=len(file.tensors))
    return {
        "vocab_size": vocabulary,
        "hidden_size": header.size("embedding_length"),
        "num_hidden_layers": blocks - header.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": header.size("attention.head_count"),
        "max_position_embeddings": header.size("context_length", most=2**31 - 1),
        "rms_norm_eps": header.real("attention.layer_norm_rms_epsilon", most=1),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "bos_token_id": file.value("tokenizer.ggml.bos_token_id", int, None),
        "eos_token_id": ends or None,
        "pad_token_id": None,
    }


def model_config(file: GgufFile) -> tuple[Architecture, Any]:
    header = Header(file)
    architecture, settings = architecture_in(header), _shared_settings(header)
    for topic in architecture.topics:
        settings |= topic.read(header, settings)
    try:
        return architecture, transformers.AutoConfig.for_model(architecture.model_type, **settings)
    except (ValueError, StrictDataclassError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None


def header_keys(architecture: Architecture, config: Any) -> Settings:
    """Without the architecture's name. A value that is an array is a tensor."""
    keys = {
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "context_length": config.max_position_embeddings,
        "attention.layer_norm_rms_epsilon": float(getattr(config, "norm_eps", None) or config.rms_norm_eps),
    }
    for topic in architecture.topics:
        keys |= topic.write(config)
    return keys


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


def sampling_keys(generation_config: Any) -> Settings:
    values = {key: getattr(generation_config, name, None) for key, (name, *_) in _SAMPLING.items()}
    if generation_config.do_sample:
        values["temp"] = values["temp"] or 1
    else:
        values = {"penalty_repeat": values["penalty_repeat"]}
    given = {key: value for key, value in values.items() if value is not None}
    return {f"general.sampling.{key}": value if key == "top_k" else float(value) for key, value in given.items()}
