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
        "rms_norm_eps": header.real("attention.layer_norm_rms_epsilon", most=1),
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
    keys = {
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "context_length": config.max_position_embeddings,
        "attention.layer_norm_rms_epsilon": float(getattr(config, "norm_eps", None) or config.rms_norm_eps),
    }
    if (pooling := getattr(config, "pooling_type", None)) in _POOLINGS[1:]:
        keys["pooling_type"] = _POOLINGS.index(pooling)
    for group in architecture.groups:
        keys |= group.write(config)
    return keys
