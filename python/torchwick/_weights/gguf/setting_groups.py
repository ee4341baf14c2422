"""The settings of attention, experts and recurrent layers, where they take more than another name."""

import math
from typing import Any

from torchwick._weights.gguf.header import Header, SettingGroup, Settings
from torchwick._weights.gguf.rope import head_of

# llama.cpp knows Gemma 3's largest model, which scales its queries in its own way, by this count.
_LAYERS_OF_GEMMA_3_27B = 62
# The gating functions of DeepSeek-V2's routers and of V3's.
_SOFTMAX, _SIGMOID = 1, 2


def _checked_heads(header: Header, heads: int, key_heads: int, head: int) -> Settings:
    if not key_heads or heads % key_heads or head % 2:
        raise header.refusal(f"no model has {heads} heads of size {head} that share {key_heads} heads of keys")
    return {"num_key_value_heads": key_heads, "head_dim": head}


def _head_size(header: Header, settings: Settings, suffix: str = "") -> int:
    head = header.size(f"attention.key_length{suffix}", settings["hidden_size"] // settings["num_attention_heads"])
    if header.size(f"attention.value_length{suffix}", head) != head:
        raise header.refusal("keys and values of different sizes are not supported")
    return int(head)


def _read_heads(header: Header, settings: Settings) -> Settings:
    heads = settings["num_attention_heads"]
    return _checked_heads(header, heads, header.size("attention.head_count_kv", heads), _head_size(header, settings))


def _head_keys(key_heads: Any, head: int) -> Settings:
    return {"attention.head_count_kv": key_heads, "attention.key_length": head, "attention.value_length": head}


def _write_heads(config: Any) -> Settings:
    return _head_keys(config.num_key_value_heads, head_of(config))


def _experts(count: str, chosen: str = "num_experts_per_tok") -> SettingGroup:
    def read(header: Header, _: Settings) -> Settings:
        experts = header.size("expert_count")
        return {count: experts, chosen: header.size("expert_used_count", most=experts)}

    return SettingGroup(
        read, lambda each: {"expert_count": getattr(each, count), "expert_used_count": getattr(each, chosen)}
    )


def _read_delta_rule(header: Header, settings: Settings) -> Settings:
    """The keys are those of Mamba, whose names they keep."""
    key_heads, value_heads, values = map(header.size, ("ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"))
    if value_heads % key_heads or values % value_heads:
        raise header.refusal(f"no model has {values} values in {value_heads} heads that share {key_heads} of keys")
    is_linear = [f"blk.{layer}.ssm_conv1d.weight" in header.tensors for layer in range(settings["num_hidden_layers"])]
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": header.size("ssm.state_size"),
        "linear_value_head_dim": values // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _period(config: Any) -> int:
    """llama.cpp takes every so many layers for one of full attention."""
    period = [*config.layer_types, "full_attention"].index("full_attention") + 1
    if any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(config.layer_types, 1)):
        raise ValueError("a GGUF file of this architecture needs its layers of full attention at even distances")
    return period


def _write_delta_rule(config: Any) -> Settings:
    return {
        "full_attention_interval": _period(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _layer_types(has_window: list[Any]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in has_window]


def _window(header: Header) -> int:
    return int(header.size("attention.sliding_window", 0, least=0, most=2**31 - 1))


def windows(usual_period: int) -> SettingGroup:
    def read(header: Header, settings: Settings) -> Settings:
        window, layers, key = _window(header), settings["num_hidden_layers"], "attention.sliding_window_pattern"
        if isinstance(header.value(key, object, None), list):
            pattern = header.by_layer(key, layers)
        else:
            period = header.size(key, usual_period)
            pattern = [number % period for number in range(1, layers + 1)]
        types = _layer_types([window and each for each in pattern])
        return {"layer_types": types, "sliding_window": window or settings["max_position_embeddings"]}

    def write(config: Any) -> Settings:
        return {"attention.sliding_window": config.sliding_window, "attention.sliding_window_pattern": _period(config)}

    return SettingGroup(read, write)


def _read_one_window(header: Header, settings: Settings) -> Settings:
    return {"sliding_window": window if 0 < (window := _window(header)) < settings["max_position_embeddings"] else None}


def _read_gemma_3_scale(_: Header, settings: Settings) -> Settings:
    is_largest = settings["num_hidden_layers"] == _LAYERS_OF_GEMMA_3_27B
    per_head = settings["hidden_size"] // settings["num_attention_heads"]
    return {"query_pre_attn_scalar": per_head if is_largest else settings["head_dim"]}


def _read_gemma_4(header: Header, settings: Settings) -> Settings:
    layers, heads = settings["num_hidden_layers"], settings["num_attention_heads"]
    has_window = header.by_layer("attention.sliding_window_pattern", layers)
    if has_window[-1]:
        # transformers would give that layer full attention anyway.
        raise header.refusal(
            "its attention.sliding_window_pattern gives the last layer a window, which is not supported"
        )
    key_heads, widths = (header.by_layer(key, layers) for key in ("attention.head_count_kv", "feed_forward_length"))
    full = _checked_heads(header, heads, key_heads[-1], _head_size(header, settings))
    first_full = has_window.index(False)
    mixture = _GEMMA_4_EXPERTS.read(header, settings) if "blk.0.ffn_gate_inp.weight" in header.tensors else {}
    return {
        **_checked_heads(header, heads, key_heads[0], _head_size(header, settings, "_swa")),
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{part}.weight" in header.tensors for part in ("v", "qkv")),
        "layer_types": _layer_types(has_window),
        "sliding_window": header.size("attention.sliding_window"),
        "num_kv_shared_layers": header.size("attention.shared_kv_layers", 0, least=0, most=layers - 1),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": header.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": bool(mixture),
        "moe_intermediate_size": header.size("expert_feed_forward_length") if mixture else None,
        **mixture,
    }


def _write_gemma_4(config: Any) -> Settings:
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    narrow = len(layers) - (config.num_kv_shared_layers if config.use_double_wide_mlp else 0)
    keys = {
        **_head_keys([layer.num_key_value_heads for layer in layers], layers[-1].head_dim),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), layers[0].head_dim),
        "rope.dimension_count_swa": layers[0].head_dim,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.sliding_window": config.sliding_window,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": [config.intermediate_size * (1 + (n >= narrow)) for n in range(len(layers))],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
    }
    if config.enable_moe_block:
        keys |= _GEMMA_4_EXPERTS.write(config) | {"expert_feed_forward_length": config.moe_intermediate_size}
    return keys


def _read_lfm2(header: Header, settings: Settings) -> Settings:
    """A layer without keys is a convolution."""
    key_heads = header.by_layer("attention.head_count_kv", settings["num_hidden_layers"])
    return {
        **_checked_heads(header, settings["num_attention_heads"], max(key_heads), _head_size(header, settings)),
        "layer_types": ["full_attention" if count else "conv" for count in key_heads],
        "conv_L_cache": header.size("shortconv.l_cache"),
        "intermediate_size": header.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": settings["rms_norm_eps"],
    }


def _write_lfm2(config: Any) -> Settings:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            width = math.ceil(int(multiplier * width) / config.block_multiple_of) * config.block_multiple_of
    key_heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    return _head_keys(key_heads, head_of(config)) | {
        "shortconv.l_cache": config.conv_L_cache,
        "feed_forward_length": width,
    }


def _read_granite(header: Header, settings: Settings) -> Settings:
    # Here this key says whether the model has RoPE at all.
    header.expect("rope.scaling.finetuned", True)
    return {"attention_multiplier": header.real("attention.scale", 0.0) or settings["head_dim"] ** -0.5}


def routes_by_sigmoid(header: Header) -> bool:
    """GLM-4.7-Flash's files name no function. Only a router with a sigmoid has a bias for choosing experts."""
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in header.tensors)
    return bool((header.value("expert_gating_func", int, 0) or (_SIGMOID if has_bias else _SOFTMAX)) == _SIGMOID)


def _read_deepseek(header: Header, settings: Settings) -> Settings:
    """Newer files give the sizes of the latent as those of keys and values, and the true ones under other keys."""
    key, value = (header.size(f"attention.{part}_length") for part in ("key", "value"))
    key, turned = header.size("attention.key_length_mla", key), header.size("rope.dimension_count", most=key - 1)
    groups = header.size("expert_group_count", 1, least=0) or 1
    header.expect("expert_gating_func", 0, _SOFTMAX, _SIGMOID)
    # transformers' DeepSeek-V2 ignores this setting. Format 1 of our own files, which has no `general.type`, copied it
    # from such a model, so there it means nothing.
    if not routes_by_sigmoid(header) and header.file.value("general.type", str, None):
        header.expect("expert_weights_norm", False)
    return {
        "num_key_value_heads": settings["num_attention_heads"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key - turned,
        "v_head_dim": header.size("attention.value_length_mla", value),
        "q_lora_rank": header.size("attention.q_lora_rank", 0, least=0) or None,
        "first_k_dense_replace": header.size("leading_dense_block_count", 0, least=0),
        "n_group": groups,
        "topk_group": header.size("expert_group_used_count", 1, least=0, most=groups) or 1,
        "topk_method": "greedy" if groups == 1 else "group_limited_greedy",
        "norm_topk_prob": header.value("expert_weights_norm", bool, False),
        "num_nextn_predict_layers": header.size("nextn_predict_layers", 0, least=0),
    }


def _write_deepseek(config: Any) -> Settings:
    is_grouped, is_v2 = getattr(config, "topk_method", None) != "greedy", config.model_type == "deepseek_v2"
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_group_count": config.n_group if is_grouped else 1,
        "expert_group_used_count": config.topk_group if is_grouped else 1,
        "expert_weights_norm": bool(config.norm_topk_prob) and not is_v2,
        "expert_gating_func": _SOFTMAX if is_v2 else _SIGMOID,
    }


HEADS = SettingGroup(_read_heads, _write_heads)
EXPERTS = _experts("num_experts")
LOCAL_EXPERTS = _experts("num_local_experts")
ROUTED_EXPERTS = _experts("n_routed_experts")
_GEMMA_4_EXPERTS = _experts("num_experts", "top_k_experts")
DELTA_RULE = SettingGroup(_read_delta_rule, _write_delta_rule)
ONE_WINDOW = SettingGroup(_read_one_window, lambda config: {"attention.sliding_window": config.sliding_window or 0})
GEMMA_3_SCALE = SettingGroup(_read_gemma_3_scale, lambda _: {})
GEMMA_4 = SettingGroup(_read_gemma_4, _write_gemma_4)
LFM2 = SettingGroup(_read_lfm2, _write_lfm2)
GRANITE = SettingGroup(_read_granite, lambda config: {"attention.scale": float(config.attention_multiplier)})
DEEPSEEK = SettingGroup(_read_deepseek, _write_deepseek)
