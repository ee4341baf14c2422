"""The settings of attention, where they take more than another name."""

from typing import Any

from torchwick._weights.gguf import experts
from torchwick._weights.gguf.header import Header, SettingGroup, Settings
from torchwick._weights.gguf.rope import head_of

_GEMMA_4_EXPERTS = experts.counts("num_experts", "top_k_experts")
# llama.cpp's, for a file of Gemma 2 that names none.
_GEMMA_2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_INDEXER = {
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
}
# llama.cpp leaves RoPE out of every fourth layer of SmolLM3, whatever a header says.
_SMOLLM_3_PERIOD = 4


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


def _read_hybrid_heads(header: Header, settings: Settings) -> Settings:
    """A layer without heads of keys is of another kind."""
    key_heads = set(header.by_layer("attention.head_count_kv", settings["num_hidden_layers"])) - {0}
    if len(key_heads) > 1:
        raise header.refusal("its attention.head_count_kv differs for each layer, which is not supported")
    heads = settings["num_attention_heads"]
    return _checked_heads(header, heads, max(key_heads, default=heads), _head_size(header, settings))


def key_heads_by_layer(config: Any, key_heads: int) -> list[int]:
    return [key_heads if kind == "full_attention" else 0 for kind in config.layer_types]


def _write_hybrid_heads(config: Any) -> Settings:
    return _head_keys(key_heads_by_layer(config, config.num_key_value_heads), head_of(config))


def period_of(config: Any) -> int:
    """llama.cpp takes every so many layers for one that attends to the whole text."""
    is_full = [kind not in ("sliding_attention", "linear_attention") for kind in config.layer_types]
    period = [*is_full, True].index(True) + 1
    if any(each != (number % period == 0) for number, each in enumerate(is_full, 1)):
        raise ValueError("a GGUF file of this architecture needs its layers of full attention at even distances")
    return period


def _layer_types(has_window: list[Any]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in has_window]


def _window(header: Header, usual: int = 0) -> int:
    return int(header.size("attention.sliding_window", usual, least=0, most=2**31 - 1))


def windows(usual_period: int, usual_window: int = 0) -> SettingGroup:
    def read(header: Header, settings: Settings) -> Settings:
        window, layers = _window(header, usual_window), settings["num_hidden_layers"]
        key = "attention.sliding_window_pattern"
        if isinstance(header.value(key, object, None), list):
            pattern = header.by_layer(key, layers)
        else:
            period = header.size(key, usual_period)
            pattern = [number % period for number in range(1, layers + 1)]
        types = _layer_types([window and each for each in pattern])
        return {"layer_types": types, "sliding_window": window or settings["max_position_embeddings"]}

    def write(config: Any) -> Settings:
        return {
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": period_of(config),
        }

    return SettingGroup(read, write)


def _read_one_window(header: Header, settings: Settings) -> Settings:
    return {"sliding_window": window if 0 < (window := _window(header)) < settings["max_position_embeddings"] else None}


def has_window(header: Header) -> bool:
    return _window(header) > 0


def gemmas_scale(layers_of_the_largest: int) -> SettingGroup:
    """The largest model scales its queries in its own way, and llama.cpp knows it by its number of layers."""

    def read(_: Header, settings: Settings) -> Settings:
        is_largest = settings["num_hidden_layers"] == layers_of_the_largest
        per_head = settings["hidden_size"] // settings["num_attention_heads"]
        return {"query_pre_attn_scalar": per_head if is_largest else settings["head_dim"]}

    return SettingGroup(read, lambda _: {})


def _read_soft_caps(header: Header, _: Settings) -> Settings:
    caps = {name: header.real(name, usual, least=1e-6) for name, usual in _GEMMA_2_CAPS.items()}
    # Older versions of transformers would choose an attention that leaves out the soft cap.
    return caps | {"attn_implementation": "eager"}


def _write_soft_caps(config: Any) -> Settings:
    if missing := [name for name in _GEMMA_2_CAPS if not getattr(config, name)]:
        raise ValueError(f"a GGUF file of this architecture cannot hold a model without {missing[0]}")
    return {name: float(getattr(config, name)) for name in _GEMMA_2_CAPS}


def _read_gemma_4(header: Header, settings: Settings) -> Settings:
    layers, heads = settings["num_hidden_layers"], settings["num_attention_heads"]
    is_sliding = header.by_layer("attention.sliding_window_pattern", layers)
    if is_sliding[-1]:
        # transformers would give that layer full attention anyway.
        raise header.refusal(
            "its attention.sliding_window_pattern gives the last layer a window, which is not supported"
        )
    key_heads, widths = (header.by_layer(key, layers) for key in ("attention.head_count_kv", "feed_forward_length"))
    full = _checked_heads(header, heads, key_heads[-1], _head_size(header, settings))
    first_full = is_sliding.index(False)
    mixture = _GEMMA_4_EXPERTS.read(header, settings) if "blk.0.ffn_gate_inp.weight" in header.tensors else {}
    return {
        **_checked_heads(header, heads, key_heads[0], _head_size(header, settings, "_swa")),
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{part}.weight" in header.tensors for part in ("v", "qkv")),
        "layer_types": _layer_types(is_sliding),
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


def _usual_rope_pattern(layers: int) -> list[int]:
    return [int(number % _SMOLLM_3_PERIOD > 0) for number in range(1, layers + 1)]


def _read_rope_pattern(header: Header, settings: Settings) -> Settings:
    """Despite its name, transformers' list has a 1 for each layer with RoPE."""
    layers, key = settings["num_hidden_layers"], "attention.rope_pattern"
    if header.value(key, object, None) is None:
        return {"no_rope_layers": _usual_rope_pattern(layers)}
    header.expect(key, False, True)
    return {"no_rope_layers": [*map(int, header.by_layer(key, layers))]}


def _write_rope_pattern(config: Any) -> Settings:
    layers = config.num_hidden_layers
    if list(config.no_rope_layers[:layers]) != _usual_rope_pattern(layers):
        raise ValueError("a GGUF file of this architecture needs no_rope_layers to leave out every fourth layer")
    return {}


def _read_granite(header: Header, settings: Settings) -> Settings:
    return {"attention_multiplier": header.real("attention.scale", 0.0) or settings["head_dim"] ** -0.5}


def _read_latent(header: Header, settings: Settings) -> Settings:
    """Newer files give the sizes of the latent as those of keys and values, and the true ones under other keys."""
    key, value = (
        header.size(f"attention.{part}_length_mla", header.size(f"attention.{part}_length", None))
        or header.size(f"attention.{part}_length")
        for part in ("key", "value")
    )
    turned = header.size("rope.dimension_count", most=key - 1)
    return {
        "num_key_value_heads": settings["num_attention_heads"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key - turned,
        "v_head_dim": value,
        "q_lora_rank": header.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
    }


def _write_latent(config: Any) -> Settings:
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "rope.dimension_count": config.qk_rope_head_dim,
    }


def _read_indexer(header: Header, settings: Settings) -> Settings:
    """Under newer versions of transformers, the converter gives a ratio only to the block of an MTP head."""
    key, kinds = "attention.compress_ratios", settings["layer_types"]
    ratios = header.by_layer(key, header.size("block_count"))
    own = {ratio for ratio, kind in zip(ratios, kinds, strict=False) if kind == "full_attention"}
    if len(own) > 1 or len(given := set(ratios) - {0}) != 1:
        cause = f"its {key} is {ratios}, and must give all layers of attention one size of block"
        raise header.refusal(f"{cause}; if the converter has left that out, convert the model with its MTP head")
    return {name: header.size(key) for name, key in _INDEXER.items()} | {
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": given.pop(),
    }


def _write_indexer(config: Any) -> Settings:
    if (ratio := config.indexer_compress_ratio) < 2:
        raise ValueError("a GGUF file of this architecture needs an indexer_compress_ratio above 1")
    ratios = [0 if kind == "linear_attention" else ratio for kind in config.layer_types]
    return {key: getattr(config, name) for name, key in _INDEXER.items()} | {"attention.compress_ratios": ratios}


HEADS = SettingGroup(_read_heads, _write_heads)
HYBRID_HEADS = SettingGroup(_read_hybrid_heads, _write_hybrid_heads)
ONE_WINDOW = SettingGroup(_read_one_window, lambda config: {"attention.sliding_window": config.sliding_window or 0})
SOFT_CAPS = SettingGroup(_read_soft_caps, _write_soft_caps)
GEMMA_4 = SettingGroup(_read_gemma_4, _write_gemma_4)
ROPE_PATTERN = SettingGroup(_read_rope_pattern, _write_rope_pattern)
GRANITE = SettingGroup(_read_granite, lambda config: {"attention.scale": float(config.attention_multiplier)})
INDEXER = SettingGroup(_read_indexer, _write_indexer)
LATENT = SettingGroup(_read_latent, _write_latent)
