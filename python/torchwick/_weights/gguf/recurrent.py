"""The settings of hybrid models: which layers are recurrent, and their sizes."""

import math
from typing import Any

from torchwick._weights.gguf.attention import key_heads_by_layer, period_of
from torchwick._weights.gguf.header import Header, SettingGroup, Settings

# By a tensor that only a layer of this kind has. Any other layer is a plain MLP.
_NEMOTRONS_LAYERS = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}


def _layer_types(header: Header, settings: Settings, kinds: dict[str, str], otherwise: str) -> list[str]:
    return [
        next((kind for name, kind in kinds.items() if f"blk.{layer}.{name}.weight" in header.tensors), otherwise)
        for layer in range(settings["num_hidden_layers"])
    ]


def layers_with(tensor: str, kind: str = "linear_attention") -> SettingGroup:
    """The layers that have this tensor are of this kind, and the others attend."""
    return SettingGroup(
        lambda header, settings: {"layer_types": _layer_types(header, settings, {tensor: kind}, "full_attention")},
        lambda _: {},
    )


def _read_delta_rule(header: Header, _: Settings) -> Settings:
    """The keys are those of Mamba, whose names they keep."""
    key_heads, value_heads, values = map(header.size, ("ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"))
    if value_heads % key_heads or values % value_heads:
        raise header.refusal(f"no model has {values} values in {value_heads} heads that share {key_heads} of keys")
    return {
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": header.size("ssm.state_size"),
        "linear_value_head_dim": values // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _write_delta_rule(config: Any) -> Settings:
    return {
        "full_attention_interval": period_of(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _read_kimi(header: Header, settings: Settings) -> Settings:
    return {
        "linear_num_heads": settings["num_attention_heads"],
        "linear_head_dim": header.size("kda.head_dim"),
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
    }


def _write_kimi(config: Any) -> Settings:
    if config.linear_num_heads != config.num_attention_heads:
        raise ValueError("a GGUF file of this architecture needs linear_num_heads to equal num_attention_heads")
    return {
        "attention.head_count_kv": key_heads_by_layer(config, 1),
        "kda.head_dim": config.linear_head_dim,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
    }


def mamba_2(*, heads: str, head: str, groups: str, state: str, kernel: str) -> SettingGroup:
    """Each model type has its own names for these sizes."""
    keys = {heads: "ssm.time_step_rank", groups: "ssm.group_count", state: "ssm.state_size", kernel: "ssm.conv_kernel"}

    def read(header: Header, _: Settings) -> Settings:
        own, inner = {name: header.size(key) for name, key in keys.items()}, header.size("ssm.inner_size")
        if inner % own[heads] or own[heads] % own[groups]:
            raise header.refusal(f"no model has {inner} channels in {own[heads]} heads and {own[groups]} groups")
        return own | {head: inner // own[heads]}

    def write(config: Any) -> Settings:
        if "linear_attention" not in config.layer_types:
            raise ValueError("a GGUF file of this architecture needs a Mamba layer, and this model has none")
        inner = getattr(config, heads) * getattr(config, head)
        return {key: getattr(config, name) for name, key in keys.items()} | {"ssm.inner_size": inner}

    return SettingGroup(read, write)


def _read_expansion(_: Header, settings: Settings) -> Settings:
    return {"mamba_expand": settings["mamba_n_heads"] * settings["mamba_d_head"] // settings["hidden_size"]}


def _read_nemotron(header: Header, settings: Settings) -> Settings:
    """Each layer is one mixer. Converters differ in what `feed_forward_length` holds, so the MLPs give their width."""
    kinds, epsilon = _layer_types(header, settings, _NEMOTRONS_LAYERS, "mlp"), settings["rms_norm_eps"]
    header.expect("attention.layer_norm_epsilon", epsilon)
    ups = [header.tensors.get(f"blk.{layer}.ffn_up.weight") for layer in range(len(kinds))]
    width = next(({"intermediate_size": int(each.shape[-1])} for each in ups if each), {})
    return {"layers_block_type": kinds, "layer_norm_epsilon": epsilon, **width}


def _write_nemotron(config: Any) -> Settings:
    if {"mlp", "moe"} <= set(config.layer_types):
        raise ValueError("a GGUF file of this architecture cannot hold both plain MLPs and experts")
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    return {
        "feed_forward_length": [widths.get(kind, 0) for kind in config.layer_types],
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }


def _read_short_convolution(header: Header, settings: Settings) -> Settings:
    return {"conv_L_cache": header.size("shortconv.l_cache"), "norm_eps": settings["rms_norm_eps"]}


def _read_lfm2_width(header: Header, _: Settings) -> Settings:
    return {"intermediate_size": header.size("feed_forward_length"), "block_auto_adjust_ff_dim": False}


def _write_lfm2_width(config: Any) -> Settings:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            width = math.ceil(int(multiplier * width) / config.block_multiple_of) * config.block_multiple_of
    return {"feed_forward_length": width}


DELTA_RULE = SettingGroup(_read_delta_rule, _write_delta_rule)
# The delta rule with a gate for each channel.
KIMI = SettingGroup(_read_kimi, _write_kimi)
EXPANSION = SettingGroup(_read_expansion, lambda _: {})
NEMOTRON = SettingGroup(_read_nemotron, _write_nemotron)
SHORT_CONVOLUTION = SettingGroup(_read_short_convolution, lambda config: {"shortconv.l_cache": config.conv_L_cache})
LFM2_WIDTH = SettingGroup(_read_lfm2_width, _write_lfm2_width)
