"""Renames an adapter's layers for a model that has a vision tower where the trained one had none, or the reverse."""

import re
from collections.abc import Callable
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from torchwick._weights.structure import has_tower

# PEFT's, at the start of each tensor's name.
PREFIX = "base_model.model."
# Where the text layers lie: beside a tower, in a causal LM, and in a model without an output layer.
_BESIDE_TOWER = ("model.language_model.", "language_model.model.", "model.text_model.")
_DECODERS = (*_BESIDE_TOWER, "model.", "")
_TOWER = re.compile(r"(model\.)?(vis(ual|ion)|audio|multi_modal|connector|embed_(vision|audio))")
_OLD_OUTPUT_LAYER = "language_model.lm_head"


def _decoder_path(model: Any) -> str:
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if name and module is decoder), "")


def _rewrite(config: Any, model: Any, trained_name: Callable[[str], str | None]) -> None:
    """Patterns become the names of what they matched in training."""
    modules = {name: old for name, _ in model.named_modules() if name and (old := trained_name(name))}
    parameters = {name: old for name, _ in model.named_parameters() if (old := trained_name(name))}

    def matching(patterns: Any, names: dict[str, str]) -> list[str]:
        if isinstance(patterns, str):
            return [name for name, old in names.items() if re.fullmatch(patterns, old)]
        return [name for name, old in names.items() if f".{old}".endswith(tuple(f".{each}" for each in patterns))]

    if (targets := getattr(config, "target_modules", None)) == "all-linear":
        linear = {name for name in modules if isinstance(model.get_submodule(name), nn.Linear)}
        config.target_modules = linear - {"lm_head"}
    elif targets:
        # PEFT takes the names of a mixture's matrices for parameters, though they match no module.
        others = set() if isinstance(targets, str) else {each for each in targets if not matching([each], modules)}
        others = {each for each in others if not matching([each], {name: name for name, _ in model.named_modules()})}
        config.target_modules = others | {n for n, old in modules.items() if check_target_module_exists(config, old)}
    for setting in vars(config).keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}:
        setattr(config, setting, None)
    for setting in ("modules_to_save", "feedforward_modules", "target_parameters"):
        if patterns := getattr(config, setting, None):
            setattr(config, setting, matching(patterns, parameters if setting == "target_parameters" else modules))
    for setting, patterns in vars(config).items():
        if setting.endswith("_pattern") and isinstance(patterns, dict):
            keys = {name: get_pattern_key(list(patterns), old) for name, old in (modules | parameters).items()}
            setattr(config, setting, {name: patterns[key] for name, key in keys.items() if key in patterns})
    if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {name: tokens[key] for key in tokens for name in matching([key], modules)}


def fitted(config: Any, tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor] | None:
    """The adapter's tensors by the model's names, or None if they have those. `config` is changed to match.

    A model without a tower reads only text, so it needs none of the tower's.
    """
    ours, parts = _decoder_path(model), tuple(f"{name}." for name, _ in model.get_decoder().named_children())
    names = [name.removeprefix(PREFIX) for name in tensors]
    in_decoder = (each for each in _DECODERS if any(name.startswith(each + part) for name in names for part in parts))
    theirs = next(in_decoder, ours)
    had_tower = theirs in _BESIDE_TOWER or any(map(_TOWER.match, names))
    has_one = has_tower(model) or any(_TOWER.match(name) for name, _ in model.named_modules())
    if (had_tower and has_one) or (theirs == ours and not had_tower):
        return None

    def trained_name(name: str) -> str | None:
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
        return name if name.startswith("lm_head") else None

    def own_name(name: str) -> str:
        name = name.replace(PREFIX + _OLD_OUTPUT_LAYER, PREFIX + "lm_head")
        is_text = name.startswith(tuple(PREFIX + theirs + part for part in parts))
        return PREFIX + ours + name.removeprefix(PREFIX + theirs) if is_text else name

    _rewrite(config, model, trained_name)
    return {own_name(name): each for name, each in tensors.items() if not _TOWER.match(name.removeprefix(PREFIX))}
