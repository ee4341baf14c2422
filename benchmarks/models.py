"""Models in their true shapes, whose random weights are the same on every device, in every dtype and in a GGUF file."""

import copy
import functools
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import accelerate
import gguf
import gguf_files
import numpy as np
import torch
import transformers
from torchwick._weights.empty import tensors_in
from torchwick._weights.gguf import ngrams
from transformers import initialization


def _qwen_3_5(config, **sizes):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    shared = {"vocab_size": 248320, "head_dim": 256, "max_position_embeddings": 262144, "linear_num_key_heads": 16}
    return config(**shared, rope_parameters=rope, linear_key_head_dim=128, linear_value_head_dim=128, **sizes)


SHAPES = {
    "qwen2.5-0.5b": transformers.Qwen2Config(
        hidden_size=896,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        head_dim=64,
        intermediate_size=4864,
        tie_word_embeddings=True,
    ),
    "qwen3-0.6b": transformers.Qwen3Config(
        hidden_size=1024,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        intermediate_size=3072,
        tie_word_embeddings=True,
    ),
    "qwen3-8b": transformers.Qwen3Config(
        hidden_size=4096, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8, intermediate_size=12288
    ),
    "qwen3-14b": transformers.Qwen3Config(
        hidden_size=5120, num_hidden_layers=40, num_attention_heads=40, num_key_value_heads=8, intermediate_size=17408
    ),
    "qwen3-30b-a3b": transformers.Qwen3MoeConfig(
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    "qwen3.5-0.8b": _qwen_3_5(
        transformers.Qwen3_5TextConfig,
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        intermediate_size=3584,
        tie_word_embeddings=True,
    ),
    "qwen3.5-4b": _qwen_3_5(
        transformers.Qwen3_5TextConfig,
        hidden_size=2560,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
        linear_num_value_heads=32,
        intermediate_size=9216,
        tie_word_embeddings=True,
    ),
    "qwen3.5-9b": _qwen_3_5(
        transformers.Qwen3_5TextConfig,
        hidden_size=4096,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
        linear_num_value_heads=32,
        intermediate_size=12288,
    ),
    "qwen3.8-27b": _qwen_3_5(
        transformers.Qwen3_5TextConfig,
        hidden_size=5120,
        num_hidden_layers=64,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
        intermediate_size=17408,
    ),
    "qwen3.6-35b-a3b": _qwen_3_5(
        transformers.Qwen3_5MoeTextConfig,
        hidden_size=2048,
        num_hidden_layers=40,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
    ),
    "gpt-oss-20b": transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "gemma-4-26b-a4b": transformers.Gemma4TextConfig(
        hidden_size=2816,
        num_hidden_layers=30,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=256,
        num_global_key_value_heads=2,
        global_head_dim=512,
        attention_k_eq_v=True,
        sliding_window=1024,
        intermediate_size=2112,
        enable_moe_block=True,
        moe_intermediate_size=704,
        num_experts=128,
        top_k_experts=8,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
        max_position_embeddings=262144,
        eos_token_id=None,
    ),
}
# Older versions of transformers lack it. Its table of n-grams is a tenth of the true one.
if hasattr(transformers, "Qwen4ExpTextConfig"):
    SHAPES["qwen3.8-flash-next"] = _qwen_3_5(
        transformers.Qwen4ExpTextConfig,
        hidden_size=2560,
        num_hidden_layers=48,
        num_attention_heads=24,
        num_key_value_heads=2,
        linear_num_value_heads=48,
        moe_intermediate_size=640,
        shared_expert_intermediate_size=640,
        num_experts=512,
        num_experts_per_tok=10,
        hc_count=4,
        hc_lowrank=320,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        ple_layer_ids=[2],
        ngram_vocab_size_base=2_000_000,
        output_gate_type="sigmoid",
        eos_token_id=248044,
    )
QUANTIZATIONS = ("Q4_0", "Q4_K_M", "MXFP4", "IQ2_IQ3")
# For IQ2_IQ3: the layers take these types in turns. Any other matrix is IQ3_S.
_IQ_MIX = {
    ("gate_proj", "up_proj"): ("IQ2_XXS", "IQ2_XS", "IQ2_S"),
    ("down_proj",): ("IQ3_XXS", "IQ3_S"),
    ("q_proj", "k_proj", "in_proj_z"): ("IQ2_S",),
    ("in_proj_qkv",): ("IQ3_XXS",),
}
# Drawing billions of numbers takes minutes, so weights are pieces of a pool, from random offsets.
_PIECE = 2**24
_LARGEST_BLOCK = 256
# Each holds a whole tensor, and a file takes little more speed from more of them.
_MOST_WRITERS = 8
# At full strength, random attention makes all tokens alike, so they choose the same few experts; and a choice that
# flips by rounding changes every later one, so no logits could be checked. Weak layers and a sharp router prevent both.
_MIXTURE_SCALES = {"input_layernorm": 1 / 256, "post_attention_layernorm": 1 / 8, "mlp.gate.weight": 32}
_OTHER_MIXTURE_SCALES = {
    # Its experts add 1 to their ups, so they are stronger. Its biases are the same for all tokens.
    "gpt_oss": {"input_layernorm": 1 / 256, "post_attention_layernorm": 1 / 128, "router.weight": 512, "bias": 1 / 32},
    # A layer's inputs are gated by about a half.
    "qwen4_exp_text": {
        "attn_hyper_connection.hc_norm": 1 / 128,
        "mlp_hyper_connection.hc_norm": 1 / 4,
        "mlp.gate.weight": 32,
    },
    # It has a norm after each part of a layer, and leaves the scaling of scores to that of its queries.
    "gemma4_text": {
        "q_norm": 1 / 16,
        "post_attention_layernorm": 1 / 16,
        "post_feedforward_layernorm.": 1 / 16,
        "router.proj": 256,
    },
}


def with_layers(shape: str, layers: int | None) -> str:
    """The name of a shape that has only the first layers of this one. With None it keeps them all."""
    if layers is None:
        return shape
    name, keys = f"{shape}-{layers}-layers", SHAPES[shape].to_dict()
    if not 0 < layers <= keys["num_hidden_layers"]:
        raise ValueError(f"{shape} has {keys['num_hidden_layers']} layers, and cannot be cut to {layers}")
    if keys.get("layer_types"):
        keys["layer_types"] = keys["layer_types"][:layers]
    if keys.get("per_layer_config"):
        keys["per_layer_config"] = {at: own for at, own in keys["per_layer_config"].items() if int(at) < layers}
    SHAPES[name] = type(SHAPES[shape])(**keys | {"num_hidden_layers": layers})
    return name


def is_mixture(shape: str) -> bool:
    return count_of_experts(shape) > 0


def count_of_experts(shape: str) -> int:
    return getattr(SHAPES[shape], "num_experts", None) or getattr(SHAPES[shape], "num_local_experts", 0)


def scale_of(shape: str, name: str) -> float:
    scales = _OTHER_MIXTURE_SCALES.get(SHAPES[shape].model_type, _MIXTURE_SCALES) if is_mixture(shape) else {}
    return next((scale for part, scale in scales.items() if part in name), 1)


def _constant(shape: str, name: str) -> float | None:
    """Norms and other factors have one value throughout. Hybrids add 1 to most of theirs as they run."""
    if "norm" not in name and not name.endswith(("scale", "scalar")):
        return None
    return scale_of(shape, name) - (gguf_files.is_hybrid(SHAPES[shape]) and ".linear_attn." not in name)


def _is_small(name: str) -> bool:
    endings = "bias", "gate.weight", "A_log", "conv1d.weight", "sinks", "scalar"
    return "norm" in name or ".router." in name or name.endswith(endings)


def _kind(shape: str, name: str, quantization: str | None) -> str:
    """The block type that llama-quantize gives a parameter, or F32."""
    config = SHAPES[shape]
    if quantization is None or _is_small(name):
        return "F32"
    if "index_qk_proj" in name:
        return "F16"
    if quantization == "MXFP4":
        return "MXFP4" if ".experts." in name else "Q8_0"
    if ("embed_tokens" if config.tie_word_embeddings else "lm_head") in name:
        return "Q6_K" if config.hidden_size % _LARGEST_BLOCK == 0 else "Q8_0"
    if quantization == "IQ2_IQ3":
        turns = next((types for parts, types in _IQ_MIX.items() if any(part in name for part in parts)), None)
        return turns[int(name.split(".")[2]) % len(turns)] if turns else "IQ3_S"
    if quantization == "Q4_K_M" and ("v_proj" in name or "down_proj" in name):
        inner = int(name.split(".")[2]) - config.num_hidden_layers // 8
        if inner % 3 == 2 or not 0 <= inner < 7 * config.num_hidden_layers // 8 - config.num_hidden_layers // 8:
            return "Q6_K"
    return quantization.removesuffix("_M")


def _block_size(kind: str) -> int:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


@functools.cache
def _pool(kind: str) -> np.ndarray:
    """A row for each block."""
    if kind in gguf_files.BLOCK_TYPES:
        elements = _block_size(kind)
        return gguf_files.random_blocks(kind, (2 * _PIECE // elements, elements), 0.02)
    values = 0.02 * torch.randn(2 * _PIECE, 1, generator=torch.Generator().manual_seed(0))
    return values.bfloat16().to(torch.float32 if kind == "F32" else torch.float16).numpy()


@functools.cache
def _pool_values(kind: str, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(gguf.dequantize(_pool(kind), gguf.GGMLQuantizationType[kind])).flatten().to(device)


def _pieces(name: str, count: int, block: int = 1) -> Iterator[slice]:
    offsets = random.Random(name)
    for done in range(0, count, _PIECE):
        start = offsets.randrange(0, _PIECE, _LARGEST_BLOCK)
        yield slice(start // block, (start + min(_PIECE, count - done)) // block)


def _filled(tensor: torch.Tensor, shape: str, name: str, kind: str) -> torch.Tensor:
    """The pieces run along a file's rows, so that they are made of its blocks."""
    if (constant := _constant(shape, name)) is not None:
        return tensor.fill_(constant)
    for part, piece in zip(tensor.view(-1).split(_PIECE), _pieces(name, tensor.numel()), strict=True):
        part.copy_(_pool_values(kind, tensor.device)[piece])
    if (scale := scale_of(shape, name)) != 1:
        tensor.mul_(scale)
    return gguf_files.from_rows(SHAPES[shape], name, tensor, _block_size(kind))


def _table_rows(name: str, table: torch.nn.Embedding, kind: str, numbers: torch.Tensor) -> torch.Tensor:
    """Those that `_filled` would give, from a table that is too large to fill."""
    starts = torch.tensor([piece.start for piece in _pieces(name, table.weight.numel())], device=numbers.device)
    places = numbers[..., None] * table.embedding_dim + torch.arange(table.embedding_dim, device=numbers.device)
    return _pool_values(kind, numbers.device)[starts[places // _PIECE] + places % _PIECE].to(table.weight.dtype)


def random_model(shape: str, dtype: torch.dtype, device: str, quantization: str | None = None) -> Any:
    """With `quantization`, it has the weights of such a file, expanded."""
    with torch.device(device), initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=dtype)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        parameter.data = _filled(parameter.data, shape, name, _kind(shape, name, quantization))
    _pool_values.cache_clear()
    model.generation_config.pad_token_id = 0
    return model.eval()


def _without_weights(shape: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    with accelerate.init_empty_weights(include_buffers=False), initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(SHAPES[shape]), dtype=dtype)
    model.tie_weights()
    return model.eval()


def random_weights(shape: str, dtype: torch.dtype, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of `random_model`, one at a time."""
    for name, parameter in _without_weights(shape, dtype).named_parameters():
        yield name, _filled(torch.empty_like(parameter.data, device=device), shape, name, "F32")
    _pool_values.cache_clear()


def streamed_model(shape: str, dtype: torch.dtype, device: str, quantization: str | None) -> torch.nn.Module:
    """Each module has its weights, expanded, only while it runs. So any shape fits, even in f32."""
    model = _without_weights(shape, dtype)
    model.set_experts_implementation("eager")
    for module in model.modules():
        module._buffers.update({key: each.to(device) for key, each in module.named_buffers(recurse=False)})
    names = {parameter: name for name, parameter in model.named_parameters()}
    empty = {module: dict(module.named_parameters(recurse=False)) for module in model.modules()}

    def fill(module: torch.nn.Module, _: object = None) -> None:
        for key, parameter in empty[module].items():
            name, tensor = names[parameter], torch.empty_like(parameter, device=device)
            module._parameters[key] = _filled(tensor, shape, name, _kind(shape, name, quantization))

    for path, module in model.named_modules():
        if path.endswith("ngram_embedding"):
            name = f"{path}.weight"
            module.forward = functools.partial(_table_rows, name, module, _kind(shape, name, quantization))
            continue
        # A convolution's weights are used without calling it.
        if isinstance(module, torch.nn.Conv1d):
            fill(module)
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(lambda module, *_: module._parameters.update(empty[module]))
    return model


def _stored(shape: str, name: str, size: torch.Size, kind: str, with_values: bool) -> list[tuple[str, np.ndarray]]:
    config, pool, block = SHAPES[shape], _pool(kind), _block_size(kind)
    size = gguf_files.size_as_rows(config, name, size)
    if size[-1] % block:
        raise ValueError(f"{name} has rows of {size[-1]}, which are no whole blocks of {kind}")
    values = np.zeros((size.numel() // block, pool.shape[1]), pool.dtype)
    if (constant := _constant(shape, name)) is not None:
        values.fill(constant)
    elif with_values:
        np.concatenate([pool[piece] for piece in _pieces(name, size.numel(), block)], out=values)
        if (scale := scale_of(shape, name)) != 1:
            values *= scale
    return list(gguf_files.stored_rows(config, name, values.reshape(*size[:-1], -1), block))


def write_gguf(
    shape: str, dtype: torch.dtype, quantization: str | None, path: Path, adjust: Callable | None = None
) -> None:
    """llama.cpp's 16-bit type is f16. The header says where each tensor lies, so threads can make them in any order."""
    model = _without_weights(shape, dtype)
    sizes = {name: tensor.shape for name, tensor in tensors_in(model).items() if not ngrams.key_of(name)}
    is_half = quantization is None and dtype != torch.float32
    kinds = {name: "F16" if is_half and not _is_small(name) else _kind(shape, name, quantization) for name in sizes}

    writer, small = gguf_files.start_without_tokenizer(path, model)
    if adjust is not None:
        adjust(writer)
    # Laying a tensor out may copy it, so the first of the layers that are alike stands for all.
    laid_out, first_tensors = {}, {}
    for name, size in sizes.items():
        alike = re.sub(r"\.\d+\.", ".", name), size, kinds[name]
        if alike not in laid_out:
            laid_out[alike] = _stored(shape, name, size, kinds[name], with_values=False)
        first_tensors[name] = len(writer.tensors[0])
        for stored, values in laid_out[alike]:
            stored = re.sub(r"\d+", name.split(".")[2], stored, count=1) if stored.startswith("blk.") else stored
            kind = gguf.GGMLQuantizationType[kinds[name]]
            writer.add_tensor_info(stored, values.shape, values.dtype, values.nbytes, kind)
    offsets = gguf_files.write_header(writer)

    def write(first: int, tensors: Iterable[np.ndarray]) -> None:
        with path.open("r+b") as file:
            for offset, values in zip(offsets[first:], tensors, strict=False):
                file.seek(offset)
                file.write(np.ascontiguousarray(values))

    def write_parameter(name: str) -> None:
        write(first_tensors[name], [values for _, values in _stored(shape, name, sizes[name], kinds[name], True)])

    write(0, small)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WRITERS)) as pool:
        list(pool.map(write_parameter, sizes))


def state_bytes(config: transformers.PreTrainedConfig, slots: int, bytes_a_key: float) -> float:
    """What a model must remember of so many tokens. `bytes_a_key` is for one element."""
    total = 0
    for number, kind in enumerate(getattr(config, "layer_types", None) or [None] * config.num_hidden_layers):
        if kind == "linear_attention":
            total += 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        else:
            layer = config.per_layer_config[number] if config.is_heterogeneous else config
            kept = min(slots, config.sliding_window) if kind == "sliding_attention" else slots
            total += 2 * layer.num_key_value_heads * layer.head_dim * kept * bytes_a_key
            if kind == "indexed_attention":
                total += config.indexer_head_dim * kept / config.indexer_compress_ratio * bytes_a_key
    return total


def random_tokens(length: int) -> torch.Tensor:
    """Each is the start of every longer one."""
    draw = random.Random(0)
    return torch.tensor([[draw.randrange(1, 100_000) for _ in range(length)]])
