"""Refuses, by name, any setting of a header that loading has not read, unless it is known to change nothing."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torchwick._weights.gguf import rope
from torchwick._weights.gguf.header import Header

# No value of these changes a result.
_DESCRIPTIVE = (
    # The tensors' names and shapes say the same, and a tensor without a place is refused.
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("expert_shared_count", "leading_dense_block_count"),
    *("full_attention_interval", "attention.recurrent_layers", "attention.head_count_kv"),
    # They set up parts that the architecture lacks. Granite's converter describes Mamba layers even if there are none.
    *("attention.layer_norm_epsilon", "ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    "ssm.time_step_rank",
    # These matter only to a kind of RoPE scaling that reads them.
    *("rope.scaling.original_context_length", "rope.scaling.finetuned", "rope.scaling.yarn_beta_*"),
    *("rope.scaling.yarn_truncate", "rope.scaling.yarn_log_multiplier"),
    # These are about pictures and sound, whose own settings are in the mmproj file.
    *("n_deepstack_layers", "deepstack_mapping", "vision.*", "audio.*", "mm.*", "*_token_id"),
    # Early converters wrote these, and llama.cpp never read them. Qwen1.5's files claim a parallel residual.
    *("tensor_data_layout", "use_parallel_residual"),
)
_OFF_AT_0 = (
    *("expert_count", "expert_used_count", "attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"),
    *("attention.temperature_scale", "attention.shared_kv_layers", "attention.sliding_window", "*_softcapping"),
    *("swiglu_clamp*", "embedding_length_per_layer_input", "rope.scaling.alpha"),
)
_OFF_AT_0_OR_1 = (
    *("logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale", "expert_group_count"),
    *("expert_group_used_count", "rope.scaling.factor", "rope.scale_linear"),
)

# Those of an mmproj file. A tower reads the ones that apply to its kind, as in llama.cpp.
_OF_TOWERS = (
    *("has_*_encoder", "audio.*", "gen.*", "vision.projection_dim", "vision.image_size", "vision.is_deepstack_layers"),
    *("vision.spatial_merge_size", "vision.projector.scale_factor", "vision.attention.layer_norm_epsilon"),
)


def _refuse_the_rest(header: Header, descriptive: tuple[str, ...], neutral: Mapping[str, tuple[Any, ...]]) -> None:
    for key in header.file.keys_under(header.architecture):
        if key not in header.read and not any(fnmatchcase(key, pattern) for pattern in descriptive):
            allowed = next((values for pattern, values in neutral.items() if fnmatchcase(key, pattern)), ())
            header.expect(key, *allowed)


def _neutral_values(header: Header, settings: Mapping[str, Any], activation: str) -> dict[str, tuple[Any, ...]]:
    """Those that ask for what the model does anyway. `header` is a new one, since these reads honour nothing."""
    neutral: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(_OFF_AT_0, (0,)),
        **dict.fromkeys(_OFF_AT_0_OR_1, (0, 1)),
        "attention.rope_pattern": (True,),
        "embedding_length_out": (0, settings["hidden_size"]),
        "expert_gating_func": (0, 1),
        "expert_weights_norm": (settings.get("norm_topk_prob", True),),
        "hidden_activation": (activation,),
        "rope.dimension_count_swa": (settings.get("head_dim"),),
        "rope.freq_base_swa": (header.real("rope.freq_base", 10000.0, most=1e30),),
        "rope.scaling.*attn_factor": (1,),
        "rope.scaling.type": ("none", "linear"),
        "rope.scaling.yarn_ext_factor": (-1, 0, 1),
        "rope.section_order": ("tyxz",),
    }
    if (window := header.value("attention.sliding_window", int, 0)) >= settings["max_position_embeddings"]:
        neutral["attention.sliding_window"] = (window,)
    return neutral


def check_model_keys(header: Header, settings: Mapping[str, Any], config: Any) -> None:
    """`settings` are what the architecture's groups of settings have read, and `config` is made from them."""
    # The weights of such a file are rotated, and its activations must be rotated to match.
    for key in header.file.keys_under("prism"):
        raise header.file.unsupported(f"prism.{key}")
    for name in rope.TENSORS:
        if name in header.tensors and name not in header.read:
            raise header.refusal(f"RoPE scaling by tensor {name} is not supported for this architecture")
    names = "hidden_activation", "mlp_hidden_act", "hidden_act"
    activation = next(filter(None, (getattr(config, name, None) for name in names)), "silu")
    _refuse_the_rest(header, _DESCRIPTIVE, _neutral_values(Header(header.file), settings, activation))


def check_tower_keys(header: Header, processor_keys: tuple[str, ...]) -> None:
    """Once the tower's settings are read. Its processor is made apart, and reads `processor_keys`."""
    heads, width = header.size("vision.attention.head_count"), header.size("vision.embedding_length")
    neutral = {
        "use_gelu": (True,),
        "use_silu": (False,),
        "has_*_projector": (False,),
        "vision.attention.head_count_kv": (heads,),
        "vision.attention.head_dim": (width // heads,),
        "vision.n_wa_pattern": (0,),
    }
    _refuse_the_rest(header, (*_OF_TOWERS, *(f"vision.{key}" for key in processor_keys)), neutral)
