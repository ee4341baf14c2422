"""Writes GGUF files as llama.cpp's converter lays them out. The tests use this too."""

import functools
import itertools
import json
import os

import gguf
import numpy as np
import torch
from torchwick._weights.gguf import ngrams
from torchwick._weights.gguf.architectures import architecture_for
from torchwick._weights.gguf.config import header_keys
from torchwick._weights.gguf.random_blocks import BLOCK_TYPES as BLOCK_TYPES
from torchwick._weights.gguf.random_blocks import random_blocks as random_blocks
from torchwick._weights.gguf.writing import add_key
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The ends of names within a layer that the `gguf` package's table lacks.
_RENAMED = {
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    **{f"indexer.{part}_layernorm.weight": f"indexer.{part}_norm.weight" for part in "qk"},
    **{f"ple.{part}_proj.weight": f"ple_{part}.weight" for part in ("key", "value")},
    **{f"ple.{part}.weight": f"ple_{part}.weight" for part in ("norm_key", "norm_query", "norm_conv")},
}
# The modules that mix several residual streams, and their parts.
_MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
_MIXERS_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}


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


def start_without_tokenizer(path, model):
    """With the header of `save_gguf`. Also returns the values of the tensors that the header has announced."""
    architecture = architecture_for(model.config.model_type)
    keys = header_keys(architecture, model.config) | ngrams.constant_keys(dict(model.named_buffers()))
    writer, tensors = gguf.GGUFWriter(path, architecture.name), []
    writer.add_tokenizer_model("no_vocab")
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor_info(key, value.shape, value.dtype, value.nbytes)
            tensors.append(value)
        else:
            add_key(writer, f"{architecture.name}.{key}", value)
    return writer, tensors


def write_header(writer):
    """Gives the file its whole length, and returns where each tensor is to go."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    sizes = [writer.fout[0].tell(), *(tensor.nbytes for tensor in writer.tensors[0].values())]
    writer.close()
    *offsets, end = itertools.accumulate(writer.ggml_pad(size, writer.data_alignment) for size in sizes)
    os.truncate(writer.path, end)
    return offsets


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
    numbers = {name.replace("-", ""): number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    # The `gguf` package does not know Qwen's newest, whose other names are its predecessor's.
    return gguf.get_tensor_name_map(numbers[_architecture(model_type).replace("qwen4exp", "qwen35moe")], layers)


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
    """The names and values that a file holds for a parameter, whose values have `size_as_rows`."""
    names = _names(config.model_type, config.num_hidden_layers)
    if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if is_hybrid(config) and "norm" in name and ".linear_attn." not in name:
        values = values + 1
    *_, module, part, _ = ["", *name.split(".")]
    block = f"blk.{name.split('.')[2]}." if name.startswith("model.layers.") else ""
    if module in _MIXERS:
        yield f"{block}{_MIXERS[module]}_{_MIXERS_PARTS[part]}.weight", values
    elif part == "index_qk_proj":
        for kind, rows in zip("qk", np.split(values, [-config.indexer_head_dim]), strict=True):
            yield f"{block}indexer.{kind}_proj.weight", rows
    elif part == "ngram_embedding":
        yield ngrams.TABLE, values
    elif (module, part) == ("ple", "conv1d"):
        yield f"{block}ple_conv1d.weight", values[:, 0]
    elif ".linear_attn." in name:
        for stored, rows in _delta_rule_tensors(config, name.split(".")[4], values).items():
            yield block + stored, rows
    elif renamed := [stored for ending, stored in _RENAMED.items() if name.endswith(ending)]:
        yield block + renamed[0], values
    elif "shared_expert_gate" in name:
        yield names.get_name(name, (".weight",)), values[0]
    elif "gate_up_proj" in name and config.model_type == "gpt_oss":
        for turn, part in enumerate(("gate", "up")):
            last = "bias" if name.endswith("bias") else "weight"
            yield f"{block}ffn_{part}_exps.{last}", values[:, turn::2]
    elif name.endswith("gate_up_proj") and config.model_type != "gemma4_text":
        for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
            yield names.get_name(name.replace("gate_up", part)) + ".weight", half
    else:
        yield names.get_name(name + ".weight" * name.endswith("_proj"), (".weight", ".bias")), values


def _has_inputs_first(config, name):
    return config.model_type == "gpt_oss" and name.endswith("_proj")


def _blocks_span_heads(config, name, block):
    """Such blocks cannot be put in a file's order of heads, so they are taken to have it already."""
    return name.endswith("linear_attn.out_proj.weight") and config.linear_value_head_dim % block != 0


def size_as_rows(config, name, size):
    """Blocks run along a matrix's inputs."""
    return torch.Size([size[0], size[2], size[1]]) if _has_inputs_first(config, name) else size


def stored_rows(config, name, rows, block):
    """As `stored_tensors`, for rows of blocks that have `block` weights each."""
    if _blocks_span_heads(config, name, block):
        return [(f"blk.{name.split('.')[2]}.ssm_out.weight", rows)]
    return stored_tensors(config, name, rows)


def from_rows(config, name, tensor, block):
    """The parameter whose `stored_rows` have the weights in the memory of `tensor`, which has the parameter's shape."""
    if _blocks_span_heads(config, name, block):
        heads = tensor.unflatten(1, (-1, config.linear_num_key_heads, config.linear_value_head_dim))
        return heads.transpose(1, 2).flatten(1)
    return tensor.view(size_as_rows(config, name, tensor.shape)).mT if _has_inputs_first(config, name) else tensor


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
