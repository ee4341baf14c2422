"""Models in their true shapes, whose random weights are the same on every device, in every dtype and in a GGUF file."""

import functools
import random
from collections.abc import Iterator
from pathlib import Path

import accelerate
import gguf
import gguf_files
import numpy as np
import torch
import transformers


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
    "qwen3-8b": transformers.Qwen3Config(
        hidden_size=4096, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8, intermediate_size=12288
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
}
QUANTIZATIONS = ("Q4_0", "Q4_K_M")
# Drawing billions of numbers takes minutes, so weights are pieces of a pool, from random offsets.
_PIECE = 2**24
_LARGEST_BLOCK = 256
# At full strength, random attention makes all tokens alike, so they choose the same few experts; and a choice that
# flips by rounding changes every later one, so no logits could be checked. Weak layers and a sharp router prevent both.
_MIXTURE_SCALES = {"input_layernorm": 1 / 256, "post_attention_layernorm": 1 / 8, "mlp.gate.weight": 32}


def is_mixture(shape: str) -> bool:
    return hasattr(SHAPES[shape], "num_experts")


def scale_of(shape: str, name: str) -> float:
    scales = _MIXTURE_SCALES if is_mixture(shape) else {}
    return next((scale for part, scale in scales.items() if part in name), 1)


def _norm_weight(shape: str, name: str) -> float:
    """Hybrids add 1 to most of theirs as they run."""
    return scale_of(shape, name) - (gguf_files.is_hybrid(SHAPES[shape]) and ".linear_attn." not in name)


def _is_small(name: str) -> bool:
    return "norm" in name or name.endswith(("bias", "gate.weight", "A_log", "conv1d.weight"))


def _kind(shape: str, name: str, quantization: str | None) -> str:
    """The block type that llama-quantize gives a parameter, or F32."""
    config = SHAPES[shape]
    if quantization is None or _is_small(name):
        return "F32"
    if ("embed_tokens" if config.tie_word_embeddings else "lm_head") in name:
        return "Q6_K"
    if quantization == "Q4_K_M" and ("v_proj" in name or "down_proj" in name):
        inner = int(name.split(".")[2]) - config.num_hidden_layers // 8
        if inner % 3 == 2 or not 0 <= inner < 7 * config.num_hidden_layers // 8 - config.num_hidden_layers // 8:
            return "Q6_K"
    return quantization.removesuffix("_M")


@functools.cache
def _pool(kind: str) -> np.ndarray:
    """A row for each block."""
    if kind in gguf_files.BLOCK_TYPES:
        elements = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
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
    if "norm" in name:
        return tensor.fill_(_norm_weight(shape, name))
    for part, piece in zip(tensor.view(-1).split(_PIECE), _pieces(name, tensor.numel()), strict=True):
        part.copy_(_pool_values(kind, tensor.device)[piece])
    return tensor.mul_(scale_of(shape, name)) if "mlp.gate.weight" in name else tensor


def random_model(shape: str, dtype: torch.dtype, device: str) -> transformers.PreTrainedModel:
    with torch.device(device), transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=dtype)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        _filled(parameter.data, shape, name, "F32")
    _pool_values.cache_clear()
    model.generation_config.pad_token_id = 0
    return model.eval()


def _without_weights(shape: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    with accelerate.init_empty_weights(include_buffers=False), transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=dtype)
    model.tie_weights()
    return model.eval()


def streamed_model(shape: str, dtype: torch.dtype, device: str, quantization: str | None) -> torch.nn.Module:
    """Each module has its weights, expanded, only while it runs. So any shape fits, even in f32."""
    model = _without_weights(shape, dtype)
    model.set_experts_implementation("eager")
    model.model.rotary_emb.to(device)
    names = {parameter: name for name, parameter in model.named_parameters()}
    empty = {module: dict(module.named_parameters(recurse=False)) for module in model.modules()}

    def fill(module: torch.nn.Module, _: object = None) -> None:
        for key, parameter in empty[module].items():
            name, tensor = names[parameter], torch.empty_like(parameter, device=device)
            module._parameters[key] = _filled(tensor, shape, name, _kind(shape, name, quantization))

    for module in empty:
        # A convolution's weights are used without calling it.
        if isinstance(module, torch.nn.Conv1d):
            fill(module)
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(lambda module, *_: module._parameters.update(empty[module]))
    return model


def write_gguf(shape: str, dtype: torch.dtype, quantization: str | None, path: Path) -> None:
    """llama.cpp's 16-bit type is f16."""
    config = SHAPES[shape]
    sizes = {name: parameter.shape for name, parameter in _without_weights(shape, dtype).named_parameters()}

    def tensors(with_values: bool) -> Iterator[tuple[str, np.ndarray, gguf.GGMLQuantizationType]]:
        for name, size in sizes.items():
            is_half = quantization is None and dtype != torch.float32 and not _is_small(name)
            kind = gguf.GGMLQuantizationType["F16" if is_half else _kind(shape, name, quantization)]
            pool, block = _pool(kind.name), gguf.GGML_QUANT_SIZES[kind][0]
            values = np.zeros((size.numel() // block, pool.shape[1]), pool.dtype)
            if "norm" in name:
                values.fill(_norm_weight(shape, name))
            elif with_values:
                np.concatenate([pool[piece] for piece in _pieces(name, size.numel(), block)], out=values)
                if "mlp.gate.weight" in name:
                    values *= scale_of(shape, name)
            for stored, part in gguf_files.stored_tensors(config, name, values.reshape(*size[:-1], -1)):
                yield stored, part, kind

    writer = gguf_files.start_gguf(path, config)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    for name, values, kind in tensors(with_values=False):
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, values, _ in tensors(with_values=True):
        writer.write_tensor_data(np.ascontiguousarray(values))
    writer.close()


def random_tokens(length: int) -> torch.Tensor:
    """Each is the start of every longer one."""
    draw = random.Random(0)
    return torch.tensor([[draw.randrange(1, 100_000) for _ in range(length)]])
