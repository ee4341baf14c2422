"""Reads a transformers checkpoint, from a folder or the hub, and says why if it cannot."""

import codecs
import contextlib
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils.hub import cached_file

from torchwick import _device
from torchwick._weights import quantizing

# Building more would take minutes before any weight could disagree.
_MOST_LAYERS = 4096
_SETTINGS_FILES = (".json", ".jinja")


@contextlib.contextmanager
def refusing(source: Path | str, what: str) -> Iterator[None]:
    """The libraries raise errors of many classes for a bad file, and the docs promise one."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except (OSError, ValueError, ImportError) as error:
        raise OSError(f"cannot load {source}: {error}") from None
    except Exception as error:
        raise OSError(f"cannot load {source}: {what} ({type(error).__name__}: {error})") from None


def find_file(source: Path | str, name: str) -> str | None:
    quiet = ("missing_entries", "gated_repo", "connection_errors")
    with refusing(source, "it cannot be reached"):
        return cached_file(str(source), name, **{f"_raise_exceptions_for_{each}": False for each in quiet})


@contextlib.contextmanager
def readable(source: Path | str) -> Iterator[str]:
    """The source, or a stand-in for a folder whose settings have a byte order mark, which transformers refuses."""
    files = list(source.absolute().iterdir()) if isinstance(source, Path) else []
    texts = {file: file.read_bytes() for file in files if file.suffix in _SETTINGS_FILES and file.is_file()}
    if not any(text.startswith(codecs.BOM_UTF8) for text in texts.values()):
        yield str(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            if file in texts:
                Path(folder, file.name).write_bytes(texts[file].removeprefix(codecs.BOM_UTF8))
            else:
                Path(folder, file.name).symlink_to(file)
        yield folder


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


def load_model(source: Path | str, dtype: torch.dtype | None, block_type: str | None, vision: bool) -> Any:
    # A missing GPU is not the checkpoint's fault.
    _device.init()
    options: dict[str, Any] = {"device_map": torch.device("webgpu", _device.current_device()), "dtype": dtype or "auto"}
    if block_type:
        options["quantization_config"] = quantizing.WhileLoading(block_type)

    with refusing(source, "it is truncated, damaged or not as its config says"), readable(source) as name:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        _check_settings(settings)
        _check_generation_config(name)
        loader = loader_for(settings.get("model_type"), vision)
        try:
            model, report = loader.from_pretrained(name, output_loading_info=True, **options)
            # transformers would fill these with random numbers.
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        except Exception as error:
            packing = settings.get("quantization_config")
            if not packing or isinstance(error, (OSError, torch.OutOfMemoryError)):
                raise
            method = packing.get("quant_method", "another program")
            raise ValueError(
                f"weights quantised by {method} are not supported; use a GGUF or an unquantised one"
            ) from None
    return model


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
