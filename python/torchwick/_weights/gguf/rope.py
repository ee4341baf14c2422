"""RoPE's settings. Some of them are small tensors in a GGUF file."""

import functools
import math
from typing import Any

import numpy as np

from torchwick._weights.gguf.header import Header, SettingGroup, Settings

_DIVISORS = "rope_freqs.weight"
_LONG_ROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
TENSORS = (_DIVISORS, *_LONG_ROPE.values())
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL_CONTEXT: 8192}
# A frequency that is divided by this turns nothing.
_NO_TURN = 1e30
# As the model was trained. llama.cpp's converter leaves it out.
_MISTRAL_4_TEMPERATURE = 0.1


def _theta(header: Header, key: str = "rope.freq_base", usual: float = 10000.0) -> Settings:
    return {"rope_theta": header.real(key, usual, least=1.001, most=1e30), "rope_type": "default"}


def _divisors(header: Header, name: str, turned: int) -> Any:
    header.read.add(name)
    tensor = header.tensors.get(name)
    is_whole = tensor is not None and tensor.tensor_type.name == "F32" and tensor.data.shape == (turned // 2,)
    if tensor is None or not is_whole or not np.all(tensor.data > 0):
        raise header.refusal(f"tensor {name} does not hold RoPE's scaling for {turned // 2} frequencies")
    return tensor.data


def _llama_3_divisors(rope: Settings, turned: int) -> Any:
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    frequencies = rope["rope_theta"] ** -np.linspace(0, 1, turned // 2, endpoint=False)
    kept = ((rope[_ORIGINAL_CONTEXT] * frequencies / (2 * math.pi) - low) / (high - low)).clip(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype("f4")


def _read_yarn(header: Header, factor: float) -> Settings:
    """llama.cpp's converter writes all these settings, though most of its architectures pass over them."""
    header.expect("rope.scaling.yarn_ext_factor", -1, 1)
    rope: Settings = {_ORIGINAL_CONTEXT: _original_context(header)}
    for name, usual in {"beta_fast": 32.0, "beta_slow": 1.0}.items():
        rope[name] = header.real(f"rope.scaling.yarn_{name}", usual, least=1e-6)
    if (truncates := header.value("rope.scaling.yarn_truncate", bool, None)) is not None:
        rope["truncate"] = truncates
    if multiplier := header.real("rope.scaling.yarn_log_multiplier", 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if scale := header.real("rope.scaling.yarn_attn_factor", None):
        # The key also takes vLLM's `attn_factor`, which multiplies YaRN's usual factor. Models use that to cancel it.
        cancels = math.isclose(scale * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-5)
        rope["attention_factor"] = 1.0 if cancels else scale
    return rope


def _read_scaling(header: Header, turned: int) -> Settings:
    rope = _theta(header)
    factor = header.real("rope.scaling.factor", header.real("rope.scale_linear", 1.0))
    kind = header.value("rope.scaling.type", str, "linear")
    is_scaled = kind != "none" and factor not in (0, 1)
    header.expect("rope.scaling.type", "none", "linear", "yarn")
    if _DIVISORS in header.tensors:
        if is_scaled:
            raise header.refusal(f"{kind} RoPE scaling on top of tensor {_DIVISORS} is not supported")
        # The file has a divisor for each frequency, and transformers the formula that made them.
        divisors = _divisors(header, _DIVISORS, turned)
        rope |= {"rope_type": "llama3", "factor": float(divisors.max()), **_LLAMA_3}
        if rope["factor"] < 1 or not np.allclose(divisors, _llama_3_divisors(rope, turned), rtol=1e-3):
            raise header.refusal(f"tensor {_DIVISORS} does not hold Llama 3's RoPE scaling, the only one supported")
    elif is_scaled:
        rope |= {"rope_type": kind, "factor": factor} | (_read_yarn(header, factor) if kind == "yarn" else {})
    return rope


def _original_context(header: Header) -> int:
    return int(header.size("rope.scaling.original_context_length", header.value("context_length", int), most=2**31 - 1))


def _write_scaling(rope: Settings, turned: int) -> Settings:
    keys: Settings = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": turned}
    kind = rope.get("rope_type", "default")
    if kind == "llama3":
        keys[_DIVISORS] = _llama_3_divisors(rope, turned)
    elif kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind != "default":
        raise ValueError(f"a GGUF file of this architecture cannot hold {kind} RoPE scaling")
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope[_ORIGINAL_CONTEXT]
        keys["rope.scaling.yarn_truncate"] = bool(rope.get("truncate", True))
        keys |= {
            f"rope.scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if rope.get(name)
        }
    return keys


def head_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _read_whole(header: Header, settings: Settings) -> Settings:
    head = settings["head_dim"]
    if header.size("rope.dimension_count", head, least=2, most=head) != head:
        raise header.refusal("RoPE over part of a head is not supported")
    return {"rope_parameters": _read_scaling(header, head)}


def _turned(header: Header, settings: Settings) -> tuple[int, Settings]:
    head = settings["head_dim"]
    turned = header.size("rope.dimension_count", head, least=2, most=head)
    return turned, {"partial_rotary_factor": turned / head}


def _turned_by(config: Any) -> int:
    return int(head_of(config) * config.rope_parameters.get("partial_rotary_factor", 1))


def _read_part(header: Header, settings: Settings) -> Settings:
    turned, share = _turned(header, settings)
    return {"rope_parameters": _read_scaling(header, turned) | share}


def _write(config: Any) -> Settings:
    return _write_scaling(config.rope_parameters, _turned_by(config))


def _adding(settings: Settings, **more: Any) -> Settings:
    return {"rope_parameters": settings["rope_parameters"] | more}


def _read_sections(header: Header, settings: Settings) -> Settings:
    sections = header.value("rope.dimension_sections", list)[:3]
    if len(sections) < 3 or not all(isinstance(each, int) and each >= 0 for each in sections):
        raise header.refusal("its rope.dimension_sections are damaged")
    return _adding(settings, mrope_section=sections)


def _read_interleaved_sections(header: Header, settings: Settings) -> Settings:
    return _adding(_read_sections(header, settings), mrope_interleaved=True)


def _check_sections(header: Header, _: Settings) -> Settings:
    header.value("rope.dimension_sections", list, [])
    return {}


def _write_sections(config: Any) -> Settings:
    return {"rope.dimension_sections": [*config.rope_parameters.get("mrope_section", [11, 11, 10]), 0]}


def _read_long(header: Header, settings: Settings) -> Settings:
    if _LONG_ROPE["long_factor"] not in header.tensors:
        return _read_part(header, settings)
    header.expect("rope.scaling.type", "none", "linear", "longrope")
    (turned, share), context = _turned(header, settings), {_ORIGINAL_CONTEXT: _original_context(header)}
    rope = {name: _divisors(header, tensor, turned).tolist() for name, tensor in _LONG_ROPE.items()}
    rope |= {"rope_type": "longrope", "attention_factor": header.real("rope.scaling.attn_factor", 1.0)}
    rope["factor"] = settings["max_position_embeddings"] / context[_ORIGINAL_CONTEXT]
    return {"rope_parameters": _theta(header) | rope | share | context, **context}


def _write_long(config: Any) -> Settings:
    rope, context = config.rope_parameters, config.original_max_position_embeddings
    if rope["rope_type"] != "longrope":
        return _write(config)
    stretch = rope.get("factor") or config.max_position_embeddings / context
    usual = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(context))
    return {
        **_write_scaling(rope | {"rope_type": "default"}, _turned_by(config)),
        **{tensor: np.array(rope[name], "f4") for name, tensor in _LONG_ROPE.items()},
        "rope.scaling.original_context_length": context,
        "rope.scaling.attn_factor": float(rope.get("attention_factor") or usual),
    }


def _read_gemma(header: Header, settings: Settings) -> Settings:
    """Layers with a window have their own frequencies. Gemma 4's other layers turn only their first few."""
    if "global_head_dim" in settings:
        header.expect("rope.dimension_count", settings["global_head_dim"])
        divisors = _divisors(header, _DIVISORS, settings["global_head_dim"])
        turned = int((divisors == 1).sum())
        if not np.all(divisors[turned:] > _NO_TURN / 2):
            raise header.refusal(f"tensor {_DIVISORS} does not hold Gemma 4's RoPE")
        full = _theta(header) | {"rope_type": "proportional", "partial_rotary_factor": turned / len(divisors)}
    else:
        full = _read_whole(header, settings)["rope_parameters"]
    return {"rope_parameters": {"full_attention": full, "sliding_attention": _theta(header, "rope.freq_base_swa")}}


def _write_gemma(config: Any) -> Settings:
    full, sliding = (config.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    keys = {"rope.freq_base_swa": float(sliding["rope_theta"])}
    if full["rope_type"] != "proportional":
        return keys | _write_scaling(full, head_of(config))
    head = config.per_layer_config[config.num_hidden_layers - 1].head_dim
    divisors = np.where(np.arange(head // 2) < head * full["partial_rotary_factor"] // 2, 1, _NO_TURN).astype("f4")
    return keys | _write_scaling(full | {"rope_type": "default"}, head) | {_DIVISORS: divisors}


def _read_olmo_3(header: Header, settings: Settings) -> Settings:
    """Layers with a window have the same frequencies, without their scaling."""
    full = _read_whole(header, settings)["rope_parameters"]
    sliding = _theta(header, "rope.freq_base_swa", full["rope_theta"])
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _write_olmo_3(config: Any) -> Settings:
    if len({each["rope_theta"] for each in config.rope_parameters.values() if isinstance(each, dict)}) > 1:
        raise ValueError("a GGUF file of this architecture needs one rope_theta for all layers")
    return _write_gemma(config)


def _read_temperature(header: Header, settings: Settings, usual: float) -> Settings:
    """Queries grow with their position, in steps of the original context."""
    scale, context = header.real("attention.temperature_scale", usual), _original_context(header)
    header.expect("attention.temperature_length", context)
    return _adding(settings, llama_4_scaling_beta=scale, original_max_position_embeddings=context)


def _write_temperature(config: Any) -> Settings:
    rope = config.rope_parameters
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope[_ORIGINAL_CONTEXT],
    }


def _write_mistral_3(config: Any) -> Settings:
    multiplier = float(config.rope_parameters.get("mscale_all_dim") or 0)
    return _write_temperature(config) | {"rope.scaling.yarn_log_multiplier": multiplier}


def _read_mistral_4(header: Header, settings: Settings) -> Settings:
    if settings["rope_parameters"]["rope_type"] == "default":
        # transformers' model would then turn whole heads, and fail.
        raise header.refusal("a Mistral 4 without rope.scaling.type and rope.scaling.factor is not supported")
    return _read_temperature(header, settings, _MISTRAL_4_TEMPERATURE)


def _write_mistral_4(config: Any) -> Settings:
    return _write_temperature(config) | {"attention.temperature_length": config.rope_parameters[_ORIGINAL_CONTEXT]}


def _read_switch(header: Header, _: Settings) -> Settings:
    return {"position_embedding_type": "rope" if header.value("rope.scaling.finetuned", bool, True) else "nope"}


def _read_deepseek(header: Header, settings: Settings) -> Settings:
    rope = _read_scaling(header, settings["qk_rope_head_dim"])
    if "mscale_all_dim" in rope:
        # These files hold a tenth of it.
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    return {"rope_parameters": rope}


def _write_deepseek(config: Any) -> Settings:
    multiplier = {"rope.scaling.yarn_log_multiplier": (config.rope_parameters.get("mscale_all_dim") or 0) / 10}
    return _write_scaling(config.rope_parameters, config.qk_rope_head_dim) | multiplier


def _read_exact_bands(_: Header, settings: Settings) -> Settings:
    rope = settings["rope_parameters"]
    return _adding(settings, truncate=rope.get("truncate", False)) if rope["rope_type"] == "yarn" else {}


WHOLE_HEAD = SettingGroup(_read_whole, _write)
PART_OF_A_HEAD = SettingGroup(_read_part, _write)
LONG = SettingGroup(_read_long, _write_long)
GEMMA = SettingGroup(_read_gemma, _write_gemma)
OLMO_3 = SettingGroup(_read_olmo_3, _write_olmo_3)
DEEPSEEK = SettingGroup(_read_deepseek, _write_deepseek)
# These add to one of the above. Sections share the frequencies among a picture's positions, which text does not need.
SECTIONS = SettingGroup(_read_sections, _write_sections)
INTERLEAVED_SECTIONS = SettingGroup(_read_interleaved_sections, _write_sections)
UNUSED_SECTIONS = SettingGroup(_check_sections, _write_sections)
MISTRAL_3 = SettingGroup(functools.partial(_read_temperature, usual=0.0), _write_mistral_3)
MISTRAL_4 = SettingGroup(_read_mistral_4, _write_mistral_4)
# For Granite, this key says whether the model has RoPE at all.
SWITCH = SettingGroup(_read_switch, lambda config: {"rope.scaling.finetuned": config.position_embedding_type == "rope"})
# gpt-oss was trained with YaRN's bands where they fall, and not rounded to whole frequencies.
EXACT_BANDS = SettingGroup(_read_exact_bands, lambda _: {})
