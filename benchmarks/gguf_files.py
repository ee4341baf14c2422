"""Writes GGUF files as llama.cpp's converter lays them out. The tests use this too."""

import functools
import json

import gguf
import numpy as np
from torchwick._weights.gguf.random_blocks import BLOCK_TYPES as BLOCK_TYPES
from torchwick._weights.gguf.random_blocks import random_blocks as random_blocks
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def start_gguf(path, config, **options):
    writer = gguf.GGUFWriter(path, config.model_type.replace("_", ""), **options)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "qwen3_moe":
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
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type.replace("_", "").upper()], layers)


def stored_tensors(config, name, values):
    """The names and values that a file holds for a parameter."""
    names = _names(config.model_type, config.num_hidden_layers)
    if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if name.endswith("gate_up_proj"):
        for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
            yield names.get_name(name.replace("gate_up", part)) + ".weight", half
    else:
        yield names.get_name(name + ".weight" * name.endswith("_proj"), (".weight", ".bias")), values


def write_gguf(path, model, kind="F32", adjust=lambda writer: None, **options):
    """Matrices other than routers are stored as `kind`. `adjust` may change the writer before it writes."""
    writer = start_gguf(path, model.config, **options)
    for source, parameter in model.named_parameters():
        for name, values in stored_tensors(model.config, source, parameter.detach().float().numpy()):
            stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 and "gate_inp" not in name else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    adjust(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
