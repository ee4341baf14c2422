"""Turns a GGUF header into transformers' configs, and back."""

from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from torchwick._weights.gguf.accounting import check_model_keys
from torchwick._weights.gguf.architectures import Architecture, architecture_in
from torchwick._weights.gguf.file import GgufFile
from torchwick._weights.gguf.header import Header, Settings
from torchwick._weights.gguf.tokenizer import end_tokens, token_for

# llama.cpp's numbers for the ways in which an embedder pools its tokens. The next, 4, is for a reranker's scores.
_POOLINGS = (None, "mean", "cls", "last")


def _epsilon(header: Header) -> float:
    """Nemotron-H's config names it as if its norms were LayerNorms, and so its files may have only that key."""
    key, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
    has_only_other = header.value(key, object, None) is None and header.value(other, object, None) is not None
    return float(header.real(other if has_only_other else key, most=1))


def _shared_settings(header: Header) -> Settings:
    file = header.file
    if "token_embd.weight" not in file.tensors:
        raise file.refusal("tensor token_embd.weight is missing")
    vocabulary, ends = int(file.tensors["token_embd.weight"].shape[-1]), end_tokens(file)
    if outside := [token for token in ends if not 0 <= token < vocabulary]:
        raise file.refusal(f"its end token {outside[0]} is not among its {vocabulary} tokens")
    header.expect("pooling_type", *range(len(_POOLINGS)))
    pooling = _POOLINGS[header.value("pooling_type", int, 0)]
    # The last blocks may predict further tokens, for drafting.
    blocks = header.size("block_count", most=len(file.tensors))
    return {
        "vocab_size": vocabulary,
        "hidden_size": header.size("embedding_length"),
        "num_hidden_layers": blocks - header.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": header.size("attention.head_count"),
        "max_position_embeddings": header.size("context_length", most=2**31 - 1),
        "rms_norm_eps": _epsilon(header),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "bos_token_id": token_for(file, "bos"),
        "eos_token_id": ends or None,
        "pad_token_id": None,
        **({"pooling_type": pooling} if pooling else {}),
    }


def model_config(file: GgufFile) -> tuple[Architecture, Any]:
    header = Header(file)
    architecture, settings = architecture_in(header), _shared_settings(header)
    if architecture.model_type not in transformers.CONFIG_MAPPING:
        version, kind = transformers.__version__, architecture.model_type
        raise file.refusal(f"it is a {kind} model, which transformers {version} lacks; upgrade transformers")
    for group in architecture.groups:
        settings |= group.read(header, settings)
    try:
        config = transformers.AutoConfig.for_model(architecture.model_type, **settings)
    except (ValueError, StrictDataclassError) as error:
        raise file.refusal(f"its header describes no valid model: {error}") from None
    check_model_keys(header, settings, config)
    return architecture, config


def header_keys(architecture: Architecture, config: Any) -> Settings:
    """Without the architecture's name. A value that is an array is a tensor."""
    epsilon = next((name for name in ("norm_eps", "layer_norm_epsilon") if hasattr(type(config), name)), "rms_norm_eps")
    keys = {
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "context_length": config.max_position_embeddings,
        "attention.layer_norm_rms_epsilon": float(getattr(config, epsilon)),
    }
    if (pooling := getattr(config, "pooling_type", None)) in _POOLINGS[1:]:
        keys["pooling_type"] = _POOLINGS.index(pooling)
    for group in architecture.groups:
        keys |= group.write(config)
    return keys
