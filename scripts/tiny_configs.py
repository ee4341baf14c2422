"""Shrinks any transformers config to a model that runs in a moment, keeping one layer of each kind."""

import inspect
from typing import Any

VOCABULARY = 211
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size n_embd d_model emb_dim dim embedding_size word_embed_proj_dim embed_dim out_hidden_size "
    "attention_hidden_size lru_width projection_dim input_embedding_size output_embedding_size",
    32: "intermediate_size n_inner ffn_dim d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size intermediate_size_mlp d_inner dff "
    "moe_shared_expert_intermediate_size dense_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim d_head v_head_dim kv_lora_rank q_lora_rank kv_channels linear_key_head_dim linear_value_head_dim "
    "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size global_head_dim attention_head_dim "
    "swa_head_dim index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_state "
    "ssm_state_size state_size hidden_size_per_layer_input sliding_window laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_key_heads swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth n_shared_experts",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    128: "mamba_d_ssm",
}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_LAYER_KINDS = ("layer_types", "layers_block_type")
# Defaults that would leave a hybrid with one kind of layer, or that do not follow from the sizes above.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 48, "num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
}


def _layers_to_keep(stored: dict[str, Any]) -> list[int]:
    kinds = next((stored[name] for name in _LAYER_KINDS if isinstance(stored.get(name), list)), [])
    firsts = sorted(kinds.index(kind) for kind in set(kinds))
    return firsts if len(firsts) > 1 else [0, 1]


def _fit_rope(rope: Any, has_sections: bool) -> Any:
    """Sections share out the frequencies of a head, which now has fewer."""
    if not isinstance(rope, dict):
        return rope
    fitted = {name: _fit_rope(value, False) for name, value in rope.items()}
    if "mrope_section" in rope or (has_sections and "rope_type" in rope):
        frequencies = int(8 * rope.get("partial_rotary_factor", 1))
        fitted["mrope_section"] = [frequencies - 2 * (frequencies // 3), frequencies // 3, frequencies // 3]
    return fitted


def shrunk(config: Any) -> Any:
    stored, fields = config.to_dict(), inspect.signature(type(config)).parameters
    count = next((stored[name] for name in _LAYER_COUNTS if name in stored), None)
    kept = _layers_to_keep(stored)
    settings: dict[str, Any] = {"initializer_range": 0.1, "tie_word_embeddings": False, "is_decoder": True}
    settings |= dict.fromkeys(_LAYER_COUNTS, len(kept))
    settings |= {name: size for size, names in _SIZES.items() for name in names.split()}
    if "qk_rope_head_dim" in fields:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if stored.get("sliding_window") is None:
        del settings["sliding_window"]
    for name, value in stored.items():
        if isinstance(value, list) and len(value) == count and name not in settings:
            settings[name] = [value[min(layer, count - 1)] for layer in kept]
        elif name.endswith(("_token_id", "_token_index")):
            settings[name] = 0 if name == "pad_token_id" else None if name.startswith("eos") else VOCABULARY - 1
        elif name in config.sub_configs and value is not None:
            settings[name] = shrunk(getattr(config, name))
        elif name == "rope_parameters":
            settings[name] = _fit_rope(value, "mrope_section" in (config.ignore_keys_at_rope_validation or ()))
    if "num_key_value_heads" in fields and "num_attention_heads" in fields and "qk_rope_head_dim" not in fields:
        settings["num_key_value_heads"] = 2
    settings |= _SETTINGS.get(config.model_type, {})
    return type(config)(**{name: value for name, value in settings.items() if name in fields})
