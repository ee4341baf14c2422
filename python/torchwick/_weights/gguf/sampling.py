"""The settings for choosing tokens that a GGUF header recommends."""

import math
from typing import Any

from torchwick._weights.gguf.file import GgufFile

# Each key's name in transformers, its sampler's in llama.cpp, and its range.
_SETTINGS = {
    "penalty_repeat": ("repetition_penalty", "penalties", 0, 1e6),
    "top_k": ("top_k", "top_k", -math.inf, 2**31),
    "top_p": ("top_p", "top_p", 0, 1),
    "min_p": ("min_p", "min_p", 0, 1),
    "temp": ("temperature", "temperature", -math.inf, 1e6),
}
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}


def _check_other_samplers(file: GgufFile, penalizes: bool) -> None:
    """transformers has neither XTC nor Mirostat, and its penalty covers the whole text."""
    file.expect("general.sampling.xtc_probability", [0])
    file.expect("general.sampling.mirostat", [0])
    if penalizes:
        file.expect("general.sampling.penalty_last_n", [-1])
    if sequence := file.value("general.sampling.sequence", str, ""):
        # Those that we lack do nothing by default.
        names = [_ALIASES.get(name, name) for name in sequence.replace("-", "_").split(";")]
        needed = [_SETTINGS[key][1] for key in _SETTINGS if key in file.keys_under("general.sampling")]
        if [name for name in names if name in needed] not in (needed, sorted(needed, key=_place_in_transformers)):
            raise file.unsupported("general.sampling.sequence")


def _place_in_transformers(sampler: str) -> int:
    """It applies the temperature right after the penalty, where llama.cpp applies it last."""
    return {"penalties": 0, "temperature": 1}.get(sampler, 2)


def sampling_settings(file: GgufFile, defaults: dict[str, Any]) -> dict[str, Any]:
    """Newer converters copy them from the checkpoint's generation config. Without a temperature, decoding is greedy."""
    settings = dict(defaults)
    for key, (name, _, least, most) in _SETTINGS.items():
        if (value := file.number(f"general.sampling.{key}", object, least, most, None)) is not None:
            # llama.cpp turns a setting off with any value up to 0.
            settings[name] = max(value, 0)
    penalty = settings.pop("repetition_penalty", 0)
    if file.value("general.sampling.penalty_last_n", int, None) == 0:
        penalty = 0
    _check_other_samplers(file, penalizes=penalty not in (0, 1))
    settings = {"do_sample": True, **settings} if settings.get("temperature") else {}
    return settings | ({"repetition_penalty": penalty} if penalty else {})


def sampling_keys(generation_config: Any) -> dict[str, Any]:
    values = {key: getattr(generation_config, name, None) for key, (name, *_) in _SETTINGS.items()}
    if generation_config.do_sample:
        values["temp"] = values["temp"] or 1
    else:
        values = {"penalty_repeat": values["penalty_repeat"]}
    given = {key: value for key, value in values.items() if value is not None}
    return {f"general.sampling.{key}": value if key == "top_k" else float(value) for key, value in given.items()}
