"""Writes GGUF files as llama.cpp's converter lays them out. The tests use this too."""

import functools
import json

import gguf
import numpy as np
from torchwick._weights.gguf.random_blocks import BLOCK_TYPES as BLOCK_TYPES
from torchwick._weights.gguf.random_blocks import random_blocks as random_blocks
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def _architecture(model_type):
    return model_type.removesuffix("_text").replace("_", "")


def is_hybrid(config):
    return hasattr(config, "linear_num_key_heads")


def _add_delta_rule(writer, config):
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
    if "mrope_section" in config.rope_parameters:
        writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
    if hasattr(config, "num_experts"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def start_gguf(path, config, **options):
    writer = gguf.GGUFWriter(path, _architecture(config.model_type), **options)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    if hasattr(config, "intermediate_size"):
        writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if is_hybrid(config):
        _add_delta_rule(writer, config)
    if hasattr(config, "num_experts"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()).astype("f4"))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    return writer


def add_byte_level_tokenizer(writer, tokenizer, splitting):
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {each["id"]: 3 if each["special"] else 4 for each in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([added.get(number, 1) for number in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


@functools.cache
def _names(model_type, layers):
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(model_type).upper()], layers)


def _delta_rule_tensors(config, part, values):
    key_heads, keys = config.linear_num_key_heads, config.linear_num_key_heads * config.linear_key_head_dim
    sharing = 1 if config.model_type == "qwen3_next" else config.linear_num_value_heads // key_heads

    def in_turns(heads):
        return heads.reshape(key_heads, sharing, -1).swapaxes(0, 1).reshape(heads.shape)

    if part == "in_proj_qkvz":
        ends = np.cumsum([keys, keys, (len(values) - 2 * keys) // 2]) // key_heads
        parts = np.split(values.reshape(key_heads, -1, values.shape[1]), ends, axis=1)
        *first, gate = (each.reshape(-1, values.shape[1]) for each in parts)
        return {"attn_qkv.weight": np.concatenate(first), "attn_gate.weight": gate}
    if part in ("in_proj_qkv", "conv1d"):
        joined = np.concatenate([values[: 2 * keys], in_turns(values[2 * keys :])]).reshape(len(values), -1)
        return {"attn_qkv.weight" if part == "in_proj_qkv" else "ssm_conv1d.weight": joined}
    if part == "out_proj":
        return {
            "ssm_out.weight": values.reshape(len(values), key_heads, sharing, -1).swapaxes(1, 2).reshape(values.shape)
        }
    if part == "A_log":
        return {"ssm_a": -np.exp(in_turns(values))}
    if part in ("norm", "in_proj_ba"):
        return {f"ssm_{part.removeprefix('in_proj_')}.weight": values}
    names = {"in_proj_z": "attn_gate.weight", "in_proj_a": "ssm_alpha.weight", "in_proj_b": "ssm_beta.weight"}
    return {names.get(part, "ssm_dt.bias"): in_turns(values)}


def stored_tensors(config, name, values):
    """The names and values that a file holds for a parameter."""
    names = _names(config.model_type, config.num_hidden_layers)
    if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if is_hybrid(config) and name.endswith("norm.weight") and ".linear_attn." not in name:
        values = values + 1
    if ".linear_attn." in name:
        for stored, part in _delta_rule_tensors(config, name.split(".")[4], values).items():
            yield f"blk.{name.split('.')[2]}.{stored}", part
    elif "shared_expert_gate" in name:
        yield names.get_name(name, (".weight",)), values[0]
    elif name.endswith("gate_up_proj"):
        for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
            yield names.get_name(name.replace("gate_up", part)) + ".weight", half
    else:
        yield names.get_name(name + ".weight" * name.endswith("_proj"), (".weight", ".bias")), values


def write_gguf(path, model, kind="F32", adjust=lambda writer: None, **options):
    """Matrices but routers and convolutions are stored as `kind`. `adjust` may change the writer before it writes."""
    writer = start_gguf(path, model.config, **options)
    for source, parameter in model.named_parameters():
        for name, values in stored_tensors(model.config, source, parameter.detach().float().numpy()):
            is_matrix = values.ndim > 1 and "gate_inp" not in name and "conv1d" not in name
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    adjust(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
