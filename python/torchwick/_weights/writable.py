"""What `save_gguf` and `export` both must know of a model, to write the very one that they were given."""

import warnings
from typing import Any

from _torchwick_startup.paths import local_path

from torchwick._weights.adapter_layers import adapters_applied_by, is_adapter_layer
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.structure import without_peft

# The settings of a generation config that change replies and that neither format holds, each with its neutral value.
_UNHELD_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings", "force_words_ids"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints"), None),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
}
_UNHELD_WHEN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_HEAD_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")


def _refusal_of_adapters(model: Any) -> str | None:
    """These act through PEFT's own `forward` and `generate`, and not through the model's layers alone."""
    inner = without_peft(model)
    if inner is not model and model.active_peft_config.is_prompt_learning and model.has_active_enabled_adapter:
        return "a learned prompt is no part of a model's weights"
    if inner is not model and (kind := model.active_peft_config.peft_type) in ("XLORA", "POLY"):
        return f"an adapter of type {kind.value} is mixed anew in each call"
    configs = getattr(inner, "peft_config", {})
    applied = {name for layer in filter(is_adapter_layer, inner.modules()) for name in adapters_applied_by(layer)}
    if activated := [name for name in sorted(applied) if getattr(configs.get(name), "alora_invocation_tokens", None)]:
        return f"the adapter {activated[0]!r} is an activated LoRA, which applies only after its invocation tokens"
    return None


def _refusal_of_settings(config: Any) -> str | None:
    for name, neutral in (_UNHELD_SETTINGS | (_UNHELD_WHEN_SAMPLING if config.do_sample else {})).items():
        if (value := getattr(config, name, None)) not in (None, neutral, [], {}):
            return (
                f"its generation config has {name}={value!r}, which changes replies and cannot be stored; "
                f"to do without it, set `model.generation_config.{name} = None`"
            )
    return None


def refusal_of(model: Any) -> str | None:
    """Why neither format can give this model's replies, if that is so."""
    return _refusal_of_adapters(model) or _refusal_of_settings(without_peft(model).generation_config)


def _is_at_hand(model: Any) -> bool:
    """Whether looking into its source downloads no weights. A model may have only its config from the hub."""
    is_from_gguf = "_torchwick_optimized" in vars(model) and not model.config.architectures
    return is_from_gguf or local_path(model.config.name_or_path) is not None


def warn_of_head(reason: str) -> None:
    warnings.warn(f"the model's MTP head is left out, which changes no reply: {reason}", stacklevel=3)


def head_of(model: Any) -> Any:
    """The MTP head that the model would draft with, read from its source. None if it has none."""
    source, config = model.config.name_or_path, model.config.get_text_config()
    is_declared = any(getattr(config, name, None) for name in _HEAD_COUNTS)
    checkpoint: Checkpoint | None = None
    try:
        checkpoint = Checkpoint(source) if source and (is_declared or _is_at_hand(model)) else None
        head = None if checkpoint is None else checkpoint.head(model)
        if head is None and checkpoint is not None and checkpoint.has_tensors_of_head():
            warn_of_head("torchwick does not read one of its kind")
        return head
    except OSError as error:
        # Otherwise nothing says that there is a head.
        if is_declared or (checkpoint and checkpoint.gguf_file):
            warn_of_head(str(error))
        return None
