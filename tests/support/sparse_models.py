"""Tiny models with an indexer, a latent, n-grams or a decay for each channel. Older transformers lack their caches."""

import copy
from unittest import mock

import pytest
import torch
import torchwick
import transformers

from tests.support.families import DELTA, QWEN_3_5, SHARED_EXPERT, VISION, vision_model
from tests.support.helpers import tiny_model
from tests.support.mtp_heads import checkpoint_tensors, predictable

NEWER = pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "DynamicCompressedLayer"), reason="needs a newer transformers"
)
END = 7

# A key that no head likes scores exactly 0, and `topk` on the CPU breaks ties in no fixed way. So there are many heads.
FLASH_NEXT = (
    QWEN_3_5
    | SHARED_EXPERT
    | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4, "hc_count": 2, "hc_lowrank": 8, "eos_token_id": END}
    | {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
    | {"split_ngram_parts": 4, "output_gate_type": "sigmoid"}
)
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
LATENT |= {"head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2}
INDEXER = LATENT | {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 16}
MODELS = {
    "flash-next": ("Qwen4ExpText", FLASH_NEXT),
    "deepseek-v3": ("DeepseekV3", LATENT),
    "deepseek-v3.2": ("DeepseekV32", INDEXER),
    "glm-5": ("GlmMoeDsa", INDEXER | {"indexer_types": ["full", "shared"]}),
    "kimi-linear": (
        "KimiLinear",
        LATENT | {"layer_types": DELTA["layer_types"], "linear_head_dim": 16, "linear_num_heads": 2},
    ),
}


def stirred(model):
    """Two weights start as zeros, and that of padding would tie all scores. No token ends a reply."""
    model.get_input_embeddings().weight.data[0] = 0.1 * torch.randn(model.get_input_embeddings().embedding_dim)
    for name, parameter in model.named_parameters():
        if name.endswith("ple.conv1d.weight"):
            parameter.data = 0.5 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = None
    return model


def sparse_model(name, dtype=torch.float32, **overrides):
    family, settings = MODELS[name]
    return stirred(tiny_model(family, dtype, tie_word_embeddings=False, **settings | overrides))


def pair(name, **overrides):
    reference = sparse_model(name, **overrides)
    return reference, torchwick.optimize(copy.deepcopy(reference))


def flash_next_with_tower(**overrides):
    with mock.patch.dict(VISION, {"flash-next": ("Qwen4Exp", MODELS["flash-next"], *VISION["qwen3.5"][2:])}):
        return stirred(vision_model("flash-next", **overrides))


def flash_next_with_head(**overrides):
    """The head is transformers' own, and mostly passes the embedding on. Also returns a checkpoint's tensors for it."""
    from transformers.modeling_layers import MtpLayerHC

    model = predictable(sparse_model("flash-next", **overrides))
    decoder, config = model.get_decoder(), copy.deepcopy(model.config)
    config.layer_types, config.ple_layer_ids = ["indexed_attention"], []
    mixer = decoder.hyper_connection_mixer
    head = MtpLayerHC(config, type(decoder.layers[-1]), type(mixer.hc_norm), type(mixer), 0).requires_grad_(False)
    for parameter in head.parameters():
        parameter.copy_(0.1 * torch.randn_like(parameter))
    head.hyper_connection_mixer.load_state_dict(mixer.state_dict())
    head.e_proj.weight.copy_(3 * torch.eye(config.hidden_size))
    names = {"mtp_block": "mtp.layers.0", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
    names |= {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden"}
    return (
        model,
        head.eval(),
        checkpoint_tensors(head, names | {"hyper_connection_mixer": "mtp.hyper_connection_mixer"}),
    )
