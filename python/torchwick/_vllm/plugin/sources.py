"""Decides whose model is served, and describes one that Torchwick loads to the rest of vLLM.

vLLM's own classes serve an ordinary checkpoint. For anything else, the worker runs transformers' model as
`torchwick.load` gives it, and vLLM reads a folder of settings that names a stand-in for its class.
"""

import dataclasses
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from torchwick._vllm.plugin import stand_ins
from torchwick._weights import fitting
from torchwick._weights.checkpoint import Checkpoint

# They are removed when the process ends.
_folders: list[tempfile.TemporaryDirectory[str]] = []
# These reach only vLLM's own loader.
_LOADER_OPTIONS = ("hf_overrides", "hf_config_path", "revision", "download_dir", "hf_token", "disable_sliding_window")


@dataclass
class Source:
    """It reaches the workers in `additional_config`."""

    name: str
    quantize: str | None
    max_memory: int | str | None

    @staticmethod
    def of(config: Any) -> "Source | None":
        fields = config.additional_config.get("source")
        return Source(**fields) if fields else None


def quantizes_cache(config: Any) -> bool:
    return config.additional_config.get("cache_dtype") is not None


def _settings_in(name: str) -> dict[str, Any]:
    """vLLM's own loader says best what is wrong with a checkpoint that has none."""
    try:
        return dict(transformers.PreTrainedConfig.get_config_dict(name)[0])
    except OSError:
        return {}


def _loader_flags(arguments: Any) -> list[str]:
    given = [name for name in _LOADER_OPTIONS if getattr(arguments, name)]
    given += ["load_format"] * (arguments.load_format not in ("auto", "dummy"))
    return [f"--{name.replace('_', '-')}" for name in given]


def _needs_transformers(arguments: Any, settings: dict[str, Any]) -> bool:
    speculation = (arguments.speculative_config or {}).get("method") or arguments.spec_method or ""
    ours_only = (
        arguments.model_impl == "transformers",
        arguments.additional_config.get("max_memory") is not None,
        arguments.quantization in ("q6_k", "q4_k"),
        arguments.enable_lora,
        "mtp" in speculation,
        settings.get("quantization_config") or settings.get("compression_config"),
        "text_config" in settings,
        settings.get("kv_lora_rank"),
    )
    if any(ours_only):
        return True
    kinds = set(settings.get("layer_types") or ())
    if any(kind in ("linear_attention", "indexed_attention") or not kind.endswith("attention") for kind in kinds):
        return True
    # Models with windows in only some layers tend to have sinks, caps or shared keys, which vLLM's classes lack here.
    needs_vllm = arguments.data_parallel_size > 1 or speculation == "eagle3" or _loader_flags(arguments)
    return kinds == {"full_attention", "sliding_attention"} and not needs_vllm


def _is_untied(arguments: Any, settings: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """Whether its config says "tied", and its weights do not. vLLM's classes would drop the stored output layer."""
    reads_these_weights = arguments.load_format != "dummy" and not _loader_flags(arguments)
    return bool(settings.get("tie_word_embeddings")) and reads_these_weights and checkpoint.stores_own_output_layer()


def _processor(arguments: Any, checkpoint: Checkpoint) -> Any:
    """None unless the model is to see pictures."""
    limit = (arguments.limit_mm_per_prompt or {}).get("image")
    has_ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size > 1
    is_unwanted = arguments.language_model_only or arguments.skip_tokenizer_init or limit == 0
    if is_unwanted or has_ranks or arguments.load_format == "dummy":
        return None
    try:
        return checkpoint.processor() if stand_ins.can_take_images(checkpoint.configs(vision=True)[0]) else None
    except OSError:
        # It has no tower, or no settings for one.
        return None


def _describe_pooling(folder: Path, pooling: str) -> None:
    """In sentence-transformers' files. vLLM then serves embeddings by default, and the user's flags come first."""
    # llama.cpp's server normalises too.
    modules = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in ("Pooling", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps({"pooling_mode": pooling}))


def _describe(arguments: Any, checkpoint: Checkpoint) -> None:
    _folders.append(folder := tempfile.TemporaryDirectory(prefix="torchwick-"))
    processor = _processor(arguments, checkpoint)
    config, generation_config = checkpoint.configs(vision=processor is not None)
    stand_in = stand_ins.TorchwickForCausalLM if processor is None else stand_ins.TorchwickForConditionalGeneration
    config.architectures = [stand_in.__name__]
    config.to_json_file(f"{folder.name}/config.json")
    generation_config.to_json_file(f"{folder.name}/generation_config.json")
    arguments.hf_config_path, arguments.config_format = folder.name, stand_ins.CONFIG_FORMAT
    if checkpoint.has_own_config:
        return
    if checkpoint.gguf_file is not None and (pooling := getattr(config.get_text_config(), "pooling_type", None)):
        _describe_pooling(Path(folder.name), pooling)
    if processor is not None:
        processor.save_pretrained(folder.name)
    if not arguments.skip_tokenizer_init and arguments.tokenizer in (None, arguments.model):
        arguments.tokenizer = f"{folder.name}/tokenizer"
        (checkpoint.tokenizer() if processor is None else processor.tokenizer).save_pretrained(arguments.tokenizer)
        # vLLM wants a config beside it. With some models' own, transformers would replace the file's splitting of text.
        transformers.LlamaConfig().save_pretrained(arguments.tokenizer)
    arguments.model, arguments.served_model_name = folder.name, arguments.served_model_name or arguments.model


def _take_our_options(arguments: Any) -> None:
    ours = arguments.additional_config = dict(arguments.additional_config)
    if arguments.kv_cache_dtype == "q8_0":
        ours["cache_dtype"], arguments.kv_cache_dtype = "q8_0", "auto"
    if str(ours.get("cache_dtype") or "q8_0").lower() != "q8_0":
        raise ValueError(f"cache_dtype takes 'q8_0', or None for the model's own dtype, not {ours['cache_dtype']!r}")
    fitting.bytes_in(ours.get("max_memory"))


def prepare(arguments: Any) -> None:
    """Changes vLLM's `EngineArgs`, before it makes its config from them."""
    if "source" in arguments.additional_config:
        return
    _take_our_options(arguments)
    if arguments.model_impl == "vllm" or "://" in arguments.model:
        return
    try:
        checkpoint = Checkpoint(arguments.model)
    except OSError:
        if _loader_flags(arguments):
            return
        raise
    if checkpoint.cached_folder and not _loader_flags(arguments):
        arguments.served_model_name = arguments.served_model_name or arguments.model
        arguments.tokenizer = None if arguments.tokenizer == arguments.model else arguments.tokenizer
        arguments.model = str(checkpoint.cached_folder)
    settings = _settings_in(arguments.model) if checkpoint.has_own_config else {}
    is_ordinary = checkpoint.has_own_config and not checkpoint.has_quantization_file
    if is_ordinary and not _needs_transformers(arguments, settings) and not _is_untied(arguments, settings, checkpoint):
        return
    if flags := _loader_flags(arguments):
        raise ValueError(f"{flags[0]} is not supported on WebGPU for {arguments.model}, which Torchwick loads itself")
    # With vLLM, the flag may also repeat how the checkpoint is quantised.
    stored = (settings.get("quantization_config") or {}).get("quant_method")
    quantize = None if arguments.quantization == stored else arguments.quantization
    source = Source(arguments.model, quantize, arguments.additional_config.get("max_memory"))
    arguments.additional_config["source"] = dataclasses.asdict(source)
    arguments.quantization, arguments.model_impl = None, "auto"
    _describe(arguments, checkpoint)
