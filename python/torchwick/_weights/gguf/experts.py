"""The settings of experts and their routers, where they take more than another name."""

from typing import Any

from torchwick._weights.gguf.header import Header, SettingGroup, Settings, expected

# llama.cpp's numbers for a router's gating function. 0 leaves the choice to the architecture.
SOFTMAX, SIGMOID = 1, 2


def counts(count: str, chosen: str = "num_experts_per_tok") -> SettingGroup:
    def read(header: Header, _: Settings) -> Settings:
        experts = header.size("expert_count")
        return {count: experts, chosen: header.size("expert_used_count", most=experts)}

    return SettingGroup(
        read, lambda each: {"expert_count": getattr(each, count), "expert_used_count": getattr(each, chosen)}
    )


def gating(function: int) -> SettingGroup:
    """transformers has one function for each model type."""
    return SettingGroup(expected("expert_gating_func", 0, function).read, lambda _: {"expert_gating_func": function})


def leading_dense(name: str) -> SettingGroup:
    """How many layers come before the first that has experts."""
    return SettingGroup(
        lambda header, _: {name: header.size("leading_dense_block_count", 0, least=0)},
        lambda config: {"leading_dense_block_count": getattr(config, name)},
    )


def routes_by_sigmoid(header: Header) -> bool:
    """GLM-4.7-Flash's files name no function. Only a router with a sigmoid has a bias for choosing experts."""
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in header.tensors)
    return bool((header.value("expert_gating_func", int, 0) or (SIGMOID if has_bias else SOFTMAX)) == SIGMOID)


def _read_groups(header: Header, _: Settings) -> Settings:
    groups = header.size("expert_group_count", 1, least=0) or 1
    return {"n_group": groups, "topk_group": header.size("expert_group_used_count", 1, least=0, most=groups) or 1}


def _write_groups(config: Any) -> Settings:
    is_grouped = getattr(config, "topk_method", None) != "greedy"
    return {
        "expert_group_count": config.n_group if is_grouped else 1,
        "expert_group_used_count": config.topk_group if is_grouped else 1,
    }


def _read_normalising(header: Header, _: Settings) -> Settings:
    return {"norm_topk_prob": header.value("expert_weights_norm", bool, False)}


def _read_deepseek_2(header: Header, settings: Settings) -> Settings:
    # transformers' DeepSeek-V2 ignores this setting. Format 1 of our own files, which has no `general.type`, copied it
    # from such a model, so there it means nothing.
    if header.file.value("general.type", str, None):
        header.expect("expert_weights_norm", False)
    method = "greedy" if settings["n_group"] == 1 else "group_limited_greedy"
    return _read_normalising(header, settings) | {"topk_method": method}


def _read_sparse_layers(header: Header, settings: Settings) -> Settings:
    dense = header.size("leading_dense_block_count", 0, least=0)
    return {"mlp_layer_types": ["dense" if n < dense else "sparse" for n in range(settings["num_hidden_layers"])]}


def _write_sparse_layers(config: Any) -> Settings:
    return {"leading_dense_block_count": [*config.mlp_layer_types, "sparse"].index("sparse")}


def _read_granite(header: Header, settings: Settings) -> Settings:
    """Without experts, the shared one is the layer's only MLP."""
    width = settings["intermediate_size"]
    shared = header.size("expert_shared_feed_forward_length", width)
    if not has_experts(header):
        return {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": shared}
    return LOCAL.read(header, settings) | {"shared_intermediate_size": shared}


def _write_granite(config: Any) -> Settings:
    if not config.num_local_experts:
        return {"feed_forward_length": config.shared_intermediate_size}
    return LOCAL.write(config) | {"expert_shared_feed_forward_length": config.shared_intermediate_size}


def has_experts(header: Header) -> bool:
    return bool(header.value("expert_count", int, 0) > 0)


PLAIN = counts("num_experts")
LOCAL = counts("num_local_experts")
ROUTED = counts("n_routed_experts")
GROUPS = SettingGroup(_read_groups, _write_groups)
# Whether the chosen experts' weights are scaled to a sum of 1.
NORMALISING = SettingGroup(_read_normalising, lambda config: {"expert_weights_norm": bool(config.norm_topk_prob)})
DEEPSEEK_2 = SettingGroup(_read_deepseek_2, lambda _: {"expert_weights_norm": False})
SPARSE_LAYERS = SettingGroup(_read_sparse_layers, _write_sparse_layers)
GRANITE = SettingGroup(_read_granite, _write_granite)
