"""Reads a transformers checkpoint, from a folder or the hub, and says why if it cannot."""

import contextlib
import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from torchwick import _device
from torchwick._weights import empty, fitting, placement, quantizing, streamed
from torchwick._weights.files import readable, refusing
from torchwick._weights.packed import packing_of

# Building more would take minutes before any weight could disagree.
_MOST_LAYERS = 4096


def _check_settings(settings: dict[str, Any]) -> None:
    """transformers builds a model from any of these, which then gives nonsense."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _check_settings(value)
        elif isinstance(value, (int, float)):
            is_positive = str(name).endswith(("_eps", "_epsilon", "rope_theta", "num_hidden_layers"))
            too_many = name == "num_hidden_layers" and value > _MOST_LAYERS
            if math.isnan(value) or too_many or (is_positive and not 0 <= value < math.inf):
                raise ValueError(f"its config is damaged: {name} cannot be {value}")


def _check_generation_config(folder: str) -> None:
    """transformers would pass over a damaged one, and its end tokens with it."""
    file = Path(folder, "generation_config.json")
    try:
        if file.is_file():
            json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"its {file.name} is damaged: {error}") from None


def loader_for(kind: str | None, vision: bool) -> Any:
    """Some models have no class without their tower."""
    has_tower = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if vision and not has_tower:
        raise ValueError(f"it is a {kind} model, which has no vision tower")
    needs_tower = has_tower and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if vision or needs_tower else transformers.AutoModelForCausalLM


def _empty_model(folder: str, loader: Any, dtype: torch.dtype | None, usual: torch.dtype | None) -> Any:
    """`usual` is for a config that names no dtype that we compute in."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    dtype = dtype or (config.dtype if config.dtype in (torch.float32, torch.float16, torch.bfloat16) else usual)
    if dtype is None:
        raise streamed.NotStreamableError("its config names no dtype")
    return empty.empty_model(loader, config, dtype, "cpu")


def _needs_placing(
    folder: str, loader: Any, dtype: torch.dtype | None, block_type: str | None, room: fitting.Room
) -> bool:
    if len(room.devices) > 1:
        return True
    try:
        model = _empty_model(folder, loader, dtype, torch.float32)
        types = quantizing.block_types(model, block_type) if block_type else {}
        return not fitting.fits_one_device(model, fitting.sizes_of(model, types), room)
    except Exception:  # transformers' own loader says best what is wrong.
        return False


def _from_pretrained(folder: str, loader: Any, settings: dict[str, Any], **options: Any) -> Any:
    try:
        model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        # transformers would fill these with random numbers.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    except Exception as error:
        other = settings.get("quantization_config")
        if not other or isinstance(error, (OSError, torch.OutOfMemoryError)):
            raise
        method = other.get("quant_method", "another program")
        raise ValueError(
            f"these weights, quantised by {method}, are not supported. Those that are: GGUF, MXFP4, FP8, and 4-bit "
            "AWQ (GEMM), GPTQ and compressed-tensors"
        ) from None
    return model


def load_model(
    source: Path | str, dtype: torch.dtype | None, block_type: str | None, vision: bool, room: fitting.Room
) -> Any:
    # A missing GPU is not the checkpoint's fault.
    for number in room.devices:
        with _device.device(number):
            _device.init()
    with refusing(source, "it is truncated, damaged or not as its config says"), readable(source) as folder:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        _check_settings(settings)
        _check_generation_config(folder)
        loader, quantization = loader_for(settings.get("model_type"), vision), settings.get("quantization_config")
        if packing := packing_of(quantization or {}):
            if block_type:
                raise ValueError("it is already quantised, so it takes no `quantize`")
            try:
                model = _empty_model(folder, loader, dtype, torch.bfloat16)
                return streamed.load_model(folder, model, packing, None, room)
            except streamed.NotStreamableError as reason:
                warnings.warn(f"{source} is left to transformers, which may expand its weights: {reason}", stacklevel=2)
        if not _needs_placing(folder, loader, dtype, block_type, room):
            device = torch.device("webgpu", _device.current_device())
            rounding = {"quantization_config": quantizing.WhileLoading(block_type)} if block_type else {}
            return _from_pretrained(folder, loader, settings, device_map=device, dtype=dtype or "auto", **rounding)
        with contextlib.suppress(streamed.NotStreamableError):
            if not quantization:
                return streamed.load_model(folder, _empty_model(folder, loader, dtype, None), None, block_type, room)
        model = _from_pretrained(folder, loader, settings, dtype=dtype or "auto")
        placement.optimize(model, block_type, room)
        return model


def load_configs(source: Path | str) -> tuple[Any, Any]:
    with refusing(source, "its config is damaged"), readable(source) as name:
        config = transformers.AutoConfig.from_pretrained(name)
        vars(config).pop("quantization_config", None)
        try:
            return config, transformers.GenerationConfig.from_pretrained(name)
        except OSError:
            return config, transformers.GenerationConfig.from_model_config(config)


def load_tokenizer(source: Path | str) -> Any:
    with refusing(source, "its tokenizer is damaged"), readable(source) as name:
        return transformers.AutoTokenizer.from_pretrained(name)


def load_processor(source: Path | str) -> Any:
    with refusing(source, "its processor is damaged"), readable(source) as name:
        loader_for(transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type"), vision=True)
        processor = transformers.AutoProcessor.from_pretrained(name)
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has no settings for processing images")
        return processor
