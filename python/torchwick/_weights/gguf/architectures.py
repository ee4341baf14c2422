"""GGUF's architectures, a row for each. A row serves both reading and writing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torchwick._extension import core
from torchwick._weights.gguf import attention, experts, ngrams, recurrent, rope
from torchwick._weights.gguf import tensor_rules as tensors
from torchwick._weights.gguf.header import (
    Header,
    SettingGroup,
    expected,
    factor,
    fixed,
    optional_size,
    shown_by,
    sizes,
    unused,
)


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    groups: tuple[SettingGroup, ...]
    # Other model types that are written as this one.
    relatives: tuple[str, ...] = ()
    # Where rows share their name, a file belongs to the first that claims it.
    claims: Callable[[Header], bool] = lambda header: True
    # Where rows share their model type, a config is written by the first that it suits.
    suits: Callable[[Any], bool] = lambda config: True
    # llama.cpp's RoPE for this one turns neighbouring features together, and transformers' turns a head's two halves.
    turns_neighbours: bool = False
    # The model adds 1 to a norm's weights as it runs, and the converter has done that for it.
    shifts_norms: bool = False
    # What llama.cpp demands of the output layer, if anything: that the file has one, or that it is the embedding.
    output_layer: Literal["stored", "tied"] | None = None
    # Whether a file's MTP head is read and written.
    holds_head: bool = False
    # For the tensors that the `gguf` package's table lacks, or that the converter changes. A key is the name of a
    # parameter or of its module, within its layer if it has one.
    rules: Mapping[str, tensors.Rule] = field(default_factory=dict)
    # The same for the modules of an MTP head that are outside its layer.
    head_rules: Mapping[str, tensors.Rule] = field(default_factory=dict)
    # The architecture whose table of names serves, if the `gguf` package lacks this one.
    named_as: str | None = None


_ATTENTION = attention.HEADS, rope.WHOLE_HEAD
_WIDTH = sizes(intermediate_size="feed_forward_length")
_DENSE = *_ATTENTION, _WIDTH
_EXPERT_WIDTH = sizes(moe_intermediate_size="expert_feed_forward_length")
_EXPERTS = experts.PLAIN, _EXPERT_WIDTH
_QWEN_3_EXPERTS = *_EXPERTS, fixed(norm_topk_prob=True)
_SHARED_EXPERT = sizes(shared_expert_intermediate_size="expert_shared_feed_forward_length")
_HYBRID = attention.HEADS, rope.PART_OF_A_HEAD, recurrent.layers_with("ssm_conv1d"), recurrent.DELTA_RULE
_QWEN_3_5 = *_HYBRID, rope.INTERLEAVED_SECTIONS
_SOFT_CAP = factor("final_logit_softcapping", "final_logit_softcapping", None)
_SIGMOID, _SOFTMAX = experts.gating(experts.SIGMOID), experts.gating(experts.SOFTMAX)
_HEAD_LAYERS = SettingGroup(optional_size("num_nextn_predict_layers", "nextn_predict_layers", 0).read, lambda _: {})
# DeepSeek's router, which many others have taken over.
_ROUTING = (
    *(_EXPERT_WIDTH, experts.GROUPS, sizes(n_shared_experts="expert_shared_count")),
    factor("routed_scaling_factor", "expert_weights_scale", 1.0),
)
_DEEPSEEK_EXPERTS = *_ROUTING, experts.ROUTED, experts.leading_dense("first_k_dense_replace"), _WIDTH
_DEEPSEEK = attention.LATENT, rope.DEEPSEEK, *_DEEPSEEK_EXPERTS
_GLM = attention.HEADS, rope.PART_OF_A_HEAD, shown_by("attention_bias", "attn_q.bias", "attn_qkv.bias")
_LFM2 = (
    attention.HYBRID_HEADS,
    rope.WHOLE_HEAD,
    recurrent.layers_with("shortconv.conv", "conv"),
    recurrent.SHORT_CONVOLUTION,
)

_GRANITE_SCALES = (
    attention.GRANITE,
    factor("embedding_multiplier", "embedding_scale", 1.0),
    factor("residual_multiplier", "residual_scale", 1.0),
    factor("logits_scaling", "logit_scale", 1.0),
)
_GRANITE = *_DENSE, *_GRANITE_SCALES, expected("rope.scaling.finetuned", True)
_GRANITE_ROUTER = {"block_sparse_moe.router": tensors.named("ffn_gate_inp")}
_GRANITE_HYBRID = (
    *(attention.HYBRID_HEADS, rope.WHOLE_HEAD, rope.SWITCH, *_GRANITE_SCALES, _WIDTH, experts.GRANITE),
    recurrent.layers_with("ssm_in"),
    recurrent.mamba_2(
        heads="mamba_n_heads",
        head="mamba_d_head",
        groups="mamba_n_groups",
        state="mamba_d_state",
        kernel="mamba_d_conv",
    ),
    *(recurrent.EXPANSION, shown_by("mamba_conv_bias", "ssm_conv1d.bias")),
)
_GRANITE_HYBRID_RULES = {
    **_GRANITE_ROUTER,
    **tensors.mamba_2("mamba", "mamba_n_groups"),
    "shared_mlp.input_linear": tensors.beside_experts(
        tensors.halves("ffn_gate_shexp", "ffn_up_shexp"), tensors.halves("ffn_gate", "ffn_up")
    ),
    "shared_mlp.output_linear": tensors.beside_experts(tensors.named("ffn_down_shexp"), tensors.named("ffn_down")),
}

_NEMOTRON = (
    *(attention.HYBRID_HEADS, recurrent.NEMOTRON, unused("rope.dimension_count", "rope.freq_base")),
    recurrent.mamba_2(
        heads="mamba_num_heads", head="mamba_head_dim", groups="n_groups", state="ssm_state_size", kernel="conv_kernel"
    ),
    *(shown_by("use_conv_bias", "ssm_conv1d.bias"), shown_by("mlp_bias", "ffn_up.bias")),
)
_NEMOTRON_EXPERTS = (
    *(*_ROUTING, experts.ROUTED, experts.NORMALISING, _SIGMOID),
    sizes(moe_shared_expert_intermediate_size="expert_shared_feed_forward_length"),
    optional_size("moe_latent_size", "moe_latent_size", None),
)
_NEMOTRON_RULES = {
    **tensors.mamba_2("mixer", "n_groups"),
    "model.embeddings": tensors.named("token_embd"),
    "model.norm_f": tensors.named("output_norm"),
    "norm": tensors.named("attn_norm"),
    "mixer.o_proj": tensors.named("attn_output"),
    "mixer.gate.weight": tensors.named("ffn_gate_inp"),
    **{f"mixer.{part}_proj": tensors.named(f"ffn_{part}") for part in ("up", "down")},
    **{f"mixer.shared_experts.{part}_proj": tensors.named(f"ffn_{part}_shexp") for part in ("up", "down")},
    "mixer.fc1_latent_proj": tensors.named("ffn_latent_down"),
    "mixer.fc2_latent_proj": tensors.named("ffn_latent_up"),
}

_KIMI = (
    *(attention.LATENT, unused("rope.freq_base"), recurrent.layers_with("ssm_conv1d_q"), recurrent.KIMI),
    *(*_ROUTING, experts.LOCAL, experts.SPARSE_LAYERS, _SIGMOID, fixed(norm_topk_prob=True), _WIDTH),
)
_KIMI_RULES = {
    "self_attn.conv1d": tensors.convolution(
        *(f"ssm_conv1d_{part}" for part in "qkv"), shape=lambda channels, taps: [channels, 1, taps]
    ),
    **{f"self_attn.forget_gate.f_{part}_proj": tensors.named(f"ssm_f_{part}") for part in "ab"},
    "self_attn.forget_gate.dt_bias": tensors.exact("ssm_dt.bias"),
    "self_attn.forget_gate.A_log": tensors.exact("ssm_a", change=core.Change.LOG_OF_NEGATIVE),
}

_QWEN_4 = (
    *(*_QWEN_3_5, *_QWEN_3_EXPERTS, _SHARED_EXPERT, attention.INDEXER, ngrams.GROUP),
    sizes(hc_count="hyper_connection.count", hc_lowrank="hyper_connection.low_rank"),
    fixed(output_gate_type="sigmoid"),
)
_QWEN_4_RULES = {
    **tensors.stream_mixer("attn_hyper_connection", "hc_attn"),
    **tensors.stream_mixer("mlp_hyper_connection", "hc_ffn"),
    **tensors.stream_mixer("model.hyper_connection_mixer", "output_hc"),
    "self_attn.indexer.index_qk_proj": tensors.indexers_projection,
    **{f"self_attn.indexer.{part}_layernorm": tensors.shifted_norm(f"indexer.{part}_norm") for part in "qk"},
    **{f"ple.{part}_proj": tensors.named(f"ple_{part}") for part in ("key", "value")},
    **{f"ple.norm_{part}": tensors.shifted_norm(f"ple_norm_{part}") for part in ("key", "query", "conv")},
    "ple.conv1d": tensors.convolution("ple_conv1d"),
    "ple.ple_embedding.ngram_embedding": lambda wanted: tensors.Source({ngrams.TABLE: wanted.shape}),
}
_QWEN_4_HEAD = {
    **tensors.stream_mixer("model.hyper_connection_mixer", "hc_head"),
    **{f"joiner.{part}_proj": tensors.half_of_the_inputs("eh_proj", half) for half, part in enumerate("eh")},
}

ARCHITECTURES = [
    Architecture("llama", "mixtral", (*_DENSE, experts.LOCAL), claims=experts.has_experts, turns_neighbours=True),
    Architecture("llama", "llama", _DENSE, relatives=("mistral",), turns_neighbours=True),
    Architecture("smollm3", "smollm3", (*_DENSE, attention.ROPE_PATTERN), turns_neighbours=True),
    Architecture("mistral3", "ministral3", (*_DENSE, rope.MISTRAL_3), turns_neighbours=True),
    Architecture("mistral4", "mistral4", (*_DEEPSEEK, rope.MISTRAL_4, experts.NORMALISING, _SOFTMAX)),
    Architecture("qwen2", "qwen2", _DENSE),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        (*_ATTENTION, *_EXPERTS, _SHARED_EXPERT, fixed(norm_topk_prob=False)),
        output_layer="stored",
    ),
    Architecture("qwen2vl", "qwen2", (*_DENSE, rope.UNUSED_SECTIONS), relatives=("qwen2_vl_text", "qwen2_5_vl_text")),
    Architecture("qwen3", "qwen3", _DENSE),
    Architecture("qwen3moe", "qwen3_moe", (*_ATTENTION, *_QWEN_3_EXPERTS)),
    Architecture("qwen3vl", "qwen3", (*_DENSE, rope.UNUSED_SECTIONS), relatives=("qwen3_vl_text",)),
    Architecture(
        "qwen3vlmoe",
        "qwen3_moe",
        (*_ATTENTION, *_QWEN_3_EXPERTS, rope.UNUSED_SECTIONS),
        relatives=("qwen3_vl_moe_text",),
    ),
    Architecture(
        "qwen3next", "qwen3_next", (*_HYBRID, *_QWEN_3_EXPERTS, _SHARED_EXPERT), shifts_norms=True, holds_head=True
    ),
    Architecture("qwen35", "qwen3_5_text", (*_QWEN_3_5, _WIDTH), shifts_norms=True, holds_head=True),
    Architecture(
        "qwen35moe",
        "qwen3_5_moe_text",
        (*_QWEN_3_5, *_QWEN_3_EXPERTS, _SHARED_EXPERT),
        shifts_norms=True,
        holds_head=True,
    ),
    Architecture(
        "qwen4exp",
        "qwen4_exp_text",
        _QWEN_4,
        shifts_norms=True,
        holds_head=True,
        rules=_QWEN_4_RULES,
        head_rules=_QWEN_4_HEAD,
        named_as="qwen35moe",
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        (
            *(*_ATTENTION, rope.EXACT_BANDS, attention.windows(2), experts.LOCAL),
            sizes(intermediate_size="expert_feed_forward_length"),
        ),
        output_layer="stored",
        rules={"mlp.experts.down_proj_bias": tensors.whole_name("ffn_down_exps.bias")},
    ),
    Architecture(
        "gemma2",
        "gemma2",
        (*_DENSE, attention.windows(2, usual_window=4096), attention.gemmas_scale(46), attention.SOFT_CAPS),
        shifts_norms=True,
        output_layer="tied",
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        (attention.HEADS, rope.GEMMA, attention.windows(6), attention.gemmas_scale(62), _WIDTH, _SOFT_CAP),
        shifts_norms=True,
    ),
    Architecture(
        "gemma4",
        "gemma4_text",
        (attention.GEMMA_4, rope.GEMMA, _SOFT_CAP),
        rules={
            "router.scale": tensors.whole_name("ffn_gate_inp.scale"),
            "router.per_expert_scale": tensors.whole_name("ffn_down_exps.scale"),
        },
    ),
    Architecture("phi3", "phi3", (attention.HEADS, rope.LONG, attention.ONE_WINDOW, _WIDTH)),
    Architecture(
        "olmo2",
        "olmo3",
        (attention.HEADS, rope.OLMO_3, attention.windows(4), _WIDTH),
        claims=attention.has_window,
        output_layer="stored",
    ),
    Architecture("olmo2", "olmo2", _DENSE, output_layer="stored"),
    Architecture("granite", "granite", _GRANITE, turns_neighbours=True),
    Architecture("granitemoe", "granitemoe", (*_GRANITE, experts.LOCAL), turns_neighbours=True, rules=_GRANITE_ROUTER),
    Architecture(
        "granitehybrid", "granitemoehybrid", _GRANITE_HYBRID, turns_neighbours=True, rules=_GRANITE_HYBRID_RULES
    ),
    Architecture(
        "nemotron_h_moe",
        "nemotron_h",
        (*_NEMOTRON, *_NEMOTRON_EXPERTS),
        suits=lambda config: "moe" in config.layer_types,
        turns_neighbours=True,
        rules=_NEMOTRON_RULES,
    ),
    Architecture("nemotron_h", "nemotron_h", _NEMOTRON, turns_neighbours=True, rules=_NEMOTRON_RULES),
    Architecture("lfm2", "lfm2", (*_LFM2, recurrent.LFM2_WIDTH)),
    Architecture(
        "lfm2moe", "lfm2_moe", (*_LFM2, _WIDTH, *_EXPERTS, experts.leading_dense("num_dense_layers"), _SIGMOID)
    ),
    Architecture("glm4", "glm4", (*_GLM, _WIDTH)),
    Architecture(
        "glm4moe",
        "glm4_moe",
        (
            *(*_GLM, *_DEEPSEEK_EXPERTS, experts.NORMALISING, _SIGMOID, _HEAD_LAYERS),
            *(shown_by("use_qk_norm", "attn_q_norm.weight"), unused("rope.dimension_sections")),
        ),
        holds_head=True,
    ),
    Architecture(
        "minimax-m2",
        "minimax_m2",
        (
            *(attention.HEADS, rope.PART_OF_A_HEAD, experts.LOCAL, _SIGMOID, _WIDTH),
            sizes(intermediate_size="expert_feed_forward_length"),
        ),
        output_layer="stored",
    ),
    Architecture(
        "deepseek2",
        "deepseek_v3",
        (*_DEEPSEEK, experts.NORMALISING, _SIGMOID, _HEAD_LAYERS),
        claims=experts.routes_by_sigmoid,
        holds_head=True,
    ),
    Architecture("deepseek2", "deepseek_v2", (*_DEEPSEEK, experts.DEEPSEEK_2, _SOFTMAX, _HEAD_LAYERS), holds_head=True),
    Architecture("kimi-linear", "kimi_linear", _KIMI, output_layer="stored", rules=_KIMI_RULES),
]


def _names() -> str:
    return ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES))


def architecture_in(header: Header) -> Architecture:
    found = next((each for each in ARCHITECTURES if each.name == header.architecture and each.claims(header)), None)
    if found is None:
        raise header.refusal(f"its architecture is {header.architecture}; the supported ones are {_names()}")
    if (kind := header.file.value("general.type", str, "model")) != "model":
        raise header.refusal(f"its type is {kind}; only whole models are supported")
    header.expect("attention.causal", True)
    return found


def architecture_for(model_type: str, config: Any = None) -> Architecture:
    """`config` chooses among the rows of one model type."""
    rows = (each for each in ARCHITECTURES if model_type in (each.model_type, *each.relatives))
    found = next((each for each in rows if config is None or each.suits(config)), None)
    if found is None:
        raise ValueError(f"a {model_type} model cannot be written as GGUF; the supported architectures are {_names()}")
    return found
