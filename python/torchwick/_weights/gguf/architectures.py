"""GGUF's architectures, a row for each. A row serves both reading and writing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torchwick._weights.gguf import rope
from torchwick._weights.gguf import setting_groups as groups
from torchwick._weights.gguf.header import Header, SettingGroup, factor, fixed, sizes


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    groups: tuple[SettingGroup, ...]
    # Other model types that are written as this one.
    relatives: tuple[str, ...] = ()
    # Where rows share their name, a file belongs to the first that claims it.
    claims: Callable[[Header], bool] = lambda header: True
    # llama.cpp's RoPE for this one turns neighbouring features together, and transformers' turns a head's two halves.
    turns_neighbours: bool = False
    # The model adds 1 to a norm's weights as it runs, and the converter has done that for it.
    shifts_norms: bool = False
    # The names within a layer that the `gguf` package's table lacks.
    renamed: Mapping[str, str] = field(default_factory=dict)


_ATTENTION = groups.HEADS, rope.WHOLE_HEAD
_WIDTH = sizes(intermediate_size="feed_forward_length")
_DENSE = *_ATTENTION, _WIDTH
_EXPERTS = groups.EXPERTS, sizes(moe_intermediate_size="expert_feed_forward_length")
_QWEN_3_EXPERTS = *_EXPERTS, fixed(norm_topk_prob=True)
_SHARED_EXPERT = sizes(shared_expert_intermediate_size="expert_shared_feed_forward_length")
_HYBRID = groups.HEADS, rope.PART_OF_A_HEAD, groups.DELTA_RULE
_SOFT_CAP = factor("final_logit_softcapping", "final_logit_softcapping", None)
_GRANITE = (
    *_DENSE,
    groups.GRANITE,
    factor("embedding_multiplier", "embedding_scale", 1.0),
    factor("residual_multiplier", "residual_scale", 1.0),
    factor("logits_scaling", "logit_scale", 1.0),
)
_DEEPSEEK = (
    *(groups.DEEPSEEK, rope.DEEPSEEK, groups.ROUTED_EXPERTS, _WIDTH),
    sizes(kv_lora_rank="attention.kv_lora_rank", n_shared_experts="expert_shared_count"),
    sizes(moe_intermediate_size="expert_feed_forward_length"),
    factor("routed_scaling_factor", "expert_weights_scale", 1.0),
)

ARCHITECTURES = [
    Architecture(
        "llama",
        "mixtral",
        (*_DENSE, groups.LOCAL_EXPERTS),
        claims=lambda header: header.value("expert_count", int, 0) > 0,
        turns_neighbours=True,
    ),
    Architecture("llama", "llama", _DENSE, relatives=("mistral",), turns_neighbours=True),
    Architecture("mistral3", "ministral3", (*_DENSE, rope.MISTRAL_3), turns_neighbours=True),
    Architecture("qwen2", "qwen2", _DENSE),
    Architecture("qwen2moe", "qwen2_moe", (*_ATTENTION, *_EXPERTS, _SHARED_EXPERT, fixed(norm_topk_prob=False))),
    Architecture("qwen3", "qwen3", _DENSE),
    Architecture("qwen3moe", "qwen3_moe", (*_ATTENTION, *_QWEN_3_EXPERTS)),
    Architecture("qwen3vl", "qwen3", (*_DENSE, rope.UNUSED_SECTIONS), relatives=("qwen3_vl_text",)),
    Architecture(
        "qwen3vlmoe",
        "qwen3_moe",
        (*_ATTENTION, *_QWEN_3_EXPERTS, rope.UNUSED_SECTIONS),
        relatives=("qwen3_vl_moe_text",),
    ),
    Architecture("qwen3next", "qwen3_next", (*_HYBRID, *_QWEN_3_EXPERTS, _SHARED_EXPERT), shifts_norms=True),
    Architecture("qwen35", "qwen3_5_text", (*_HYBRID, rope.SECTIONS, _WIDTH), shifts_norms=True),
    Architecture(
        "qwen35moe",
        "qwen3_5_moe_text",
        (*_HYBRID, rope.SECTIONS, *_QWEN_3_EXPERTS, _SHARED_EXPERT),
        shifts_norms=True,
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        (
            *(*_ATTENTION, rope.EXACT_BANDS, groups.windows(2), groups.LOCAL_EXPERTS),
            sizes(intermediate_size="expert_feed_forward_length"),
        ),
        renamed={"mlp.experts.down_proj_bias": "ffn_down_exps.bias"},
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        (groups.HEADS, rope.GEMMA, groups.windows(6), groups.GEMMA_3_SCALE, _WIDTH, _SOFT_CAP),
        shifts_norms=True,
    ),
    Architecture(
        "gemma4",
        "gemma4_text",
        (groups.GEMMA_4, rope.GEMMA, _SOFT_CAP),
        renamed={"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"},
    ),
    Architecture("phi3", "phi3", (groups.HEADS, rope.LONG, groups.ONE_WINDOW, _WIDTH)),
    Architecture("granite", "granite", _GRANITE, turns_neighbours=True),
    Architecture(
        "granitemoe",
        "granitemoe",
        (*_GRANITE, groups.LOCAL_EXPERTS),
        turns_neighbours=True,
        renamed={"block_sparse_moe.router.weight": "ffn_gate_inp.weight"},
    ),
    Architecture("lfm2", "lfm2", (groups.LFM2, rope.WHOLE_HEAD)),
    Architecture(
        "deepseek2",
        "deepseek_v3",
        _DEEPSEEK,
        claims=groups.routes_by_sigmoid,
        renamed={"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"},
    ),
    Architecture("deepseek2", "deepseek_v2", _DEEPSEEK),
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


def architecture_for(model_type: str) -> Architecture:
    found = next((each for each in ARCHITECTURES if model_type in (each.model_type, *each.relatives)), None)
    if found is None:
        raise ValueError(f"a {model_type} model cannot be written as GGUF; the supported architectures are {_names()}")
    return found
