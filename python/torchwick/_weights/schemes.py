"""Checks a quantised checkpoint's settings. Each is honoured, known to change no weight, or refused."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from torchwick._weights import packed
from torchwick._weights.files import readable
from torchwick._weights.packed import WHOLE, Packing, Scheme, Tile
from torchwick._weights.shards import Shards

Settings = Mapping[str, Any]

SUPPORTED = "Those that are: GGUF, MXFP4, FP8, AWQ (GEMM), GPTQ and compressed-tensors"
# GPTQModel and AutoGPTQ write the first beside config.json, and early versions of AutoAWQ the second.
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "fmt": "format"}
# Each method's function below reads these.
_HONOURED = {
    "gptq": "bits group_size format checkpoint_format dynamic",
    "awq": "bits group_size format checkpoint_format version backend dynamic",
    "fp8": "bits group_size format checkpoint_format dynamic weight_block_size weight_scale_method "
    "weight_scale_semantics scale_fmt expert_dtype",
    "mxfp4": "",
    "compressed-tensors": "config_groups format sparsity_config moe_sparsity_config transform_config",
}
_HARMLESS = (
    # The tensors show these: which layers are quantised, and their zero points, order and dtypes.
    "quant_method method lm_head ignore ignored_layers modules_to_not_convert modules_to_convert exclude_modules "
    "modules_in_block_to_quantize sym zero_point desc_act pack_dtype quantization_status is_checkpoint_fp8_serialized "
    "weight_per_tensor store_dtype "
    # How activations and the KV cache may be rounded. We keep them in the model's dtype.
    "activation activation_scheme activation_scale_ub act_per_tensor kv_cache_scheme "
    # How the weights were chosen.
    "meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse gptaq foem hessian v2 "
    "v2_alpha fallback mock_quantization tokenizer model_seqlen batch_size pad_token_id cache_block_outputs "
    "block_name_to_quantize module_name_preceding_first_block global_compression_ratio device pack_impl "
    "offload_to_disk offload_to_disk_path parallel_packing "
    # Which of a library's kernels run them.
    "backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse dequantize run_compressed use_optimized_inference"
)
_DESCRIPTION = re.compile(
    r"^_|(^|_)(version|name|path|by|date|author|provider|source|comments?|notes?|description|calib\w*|dataset)(_|$)"
)
# AutoRound adds dozens of settings of its tuning, which differ in each release. Only such as these change a layer.
_TRANSFORM = re.compile(r"rotat|hadamard|transform(?!ers)")
_WEIGHT_SETTINGS = (
    "num_bits type symmetric group_size strategy block_structure actorder scale_dtype zp_dtype observer observer_kwargs"
)


class _UnsupportedError(ValueError):
    pass


def _own_file(folder: Path) -> dict[str, Any]:
    for name, method in OWN_FILES.items():
        if (file := folder / name).is_file():
            try:
                return {"quant_method": method, **json.loads(file.read_bytes())}
            except (ValueError, TypeError) as error:
                raise ValueError(f"its {name} is damaged: {error}") from None
    return {}


def settings_in(folder: Path | str, config: Settings, tensors: Iterable[str]) -> dict[str, Any]:
    """From a folder and its config.json. Empty if the checkpoint is not quantised."""
    places = ((config, "quantization_config"), (config.get("text_config") or {}, "quantization_config"))
    settings = dict(next(filter(None, (each.get(key) for each, key in (*places, (config, "compression_config")))), {}))
    # A checkpoint that was expanded again may have kept such a file.
    own = _own_file(Path(folder)) if any(name.endswith((".qweight", ".weight_scale_inv")) for name in tensors) else {}
    for key in ("format", "checkpoint_format", "version", "rotation", "weight_scale_semantics"):
        if own.get(key) and settings.get(key) and str(own[key]).lower() != str(settings[key]).lower():
            raise ValueError(f"its files disagree on the quantisation's {key}: {settings[key]!r} or {own[key]!r}")
    return own | {key: value for key, value in settings.items() if value is not None}


def _check_keys(settings: Settings, known: str) -> None:
    """A setting that is off or empty changes nothing, whatever it is."""
    is_tuned = "autoround_version" in settings
    for key, value in settings.items():
        is_harmless = key in _HARMLESS.split() or (
            (is_tuned or _DESCRIPTION.search(key)) and not _TRANSFORM.search(key)
        )
        if value and key not in known.split() and not is_harmless:
            raise _UnsupportedError(f"they have the setting {key}, of {str(value)[:80]}")


def _choice(settings: Settings, key: str, allowed: Collection[Any]) -> Any:
    """None if the setting is absent."""
    value = settings.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value is not None and value not in allowed:
        raise _UnsupportedError(f"their {key} is {value}, and not {' or '.join(map(str, allowed))}")
    return value


def _for_each_layer(settings: Settings, method: str) -> list[dict[str, Any]]:
    """The checkpoint's settings, and those of each group of layers that `dynamic` changes."""
    overrides = [each for name, each in (settings.get("dynamic") or {}).items() if not name.startswith("-:")]
    merged = [settings, *({**settings, **each} for each in overrides)]
    layers = [{_SYNONYMS.get(key, key): value for key, value in each.items()} for each in merged]
    for each in layers:
        _check_keys(each, _HONOURED[method])
    return layers


def _tile(rows: Any, columns: Any) -> Tile:
    if not all(type(each) is int and (each > 0 or each == -1) for each in (rows, columns)):
        raise _UnsupportedError(f"their groups or blocks are of {rows} by {columns} weights")
    return WHOLE if rows < 0 else rows, WHOLE if columns < 0 else columns


def _groups(layers: Iterable[Settings]) -> frozenset[Tile]:
    return frozenset(_tile(1, each.get("group_size", 128)) for each in layers)


def _gptq(settings: Settings) -> Packing:
    layers, formats = _for_each_layer(settings, "gptq"), set[Any]()
    for each in layers:
        _choice(each, "bits", (2, 4, 8))
        # At these bits, the planar format is the second one.
        formats |= {_choice(each, key, ("gptq", "gptq_v2", "gptq_p")) for key in ("format", "checkpoint_format")}
    if "gptq" in formats and formats & {"gptq_v2", "gptq_p"}:
        raise _UnsupportedError(f"they name several formats: {' and '.join(sorted(formats - {None}))}")
    is_gptqmodels = "gptqmodel" in str(settings.get("meta")) or bool(settings.keys() & {"format", "pack_dtype"})
    return Packing(packed.GPTQ, Scheme(_groups(layers), lowers_zeros=formats <= {"gptq", None}, borrows=is_gptqmodels))


def _awq(settings: Settings) -> Packing:
    layers = _for_each_layer(settings, "awq")
    for each in layers:
        _choice(each, "bits", (4,))
        for key in ("version", "format", "checkpoint_format"):
            _choice(each, key, ("gemm",))
        if each.get("backend") == "llm-awq":
            raise _UnsupportedError("their backend is llm-awq, which packs them in its own way")
    return Packing(packed.AWQ, Scheme(_groups(layers)))


def _fp8(settings: Settings) -> Packing:
    layers, tiles = _for_each_layer(settings, "fp8"), set[Tile]()
    # GPTQModel's scales divide. Those of transformers multiply, though they have the same name.
    divides = bool(settings.keys() & {"weight_scale_semantics", "weight_scale_method", "pack_dtype"})
    for each in layers:
        _choice(each, "bits", (8,))
        _choice(each, "weight_scale_semantics", ("inverse",))
        _choice(each, "weight_scale_method", ("tensor", "row", "block"))
        _choice(each, "scale_fmt", ("float", "ue8m0"))
        _choice(each, "expert_dtype", ("fp8",))
        if block := each.get("weight_block_size"):
            tiles.add(_tile(*block))
        if not block or each.get("weight_scale_method") in ("tensor", "row"):
            tiles |= {(WHOLE, WHOLE), (1, WHOLE), (128, 128)}
    return Packing(packed.FP8, Scheme(frozenset(tiles), divides=divides))


def _mxfp4(settings: Settings) -> Packing:
    _check_keys(settings, _HONOURED["mxfp4"])
    return Packing(packed.MXFP4, Scheme())


def _check_transforms(settings: Settings) -> None:
    """One that is applied to weights alone is already in them."""
    for name, group in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
        places = {each.get("location") for each in group.get("apply") or ()} - {"weight_input", "weight_output"}
        if places or not group.get("apply"):
            raise _UnsupportedError(f"their transform_config has {name}, which transforms activations")
    for key in ("sparsity_config", "moe_sparsity_config"):
        if (sparsity := settings.get(key)) and sparsity.get("format") != "dense":
            raise _UnsupportedError(f"their {key} has the format {sparsity.get('format')}")


def _tile_in(weights: Settings) -> Tile:
    if block := weights.get("block_structure"):
        return _tile(*(map(int, block.split("x")) if isinstance(block, str) else block))
    if weights.get("group_size") or weights.get("strategy") == "channel":
        return _tile(1, weights.get("group_size") or -1)
    return WHOLE, WHOLE


def _compressed_tensors(settings: Settings) -> Packing | None:
    _check_keys(settings, _HONOURED["compressed-tensors"])
    _check_transforms(settings)
    groups = list((settings.get("config_groups") or {}).values())
    if not all(isinstance(each, dict) for each in groups):
        return None
    groups = [each for each in groups if each.get("weights")]
    weights = [each["weights"] for each in groups]
    kinds = {(each.get("type", "int"), each.get("num_bits", 8)) for each in weights}
    formats = {each.get("format") or settings.get("format") for each in groups}
    is_in_order = all(each.get("actorder") in (None, False, "weight", "static") for each in weights)
    if kinds <= {("int", 2), ("int", 4), ("int", 8)} and formats == {"pack-quantized"} and is_in_order:
        form = packed.PACKED_INTEGERS
    elif kinds == {("float", 8)} and formats <= {"float-quantized", "naive-quantized", "mxfp8-quantized"}:
        form = packed.FP8
    else:
        return None
    for group, each in zip(groups, weights, strict=True):
        _check_keys(group, "targets weights input_activations output_activations format")
        _check_keys(each, _WEIGHT_SETTINGS)
        _choice(each, "strategy", ("tensor", "channel", "group", "block"))
    needs_zeros = not any(each.get("symmetric", True) for each in weights)
    return Packing(form, Scheme(frozenset(map(_tile_in, weights)), needs_zeros=needs_zeros))


_METHODS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors}


def refusal(settings: Settings, reason: object) -> ValueError:
    method = settings.get("quant_method", "another program")
    return ValueError(f"these weights, quantised by {method}, are not supported: {reason}. {SUPPORTED}")


def packing_of(settings: Settings) -> Packing | None:
    """None if the checkpoint is not quantised, or is of a kind that is left to transformers."""
    method = str(settings.get("quant_method")).lower()
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    try:
        if method in _METHODS:
            return _METHODS[method](settings)
        # transformers would take the levels of a method that it does not know for the weights themselves.
        if settings and method not in AUTO_QUANTIZATION_CONFIG_MAPPING and not is_bitsandbytes:
            raise _UnsupportedError("transformers does not know their quant_method either")
    except _UnsupportedError as error:
        raise refusal(settings, error) from None
    return None


def shards_in(source: Path) -> tuple[Shards, Packing | None]:
    """A checkpoint's tensors, and how they are quantised."""
    with readable(source) as folder:
        shards, settings = Shards(source), transformers.PreTrainedConfig.get_config_dict(folder)[0]
        return shards, packing_of(settings_in(folder, settings, shards.files))
