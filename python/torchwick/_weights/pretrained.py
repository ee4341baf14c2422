"""Reads a transformers checkpoint from its folder, and says why if it cannot."""

import contextlib
import copy
import functools
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from torchwick import _device
from torchwick._weights import fitting, placement, quantizing, schemes, spreading, tables
from torchwick._weights.arrivals import Arrivals
from torchwick._weights.files import readable, refusing
from torchwick._weights.packed import Packing
from torchwick._weights.shards import Shards
from torchwick._weights.stored import NeedsTransformersError, Stored

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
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


def loader_for(config: Any, vision: bool) -> Any:
    """Some models have no class without their tower. The causal class of an encoder-decoder would drop its encoder."""
    kind = config.model_type
    has_tower = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if vision and not has_tower:
        raise ValueError(f"it is a {kind} model, which has no vision tower")
    if config.is_encoder_decoder and not has_tower:
        hears = kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
        return transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    needs_tower = has_tower and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if vision or needs_tower else transformers.AutoModelForCausalLM


def _plain_config(folder: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _generation_config(folder: str) -> Any:
    """Older checkpoints have these settings in their config."""
    if Path(folder, transformers.utils.GENERATION_CONFIG_NAME).is_file():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)


def _stored_dtype(config: Any, shards: Shards, is_quantized: bool) -> torch.dtype:
    """The config's, or else that of the first weight, as transformers chooses."""
    named = [config.dtype, config.get_text_config().dtype]
    stored = [torch.bfloat16] if is_quantized else (shards[name].dtype for name in shards.files)
    return next((each for each in itertools.chain(named, stored) if each in _DTYPES), torch.float32)


def _weightless(loader: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return loader.from_config(copy.deepcopy(config), dtype=dtype)


def _untie_stored_output_layer(model: Any, stored: Stored) -> bool:
    """Where a config says that it is the embedding, and the checkpoint has another, the checkpoint is right."""
    output = model.get_output_embeddings()
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if output and each is output.weight]
    if len(names) != 2 or not stored.differ(*names):
        return False
    output.weight = torch.nn.Parameter(torch.empty_like(output.weight))
    return True


def stores_own_output_layer(folder: Path) -> bool:
    """Whether the weights hold one that differs from the embedding. It knows only the usual names."""
    with refusing(folder, "it is truncated or damaged"):
        shards = Shards(folder)
        output, embedding = shards.read("lm_head.weight"), shards.read("model.embed_tokens.weight")
        if output is None or embedding is None:
            return False
        # torch would start OpenMP's threads, and the workers that vLLM then forks would hang on them.
        return not np.array_equal(output.view(torch.uint8).numpy(), embedding.view(torch.uint8).numpy())


def _from_pretrained(folder: str | None, loader: Any, **options: Any) -> Any:
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model


def _load_by_other_quantizer(
    folder: str, loader: Any, dtype: torch.dtype | None, settings: schemes.Settings, budget: fitting.MemoryBudget
) -> Any:
    model = _weightless(loader, _plain_config(folder), dtype or torch.bfloat16)
    fits = len(budget.devices) == 1 and fitting.fits_one_device(model, fitting.sizes_of(model, {}), budget)
    device = torch.device("webgpu", budget.devices[0]) if fits else None
    try:
        model = _from_pretrained(folder, loader, device_map=device, dtype=dtype or "auto")
    except (OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise schemes.refusal(settings, f"transformers cannot load them ({cause})") from None
    if not fits:
        placement.optimize(model, None, budget._replace(places=None))
    return model


def _load(
    folder: str,
    shards: Shards,
    loader: Any,
    dtype: torch.dtype | None,
    block_type: str | None,
    packing: Packing | None,
    budget: fitting.MemoryBudget,
) -> Any:
    """transformers reads every checkpoint. Weights that need more than a copy to the device are made as they arrive."""
    config = _plain_config(folder)
    dtype = dtype or _stored_dtype(config, shards, bool(packing))
    empty = _weightless(loader, config, dtype)
    stored = Stored(empty, shards, packing)
    is_untied = _untie_stored_output_layer(empty, stored)
    wanted = quantizing.block_types(empty, block_type) if block_type else {}
    mapped, sizes = stored.mapped_tables(), fitting.sizes_of(empty, wanted | stored.block_types())
    unread = {f"{path}.weight" for path in mapped}
    places = fitting.places_for(empty, {name: size for name, size in sizes.items() if name not in unread}, budget)
    # A model without its tower takes the text's config.
    config = config if isinstance(config, type(empty.config)) else config.get_text_config()
    options: dict[str, Any] = {"config": config, "dtype": dtype, "generation_config": _generation_config(folder)}
    # transformers would apply an adapter that lies in the folder, which `Checkpoint` does itself.
    if packing or unread or Path(folder, "adapter_config.json").is_file():
        options["state_dict"] = stored.state_dict(unread)
    load = functools.partial(_from_pretrained, None if "state_dict" in options else folder, type(empty), **options)
    if packing or wanted or unread or len(budget.devices) > 1 or any(each.in_host for each in places.values()):
        model = Arrivals(stored, wanted, {name: places[name] for name in places if name not in unread}).load(load)
        for path, rows in mapped.items():
            tables.keep_on_host(model, path, rows)
        spreading.settle(model, budget.devices)
    else:
        model = load(device_map=torch.device("webgpu", budget.devices[0]))
    if is_untied:
        # Resizing the vocabulary would tie them, and saving would drop the output layer.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def load_model(
    source: Path,
    dtype: torch.dtype | None,
    block_type: str | None,
    vision: bool,
    budget: fitting.MemoryBudget,
    takes_encoder: bool,
) -> Any:
    # A missing GPU is not the checkpoint's fault.
    for number in budget.devices:
        with _device.device(number):
            _device.init()
    with refusing(source, "it is truncated, damaged or not as its config says"), readable(source) as folder:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        _check_settings(settings)
        _check_generation_config(folder)
        config = _plain_config(folder)
        if config.is_encoder_decoder and not (takes_encoder and len(budget.devices) == 1):
            raise ValueError(
                "it is an encoder-decoder model, which only torchwick.load takes, with no cache_dtype or device_map"
            )
        loader, shards = loader_for(config, vision), Shards(folder)
        quantization = schemes.settings_in(folder, settings, shards.files)
        packing = schemes.packing_of(quantization)
        if quantization and block_type:
            raise ValueError("it is already quantised, so it takes no `quantize`")
        if packing or not quantization:
            try:
                return _load(folder, shards, loader, dtype, block_type, packing, budget)
            except NeedsTransformersError as reason:
                if packing and packing.scheme.divides:
                    raise schemes.refusal(quantization, reason) from None
                warnings.warn(f"{source} is left to transformers, which may expand its weights: {reason}", stacklevel=2)
        return _load_by_other_quantizer(folder, loader, dtype, quantization, budget)


def load_configs(source: Path) -> tuple[Any, Any]:
    with refusing(source, "its config is damaged"), readable(source) as folder:
        return _plain_config(folder), _generation_config(folder)


@contextlib.contextmanager
def _named(source: Path | str, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """What `from_pretrained` takes for one of a source's folders. transformers knows some tokenizers by their name."""
    if isinstance(source, Path):
        with readable(folder) as name:
            yield name, {}
    else:
        yield source, {"revision": folder.name, "local_files_only": True}


def load_tokenizer(source: Path | str, folder: Path) -> Any:
    with refusing(source, "its tokenizer is damaged"), _named(source, folder) as (name, options):
        return transformers.AutoTokenizer.from_pretrained(name, **options)


def load_processor(source: Path | str, folder: Path) -> Any:
    with refusing(source, "its processor is damaged"), _named(source, folder) as (name, options):
        config = transformers.AutoConfig.from_pretrained(name, **options)
        hears = config.model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
        loader_for(config, vision=not hears)
        processor = transformers.AutoProcessor.from_pretrained(name, **options)
        if not hears and not hasattr(processor, "image_processor"):
            raise ValueError("it has no settings for processing images")
        return processor
