"""Tiny models of each GGUF architecture."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from tests.support.families import EXPERTS, GEMMA_4, LONG_ROPE, MAMBA, SHARED_EXPERT, TEXT
from tests.support.gguf_files import ROPES
from tests.support.helpers import tiny_model
from tests.support.llama_tools import small_tokenizer

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.4, "logits_scaling": 0.7}
DEEPSEEK = {
    **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32, "num_key_value_heads": 4},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
    "routed_scaling_factor": 1.5,
}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
}
HALF_ROPE = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
# Older versions of transformers normalise all its groups together. The released models have one.
GRANITE_4 = (
    GRANITE | MAMBA | {"mamba_n_groups": 1, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
)
NEMOTRON = {
    **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
    **{"num_hidden_layers": 3, "layer_norm_epsilon": 1e-3, "rescale_prenorm_residual": False},
}
MODELS = {
    "llama": ("Llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **ROPES["llama3"]}}),
    "mixtral": ("Mixtral", LOCAL_EXPERTS),
    "ministral3": (
        "Ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.8}},
    ),
    "qwen2": ("Qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("Qwen2Moe", SHARED_EXPERT),
    "qwen3": ("Qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": (TEXT["qwen3-next"][0], TEXT["qwen3-next"][1] | DELTA),
    "qwen3_5_text": (TEXT["qwen3.5"][0], TEXT["qwen3.5"][1] | DELTA),
    "qwen3_5_moe_text": (TEXT["qwen3.5-moe"][0], TEXT["qwen3.5-moe"][1] | DELTA),
    # llama.cpp rounds YaRN's bands, which the model was trained without.
    "gpt_oss": ("GptOss", TEXT["gpt-oss"][1] | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "gemma3_text": ("Gemma3Text", TEXT["gemma-3"][1] | {"query_pre_attn_scalar": 16, "rope_parameters": GEMMA_3_ROPE}),
    "gemma4_text": ("Gemma4Text", GEMMA_4 | {"vocab_size_per_layer_input": 512, "use_double_wide_mlp": True}),
    "gemma4_text with experts": ("Gemma4Text", TEXT["gemma-4-moe"][1] | {"hidden_size_per_layer_input": 0}),
    "phi3": (
        "Phi3",
        TEXT["phi-3"][1] | {"rope_parameters": LONG_ROPE | {"long_factor": [1.0 + n * n for n in range(8)]}},
    ),
    "granite": ("Granite", GRANITE),
    "granitemoe": ("GraniteMoe", GRANITE | LOCAL_EXPERTS),
    "lfm2": TEXT["lfm2"],
    "deepseek_v3": (
        "DeepseekV3",
        DEEPSEEK
        | {"q_lora_rank": 32, "n_group": 2, "topk_group": 1}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v2": ("DeepseekV2", DEEPSEEK | {"q_lora_rank": 32}),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 4}),
    "gemma2": (
        "Gemma2",
        TEXT["gemma-2"][1]
        | {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
        | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "olmo2": ("Olmo2", {"tie_word_embeddings": True}),
    "olmo3": (
        "Olmo3",
        {"num_hidden_layers": 4, "sliding_window": 5}
        | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 1e4}}},
    ),
    "glm4": ("Glm4", {"eos_token_id": 0, "rope_parameters": HALF_ROPE}),
    "glm4_moe": (
        "Glm4Moe",
        ROUTED
        | {"n_group": 2, "topk_group": 1, "use_qk_norm": True, "attention_bias": True}
        | {"rope_parameters": HALF_ROPE, "num_nextn_predict_layers": 0},
    ),
    "minimax_m2": ("MiniMaxM2", LOCAL_EXPERTS | {"rope_parameters": HALF_ROPE}),
    "lfm2_moe": ("Lfm2Moe", TEXT["lfm2"][1] | EXPERTS | {"num_dense_layers": 1}),
    "granitemoehybrid": ("GraniteMoeHybrid", GRANITE_4 | LOCAL_EXPERTS),
    "granitemoehybrid without experts": (
        "GraniteMoeHybrid",
        GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96},
    ),
    "nemotron_h": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h with experts": (
        "NemotronH",
        NEMOTRON
        | ROUTED
        | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    ),
}
# These have a tensor that is more than a file's bytes in another order, so the command line cannot start warm.
EVERY_MODEL = MODELS | {
    "mistral4": (
        "Mistral4",
        DEEPSEEK
        | {"q_lora_rank": 32, "head_dim": 48}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    ),
    "kimi_linear": (
        "KimiLinear",
        {name: value for name, value in DEEPSEEK.items() if name != "n_routed_experts"}
        | {"num_local_experts": 8, "layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 1e-6}
        | {"linear_num_heads": 4, "linear_head_dim": 32},
    ),
    "qwen4_exp_text": (
        "Qwen4ExpText",
        TEXT["qwen3.5-moe"][1]
        | DELTA
        # Many heads make it unlikely that two blocks score the same.
        | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
        | {"indexer_budget": 8, "indexer_compress_ratio": 4, "hc_count": 2, "hc_lowrank": 32}
        | {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
        | {"output_gate_type": "sigmoid", "eos_token_id": 9, "seed": 77},
    ),
}


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer()


def model_named(name, **overrides):
    family, settings = EVERY_MODEL[name]
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this version of transformers has no {family}")
    sizes = {"vocab_size": 512, "intermediate_size": 96, "max_position_embeddings": 256, "tie_word_embeddings": False}
    # transformers has Mistral 4's class in another table.
    more = {transformers.Mistral4Config: transformers.Mistral4ForCausalLM} if family == "Mistral4" else {}
    with mock.patch.dict(transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content, more):
        model = tiny_model(family, **copy.deepcopy(sizes | settings | overrides))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("layer_scalar", "correction_bias", "expert_bias")):
            buffer += 0.2 * torch.rand_like(buffer)
    for bias_name, bias in model.named_parameters():
        if bias_name.endswith(("proj_bias", "ple.conv1d.weight")):
            bias.data += 0.2 * torch.randn_like(bias)
    return model
